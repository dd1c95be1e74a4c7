"""Measures an input without tokenising it."""

import math
from collections.abc import Mapping, Sized

from truetoken.chat.images import IMAGE_KINDS, ImagePart
from truetoken.chat.messages import Chat, Message, MessageToolCall

CHARS_PER_VALUE = 8  # what an item of a chat's lists and objects counts, besides its text


def input_size(source: object, most: float = math.inf, *, of_image: int = 0) -> int:
    """Characters or token ids, counted only until they pass `most`. An image counts `of_image`."""
    if not isinstance(source, Chat):
        return len(source) if isinstance(source, Sized) else 0
    size = 0
    # Each value, with whether it is among the messages.
    pending: list[tuple[object, bool]] = [(source.messages, True)]
    pending += ((v, False) for v in (source.tools, source.documents, source.template_kwargs))
    while pending and size <= most:
        value, may_be_image = pending.pop()
        if isinstance(value, Message | MessageToolCall):
            value = [item for item in vars(value).values() if item]
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, ImagePart) or (may_be_image and _is_image_part(value)):
            size += of_image
        elif isinstance(value, Mapping):
            if (size := size + CHARS_PER_VALUE * len(value)) <= most:
                pending += ((key, False) for key in value)
                pending += (
                    (item, may_be_image and key == "content") for key, item in value.items()
                )
        elif (
            isinstance(value, list | tuple)
            and (size := size + CHARS_PER_VALUE * len(value)) <= most
        ):
            pending += ((item, may_be_image) for item in value)
    return size


def _is_image_part(value: object) -> bool:
    return isinstance(value, Mapping) and "role" not in value and value.get("type") in IMAGE_KINDS

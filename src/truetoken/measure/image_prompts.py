"""The chat after which `classify` scores the labels of an image."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truetoken.chat.images import IMAGE_KINDS, ImagePart
from truetoken.service import Chat, Service

SLOT = "{image}"
# It lists no labels, since a small model copies the first whatever the image shows.
DEFAULT_PROMPT = SLOT + "What is in this image? Answer in a word or two."
BLANK_IMAGE = b"P5 64 64 255\n" + b"\x80" * 64**2  # plain grey, which favours no label
WHERE = "the image"  # its name in errors and warnings

_SLOT_ON_ITS_LINE = re.compile(rf"\n?{re.escape(SLOT)}\n?")
_MARKER = {"type": "image", "image": SLOT}


def as_messages(prompt: str | Sequence[Any]) -> list[Any]:
    """A text is the user's message. Each slot becomes a part of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return list(map(_with_slots_apart, messages))


def has_slot(messages: Sequence[Any]) -> bool:
    return any(part is _MARKER for message in messages for part in _parts_of(message))


def with_image(messages: Sequence[Any], source: object) -> list[Any]:
    def filled(part: Any) -> Any:
        return {**part, "image": ImagePart(source, WHERE)} if part is _MARKER else part

    return [
        {**message, "content": list(map(filled, parts))}
        if (parts := _parts_of(message))
        else message
        for message in messages
    ]


def replies_after_space(service: Service) -> bool:
    """Whether the template leaves the space in "Assistant: A cat" for the model to write."""
    asked, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    opening = service.prompt_reader.render(Chat(messages=[asked]))
    whole = service.prompt_reader.render(Chat(messages=[asked, reply], add_generation_prompt=False))
    return whole.startswith(opening + " ")


def _parts_of(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else []


def _with_slots_apart(message: Any) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else _parts_of(message)
    apart = [piece for part in parts for piece in _pieces_of(part)]
    return {**message, "content": apart} if any(x is _MARKER for x in apart) else message


def _pieces_of(part: Any) -> list[Any]:
    match part:
        case {"type": "text", "text": str(text)} if SLOT in text:
            texts = _SLOT_ON_ITS_LINE.split(text)
            pieces = (
                piece for each in texts for piece in (_MARKER, each and {**part, "text": each})
            )
            return list(filter(None, pieces))[1:]
        case {"type": kind} if kind in IMAGE_KINDS:
            if ImagePart.of(part, WHERE).source in (SLOT, Path(SLOT)):
                return [_MARKER]
    return [part]

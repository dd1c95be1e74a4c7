"""The images that go with a chat's next message."""

import base64
import mimetypes
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from truetoken.config import Limits
from truetoken.errors import InvalidRequestError
from truetoken.paths import expand_user

_PLACE = re.compile(r"messages\[\d+\]\.content\[(\d+)\]")


class Attachment(NamedTuple):
    name: str
    url: str  # the file as it was read, so the history outlives it

    @classmethod
    def read(cls, name: str) -> "Attachment":
        """Raises InvalidRequestError."""
        if "://" in name:
            raise InvalidRequestError(f"cannot read {name}: download it first")
        try:
            with expand_user(name).open("rb") as file:
                data = file.read(Limits.max_image_bytes + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            raise InvalidRequestError(f"cannot read {name}: {reason.lower()}") from None
        if len(data) > Limits.max_image_bytes:
            raise InvalidRequestError(f"{name} has more than {Limits.max_image_bytes:,} bytes")
        kind = mimetypes.guess_type(name)[0] or "image/png"  # servers go by the first bytes
        return cls(name, f"data:{kind};base64,{base64.b64encode(data).decode()}")


def typed_paths(text: str) -> list[str]:
    """One path as it stands, or else any number as a shell or a dragged file writes them."""
    if os.path.exists(expand_user(text := text.strip())):  # noqa: PTH110  (it takes any text)
        return [text]
    try:
        words = shlex.split(text)
    except ValueError:  # an apostrophe that opens no quote
        return [text]
    is_unquoted = len(words) > 1 and words == text.split()
    is_one_missing = is_unquoted and not os.path.exists(expand_user(words[0]))  # noqa: PTH110
    return [text] if is_one_missing else words


def user_message(text: str, images: Sequence[Attachment] = ()) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image.url}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


@contextmanager
def naming(images: Sequence[Attachment]) -> Iterator[None]:
    """Makes an error name the file of one of the last message's images, and not its place."""
    try:
        yield
    except InvalidRequestError as error:
        if (place := _PLACE.search(str(error))) and int(place[1]) < len(images):
            message = str(error).replace(place[0], images[int(place[1])].name)
            raise InvalidRequestError(message) from None
        raise

"""Reads a message's content into typed parts, whichever protocol it came in."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from truetoken.chat.images import IMAGE_KINDS, ImagePart
from truetoken.chat.json_fields import fault, text_field

MAX_KIND_CHARS = 32  # of a part's type, where a prompt or a warning quotes it

# The key that holds the text, by a part's type.
_TEXT_KEYS = dict.fromkeys(
    ("text", "input_text", "output_text", "summary_text", "reasoning_text"), "text"
) | {"refusal": "refusal"}


class ContentPart(NamedTuple):
    kind: str
    text: str | None  # None unless it is a text part
    fields: Mapping[str, Any]  # as they were sent
    where: str

    @property
    def text_keys(self) -> tuple[str, str]:
        """The keys of a text part that were read."""
        return "type", _TEXT_KEYS[self.kind]

    def image(self) -> ImagePart | None:
        return ImagePart.of(self.fields, self.where) if self.kind in IMAGE_KINDS else None


def read_content(content: object, where: str) -> Iterator[ContentPart]:
    """Yields the parts of a list, or one part for a string. Raises InvalidRequestError."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple) or not all(isinstance(p, Mapping) for p in parts):
        raise fault(where, "must be text or a list of objects")
    for number, part in enumerate(parts):
        place = f"{where}[{number}]"
        key = _TEXT_KEYS.get(kind := text_field(part, "type", place))
        yield ContentPart(kind, text_field(part, key, place) if key else None, part, place)


def left_out(kind: str) -> str:
    """The line that replaces a part which the model cannot take, such as an `input_image`."""
    name = kind[:MAX_KIND_CHARS].removeprefix("input_").removesuffix("_url")
    return f"[{name} left out: this model reads only text]"


def is_question(role: object, *, follows_tool_result: bool) -> bool:
    """Whether the reply would be about this message, so that none of its parts may be left out.

    Agents send a tool's picture in a user's message after the tool's result. That is no question.
    """
    return role == "user" and not follows_tool_result

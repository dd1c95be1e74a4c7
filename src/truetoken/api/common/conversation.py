"""What the readers of Responses' items and of Anthropic's blocks share."""

import reprlib
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from truetoken.api.common.body import Body
from truetoken.api.common.tool_set import Json, ToolSet
from truetoken.chat.content import ContentPart, left_out
from truetoken.chat.images import IMAGE_KEYS, ImagePart, images_in
from truetoken.chat.json_fields import fault, object_field, text_field
from truetoken.errors import InvalidRequestError
from truetoken.service import Message

_IMAGE_KEYS = IMAGE_KEYS | {"cache_control", "prompt_cache_breakpoint"}


class ConversationReader:
    """Collects messages and tools. Content that a model cannot take draws a warning."""

    def __init__(self, body: Body, max_chars: int) -> None:
        self.messages: list[Message] = []
        self.tool_set = ToolSet(max_chars)
        self.effort: str | None = None  # as the conversation itself last set it
        self.is_stored = False  # reading stored history, which draws no warnings
        self._body = body
        self._images: dict[str, ImagePart] = {}  # by their marks
        self._asked_about: list[ImagePart] = []
        self._unanswerable: InvalidRequestError | None = None

    def warn(self, text: str) -> None:
        if not self.is_stored:
            self._body.warn(text)

    def name_others(self, given: Mapping[str, Any], read: Container[str], where: str) -> None:
        if not self.is_stored:
            self._body.name_others(given, read, where)

    def begin_message(self, role: str) -> None:
        if role in ("user", "assistant"):
            self._unanswerable, self._asked_about = None, []

    def line_for(self, part: ContentPart, *, is_asked_about: bool) -> str:
        """The mark of an image, or what `stand_in` gives for any other part that is not text."""
        if (image := part.image()) is None:
            return self.stand_in(part.kind, part.where, is_asked_about=is_asked_about)
        self.name_others(part.fields, _IMAGE_KEYS, part.where)
        self._images[image.mark] = image
        self._asked_about += [image] * is_asked_about
        return image.mark

    def stand_in(self, kind: str, where: str, *, is_asked_about: bool) -> str:
        """Returns the line that replaces a part which is not text, and warns of it.

        With `is_asked_about`, `finish` refuses the request unless a later turn follows.
        """
        if is_asked_about:
            reason = f"has the type {reprlib.repr(kind)}; only text and images are supported"
            self._unanswerable = self._unanswerable or fault(where, reason)
        self.warn(f"{where}, of the type {reprlib.repr(kind)}, was left out: it is not text.")
        return left_out(kind)

    def read_effort(self, holder: Json, key: str, where: str) -> None:
        """Reads the object in which a message or an item may set the effort of later replies."""
        if holder.get(key) is not None:
            config, place = object_field(holder, key, where), f"{where}.{key}"
            self.name_others(config, ("effort",), place)
            if config.get("effort") is not None:
                self.effort = text_field(config, "effort", place)

    def add_note(self, *lines: str) -> None:
        """Adds a system message of those lines that are not empty, if there are any."""
        if any(lines):
            self.messages.append(Message(role="system", content="\n".join(filter(None, lines))))

    def finish(self) -> None:
        """Ends the reading. Raises InvalidRequestError if no model could read the question."""
        if self._unanswerable:
            raise self._unanswerable
        for image in self._asked_about:
            image.is_asked_about = True
        if self._images:
            self.messages = [
                replace(m, images=images_in(m.content, self._images)) for m in self.messages
            ]

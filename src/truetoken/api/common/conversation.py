"""What the readers of Responses' items and of Anthropic's blocks share."""

import reprlib
from collections.abc import Container, Mapping
from typing import Any

from truetoken.api.common.body import Body
from truetoken.api.common.tool_set import Json, ToolSet
from truetoken.chat.content import left_out
from truetoken.chat.json_fields import fault, object_field, text_field
from truetoken.errors import InvalidRequestError
from truetoken.service import Message


class ConversationReader:
    """Collects messages and tools. Content that a model cannot take draws a warning."""

    def __init__(self, body: Body, max_chars: int) -> None:
        self.messages: list[Message] = []
        self.tool_set = ToolSet(max_chars)
        self.effort: str | None = None  # as the conversation itself last set it
        self.is_stored = False  # reading stored history, which draws no warnings
        self._body = body
        self._unanswerable: InvalidRequestError | None = None

    def warn(self, text: str) -> None:
        if not self.is_stored:
            self._body.warn(text)

    def name_others(self, given: Mapping[str, Any], read: Container[str], where: str) -> None:
        if not self.is_stored:
            self._body.name_others(given, read, where)

    def begin_message(self, role: str) -> None:
        if role in ("user", "assistant"):
            self._unanswerable = None

    def stand_in(self, kind: str, where: str, *, is_asked_about: bool) -> str:
        """Returns the line that replaces a part which is not text, and warns of it.

        With `is_asked_about`, `finish` refuses the request unless a later turn follows.
        """
        if is_asked_about:
            reason = f"has the type {reprlib.repr(kind)}; only text is supported"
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
        """Ends the reading. Raises InvalidRequestError if the question has a non-text part."""
        if self._unanswerable:
            raise self._unanswerable

"""Collects the calls that a format's parser finds, and gives them their ids."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from truetoken.chat.parts import CallPart, ReplyPart
from truetoken.chat.scanner import MalformedError, Scanner
from truetoken.chat.tools import Tool, ToolUse, is_tool_name

_STYLED_ID = re.compile(r"call_[0-9a-f]{24}_([0-9])(v?)(n?)")


class CallStyle(NamedTuple):
    """How a model wrote a call, where templates write it otherwise.

    The call's id carries it, since that is all that every client sends back unchanged. The history
    can then have the model's own tokens, which are in the cache.
    """

    opening: int = 0  # the format's own number for it
    is_verbatim: bool = False  # the text of the arguments may not be spaced as `tojson` would
    is_name_last: bool = False  # in a call that is one JSON object, as Granite 3.1 writes it

    @classmethod
    def of(cls, call_id: object) -> "CallStyle":
        match = _STYLED_ID.fullmatch(call_id) if isinstance(call_id, str) else None
        return cls(int(match[1]), bool(match[2]), bool(match[3])) if match else cls()

    @property
    def suffix(self) -> str:
        return f"_{self.opening}{'v' * self.is_verbatim}{'n' * self.is_name_last}" * any(self)


class CallCollector:
    """The calls of one reply. The methods raise MalformedError for what is no call."""

    def __init__(
        self,
        use: ToolUse,
        text: Scanner,
        parts: list[ReplyPart],
        call_id: Callable[[int], str],
        *,
        is_constrained: bool,
    ) -> None:
        self.is_constrained = is_constrained
        self._tools = use.by_name
        self._text, self._parts, self._call_id = text, parts, call_id
        self._held: list[str] = []
        self._is_name_last = False
        self.current: CallPart | None = None  # the call that is not yet whole
        self.num_calls = 0
        self.opening = 0  # for the style of the next call
        # Text with no tag, such as a JSON answer, is a call only if it names a listed tool.
        self.is_meant_as_call = False

    def open(self, name: object, *, is_name_last: bool = False) -> Tool:
        takes_any = self.is_meant_as_call and not self.is_constrained
        if not (is_tool_name(name) and (name in self._tools or takes_any)):
            raise MalformedError
        self.current = CallPart(self.num_calls, self._call_id(self.num_calls), name, True, "")
        self._held, self.is_meant_as_call = [], True
        self._is_name_last = is_name_last
        self.add("")
        return self._tools.get(name) or Tool(name, {}, is_strict=False)

    def add(self, arguments: str) -> None:
        """Appends to the JSON text of the open call's arguments."""
        self._held.append(arguments)
        if self.is_constrained:
            self.release()

    def close(self) -> None:
        """Ends the open call, and consumes the text that has been read so far."""
        written = "".join(self._held)
        self.release(is_verbatim=self.is_constrained or _respaced(written) != written)
        self.current = None
        self._text.drain()

    def release(self, *, is_verbatim: bool = True) -> None:
        """Emits the open call's held arguments as a part of the reply."""
        call = self.current
        assert call is not None
        if call.is_first:
            style = CallStyle(self.opening, is_verbatim, self._is_name_last)
            call = call._replace(id=call.id + style.suffix)
            self.num_calls += 1
        self._parts.append(call._replace(text="".join(self._held)))
        self.current, self._held = call._replace(is_first=False), []


def _respaced(arguments: str) -> str:
    """The arguments as a template's `tojson` writes them. Raises unless they are a JSON object."""
    try:
        value = json.loads(arguments)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape may have made half of a surrogate pair
    except (ValueError, RecursionError):
        raise MalformedError from None
    if not isinstance(value, dict):
        raise MalformedError
    return text

"""Finds tool calls in text that arrives in pieces. How the text is cut never changes the result."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from truetoken.text.markers import CALL, END_CALL, PYTHON_TAG, unfinished_length

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_CALL_KEYS = frozenset({"name", "arguments", "parameters", "type", "id"})


class CallFormat(Enum):
    """Each value is that format's name for the arguments."""

    HERMES = "arguments"  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere
    LLAMA3 = "parameters"  # {"name": ..., "parameters": ...}, as the whole reply


@dataclass(frozen=True, kw_only=True)
class CallRules:
    format: CallFormat
    names: frozenset[str]
    # A grammar shapes the calls, so they cannot turn out malformed and may be passed on early.
    is_guided: bool = False
    may_follow_text: bool = True


class CallPiece(NamedTuple):
    """More of one call. The first piece has its name."""

    number: int
    name: str | None
    arguments: str


class _Brackets:
    """Follows the nesting of a JSON value."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._is_escaped = False

    def read_until(self, text: str, depths: tuple[int, ...]) -> int | None:
        """The length of text that ends with a bracket at one of `depths`, or before a tag."""
        for index, char in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char == "<":
                return index
            elif char in "{[]}":
                self.depth += 1 if char in "{[" else -1
                if self.depth in depths:
                    return index + 1
        return None


class CallFinder:
    """What is not a well-formed call of a known tool stays in the text, character for character."""

    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self.num_calls = 0
        # Each state reads from `_unread`, and says whether there may be more to do.
        self._state: Callable[[], bool] = self._before_call
        self._unread = ""
        self._held = ""  # read, and dropped only if a call follows
        self._value = ""  # of the call so far
        self._brackets = _Brackets()
        self._is_last = False
        self._text: list[str] = []
        self._pieces: list[CallPiece] = []

    def push(
        self, text: str, *, is_last: bool = False, is_cut: bool = False
    ) -> tuple[str, list[CallPiece]]:
        """The new text and pieces of calls. `is_cut` says that a limit has ended the reply."""
        self._unread, self._is_last = self._unread + text, is_last
        while self._state():
            pass
        if is_last:
            self._finish(is_cut)
        news = "".join(self._text), self._pieces
        self._text, self._pieces = [], []
        return news

    def _before_call(self) -> bool:
        """At the start or after a call, where any format's call may begin."""
        is_hermes = self._rules.format is CallFormat.HERMES
        start = self._unread.lstrip()
        if self.num_calls and not is_hermes:
            start = start.removeprefix(";").lstrip()
        tag = CALL if is_hermes else PYTHON_TAG
        if start.startswith(tag) or (not is_hermes and start.startswith("{")):
            self._held += self._take(len(self._unread) - len(start.removeprefix(tag)))
            self._state = self._before_value
        elif tag.startswith(start) and not self._is_last:
            return False
        elif self._rules.is_guided and self.num_calls:
            self._state = self._after_calls
        else:
            self._unread = start if self.num_calls and not start else self._unread
            self._state = self._in_text
        return True

    def _in_text(self) -> bool:
        text, end = self._unread, len(self._unread)
        if self._rules.format is CallFormat.HERMES and self._rules.may_follow_text:
            if (at := text.find(CALL)) >= 0:
                self._text.append(self._take(len(text[:at].rstrip())))
                self._state = self._before_call
                return True
            if not self._is_last:
                end = len(text[: end - unfinished_length(text, CALL)].rstrip())
        self._text.append(self._take(end))
        return False

    def _before_value(self) -> bool:
        self._held += self._take(len(self._unread) - len(self._unread.lstrip()))
        if not self._unread:
            return False
        self._brackets = _Brackets()
        self._state = self._in_value
        return self._unread[0] in "{[" or self._give_up()

    def _in_value(self) -> bool:
        end = self._brackets.read_until(self._unread, (0, 2) if self._rules.is_guided else (0,))
        self._value += self._take(end)
        if end is None:
            return False
        if self._brackets.depth == 2 and self._rules.is_guided and self._open_unfinished_call():
            self._state = self._in_arguments
        elif not self._brackets.depth and (calls := _read_calls(self._value, self._rules.names)):
            for name, arguments in calls:
                self._open_call(name, arguments)
            self._state = self._after_value
        else:
            self._give_up()
        return True

    def _in_arguments(self) -> bool:
        end = self._brackets.read_until(self._unread, (1,))
        if arguments := self._take(end):
            self._pieces.append(CallPiece(self.num_calls - 1, None, arguments))
        if end is not None:
            self._state = self._after_arguments
        return end is not None

    def _after_arguments(self) -> bool:
        if not self._unread:
            return False
        self._unread, self._state = self._unread.removeprefix("}"), self._after_value
        return True

    def _after_value(self) -> bool:
        start = self._unread.lstrip()
        if start.startswith(END_CALL):
            self._unread = start.removeprefix(END_CALL)
        elif END_CALL.startswith(start):
            self._unread = "" if self._is_last else self._unread
            return False
        self._state = self._before_call
        return True

    def _after_calls(self) -> bool:
        """A grammar lets nothing but tags and spaces follow the calls."""
        self._unread = ""
        return False

    def _finish(self, is_cut: bool) -> None:
        # A guided call that is cut before its arguments holds only the grammar's own words.
        if not (is_cut and (self._open_unfinished_call() or self._rules.is_guided)):
            self._text.append(self._held + self._value)

    def _open_unfinished_call(self) -> bool:
        head = _HEAD.match(self._value)
        if head is None or head[1] not in self._rules.names:
            return False
        self._open_call(head[1], self._value[head.end() - 1 :])
        return True

    def _open_call(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.num_calls, name, arguments))
        self.num_calls += 1
        self._held = self._value = ""

    def _give_up(self) -> bool:
        self._text.append(self._held + self._value)
        self._held = self._value = ""
        self._state = self._in_text
        return True

    def _take(self, length: int | None) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[len(taken) :]
        return taken


def _read_calls(text: str, names: frozenset[str]) -> list[tuple[str, str]]:
    """Names and arguments of one call, or of a list of them. Empty if any is malformed."""
    try:
        value = json.loads(text)
        return [_read_call(call, names) for call in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return []


def _read_call(call: Any, names: frozenset[str]) -> tuple[str, str]:
    match call:
        case {"arguments": _, "parameters": _}:
            pass
        case {"name": str(name)} if name in names and _CALL_KEYS.issuperset(call):
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # an escape may have spelled half of a surrogate pair
                return name, text
    raise ValueError("not a call")

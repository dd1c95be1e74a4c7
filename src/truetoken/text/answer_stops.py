"""Applies stop strings to a chat's answer, and not to the reasoning before it."""

from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

from truetoken.text.stops import Stops
from truetoken.types import ReasoningMarkers

T = TypeVar("T")
_Search = Generator[None, None, T]  # yields while it needs more text
_SPACES = " \t\r\n"
_MAX_SEEN_CHARS = 64  # more than any marker has


@lru_cache(maxsize=32)  # the sequences of a call have the same stops
def _holding(closer: str, stops: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(stop for stop in stops if closer in stop)


class AnswerStops:
    """Like `Stops`, but before the answer only a stop that holds the reasoning's closer matches."""

    def __init__(
        self, stops: tuple[str, ...], markers: ReasoningMarkers, *, keep_match: bool
    ) -> None:
        self._early = Stops(_holding(markers.closer, stops), keep_match=keep_match)
        self._late = Stops(stops, keep_match=keep_match)
        self._undecided = ""  # text that may be the start of the answer
        self._passed = ""  # text that lies before the answer, and has not been matched yet
        self._is_reasoning = False
        self._search: _Search[None] | None = self._find_answer(markers)

    def push(self, text: str, hidden: str, *, may_match: bool) -> tuple[str, str | None]:
        if self._search is None:
            return self._late.push(text, hidden, may_match=may_match)
        self._undecided += text
        is_found = next(self._search, True)
        passed, self._passed = self._passed, ""
        shown, stop = self._early.push(passed, "", may_match=may_match)
        if stop is not None or self._is_reasoning:
            return shown, stop
        # Outside the reasoning a hidden token may be a stop, even before any text of the answer.
        answer, stop = self._late.push(
            self._undecided * bool(is_found), hidden, may_match=may_match
        )
        if not is_found and stop is None:
            return shown, None
        self._search = None
        return shown + self._early.flush() + (answer if is_found else self._undecided), stop

    def flush(self) -> str:
        return self._early.flush() + self._undecided if self._search else self._late.flush()

    def _find_answer(self, markers: ReasoningMarkers) -> _Search[None]:
        """Reads past the reasoning, until `_undecided` is the start of the answer."""
        if markers.header_end:
            while (yield from self._starts_with(*markers.header_starts)):
                if not (yield from self._pass_through(markers.header_end)).endswith(markers.opener):
                    return
                yield from self._pass_reasoning(markers.closer)
        elif markers.is_open or (yield from self._starts_with(markers.opener, after=_SPACES)):
            yield from self._pass_reasoning(markers.closer)
            for line_break in markers.gap:
                if (yield from self._starts_with(line_break)):
                    self._pass(1)

    def _starts_with(self, *words: str, after: str = "") -> _Search[bool]:
        while not (text := self._undecided.lstrip(after)).startswith(words):
            if not any(word.startswith(text) for word in words):
                return False
            yield
        return True

    def _pass_reasoning(self, closer: str) -> _Search[None]:
        self._is_reasoning = True
        yield from self._pass_through(closer)
        self._is_reasoning = False

    def _pass_through(self, tag: str) -> _Search[str]:
        """Passes the text up to and including `tag`, and returns the last of it."""
        seen = ""
        while (at := (seen + self._undecided).find(tag)) < 0:
            seen = (seen + self._pass(len(self._undecided)))[-_MAX_SEEN_CHARS:]
            yield
        return seen + self._pass(at + len(tag) - len(seen))

    def _pass(self, count: int) -> str:
        text, self._undecided = self._undecided[:count], self._undecided[count:]
        self._passed += text
        return text

"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=32)  # the sequences of a call have the same stops
def _tables(stops: tuple[str, ...]) -> tuple[list[str], set[str], dict[str, tuple[str, ...]]]:
    """The stops in order, their first characters, and the stops by their last, longest first."""
    ordered = sorted(set(stops) - {""})
    groups: dict[str, list[str]] = {}
    for stop in sorted(ordered, key=len, reverse=True):
        groups.setdefault(stop[-1], []).append(stop)
    return ordered, {stop[0] for stop in ordered}, {c: tuple(g) for c, g in groups.items()}


class StopMatcher:
    """Finds the first stop string in a stream. The match that ends first wins, then the longest.

    It keeps only the longest end of the text that may still grow into a stop, so the work for a
    character does not depend on how much text came before. Setting up costs two sorts, where an
    automaton would need a state for every character of every stop.
    """

    __slots__ = ("_by_last_char", "_first_chars", "_keep_match", "_sorted", "_tail")

    def __init__(self, stops: Iterable[str], *, keep_match: bool) -> None:
        self._sorted, self._first_chars, self._by_last_char = _tables(tuple(stops))
        self._keep_match = keep_match
        self._tail = ""

    def push(self, text: str, *, may_match: bool = True) -> tuple[str, str | None]:
        """The text that no stop can claim any more, and the stop that matched, if one did.

        Without `may_match`, a stop that ends in `text` is passed over; one may still begin there.
        """
        num_old = len(self._tail)
        if not num_old and self._first_chars.isdisjoint(text):
            return text, None
        window = self._tail + text
        if may_match:
            for end, char in enumerate(text, num_old + 1):
                stops = self._by_last_char.get(char)
                if stops and window.endswith(stops, 0, end):
                    stop = next(stop for stop in stops if window.endswith(stop, 0, end))
                    self._tail = ""
                    kept = window[num_old:end] if self._keep_match else window[: end - len(stop)]
                    return kept, stop
        start = self._find_tail(window)
        self._tail = window[start:]
        # A match that stays in the output claims nothing, so nothing needs holding back.
        return (text if self._keep_match else window[:start]), None

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        tail, self._tail = self._tail, ""
        return "" if self._keep_match else tail

    def _find_tail(self, window: str) -> int:
        """The start of the longest suffix of `window` that could still grow into a stop."""
        stops = self._sorted
        for start, char in enumerate(window):
            if char in self._first_chars:
                tail = window[start:]
                after = bisect_right(stops, tail)  # a string's extensions sort right after it
                if after < len(stops) and stops[after].startswith(tail):
                    return start
        return len(window)


class Stops:
    """Finds stop strings where special tokens are hidden, both with their text and without it."""

    __slots__ = ("_has_stops", "_is_shown", "_num_free", "_unsent", "_with", "_without")

    def __init__(self, stops: tuple[str, ...], *, keep_match: bool) -> None:
        self._has_stops = bool(stops)
        self._with = StopMatcher(stops, keep_match=keep_match)
        self._without = StopMatcher(stops, keep_match=keep_match)
        self._is_shown = b""  # 1 or 0 for each character that `_with` holds back
        self._unsent = ""  # shown text that either matcher holds back
        self._num_free = (0, 0)  # how much of that each has let go

    def push(self, text: str, hidden: str, *, may_match: bool) -> tuple[str, str | None]:
        """As `StopMatcher.push`, for `text` and then `hidden`, which never comes out."""
        if not self._has_stops:
            return text, None
        whole, stop_with = self._with.push(text + hidden, may_match=may_match)
        shown, stop_without = self._without.push(text, may_match=may_match)
        is_shown = self._is_shown + b"\1" * len(text) + bytes(len(hidden))
        free_with = self._num_free[0] + is_shown.count(1, 0, len(whole))
        free_without = self._num_free[1] + len(shown)
        if stop_without is not None:
            count, stop = free_without, stop_without
        elif stop_with is not None:
            count, stop = free_with, stop_with
        else:
            count, stop = min(free_with, free_without), None
        unsent = self._unsent + text
        self._is_shown, self._unsent = is_shown[len(whole) :], unsent[count:]
        self._num_free = (free_with - count, free_without - count)
        return unsent[:count], stop

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        return self._unsent

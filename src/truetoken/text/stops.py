"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopMatcher:
    """The match that ends first wins, then the longest.

    It keeps only the longest end of the text that may still grow into a stop, so the work for a
    character does not depend on how much text came before. Setting up costs two sorts, where an
    automaton would need a state for every character of every stop.
    """

    __slots__ = ("_by_last_char", "_first_chars", "_keep_match", "_sorted", "_tail")

    def __init__(self, stops: Iterable[str], *, keep_match: bool) -> None:
        self._sorted = sorted(set(stops) - {""})
        self._first_chars = {stop[0] for stop in self._sorted}
        groups: dict[str, list[str]] = {}
        for stop in sorted(self._sorted, key=len, reverse=True):
            groups.setdefault(stop[-1], []).append(stop)
        self._by_last_char = {char: tuple(group) for char, group in groups.items()}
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
        """Where the longest end of `window` begins that a longer stop starts with."""
        stops = self._sorted
        for start, char in enumerate(window):
            if char in self._first_chars:
                tail = window[start:]
                after = bisect_right(stops, tail)  # a string's extensions sort right after it
                if after < len(stops) and stops[after].startswith(tail):
                    return start
        return len(window)

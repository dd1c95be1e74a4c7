"""Finds the positions at which waiting prompts diverge from one that is being prefilled."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Sequence

import numpy as np

_WIDTH = 4  # bytes of a packed token id
_AFTER_EVERY_ID = b"\xff" * _WIDTH
_MAX_FORKS = 16  # in one span; each may take a snapshot


def _pack(tokens: Sequence[int]) -> bytes:
    """The hash of an image's row is cut short. At worst, a snapshot is then misplaced."""
    if min(tokens, default=0) < 0:
        tokens = [token if token >= 0 else -2 - token % 2**30 for token in tokens]
    return np.array(tokens, np.int32).tobytes()


def _common_length(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // _WIDTH
    differs = np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class WaitingPrompts:
    """The prompts of waiting sequences, sorted so that those with one prefix lie side by side."""

    def __init__(self) -> None:
        self._sorted: dict[Hashable, list[bytes]] = {}  # by cache key
        self._prompts: dict[int, tuple[Hashable, bytes]] = {}  # by sequence number
        self._latest: tuple[Sequence[int], bytes] = ((), b"")  # a prompt's choices come together

    def add(self, number: int, key: Hashable, prompt: Sequence[int]) -> None:
        if prompt is not self._latest[0]:
            self._latest = (prompt, _pack(prompt))
        self._prompts[number] = (key, self._latest[1])
        insort(self._sorted.setdefault(key, []), self._latest[1])

    def remove(self, number: int) -> None:
        if number in self._prompts:
            key, packed = self._prompts.pop(number)
            del self._sorted[key][bisect_left(self._sorted[key], packed)]
            if not self._sorted[key]:
                del self._sorted[key]

    def forks(self, key: Hashable, tokens: Sequence[int], start: int, end: int) -> list[int]:
        """Each length above `start`, up to `end`, that a prompt has in common with `tokens`."""
        found: list[int] = []
        prompts = self._sorted.get(key)
        packed = _pack(tokens[: end + 1]) if prompts else b""
        while prompts and start < end and len(found) < _MAX_FORKS:
            prefix = packed[: (start + 1) * _WIDTH]
            first, last = (
                bisect_left(prompts, bound) for bound in (prefix, prefix + _AFTER_EVERY_ID)
            )
            if first == last:
                break
            start = min(_common_length(packed, prompts[at]) for at in (first, last - 1))
            if start <= end:
                found.append(start)
        return found

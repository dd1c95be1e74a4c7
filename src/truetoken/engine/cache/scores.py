"""Prompt scores that have been computed already, kept beside the blocks that gave them."""

from collections import OrderedDict
from collections.abc import Hashable

from truetoken.types import TokenScore

# Scores are Python objects, outside the backend's stores. They get this much on top of those.
_SHARE_OF_CACHE = 1 / 16
_MIN_BYTES = 8 << 20
_SCORE_BYTES, _ALTERNATIVE_BYTES = 320, 170


def _size(score: TokenScore) -> int:
    return _SCORE_BYTES + _ALTERNATIVE_BYTES * (len(score.top) + len(score.listed))


class ScoreCache:
    """Keeps, for each row of a block, the token that was last scored after it and its score."""

    def __init__(self, cache_bytes: int) -> None:
        self.capacity = max(_MIN_BYTES, int(cache_bytes * _SHARE_OF_CACHE))
        self.num_bytes = 0
        # Least recently used first.
        self._blocks: OrderedDict[Hashable, dict[int, tuple[int, TokenScore]]] = OrderedDict()

    def get(self, block: Hashable, row: int, token: int) -> TokenScore | None:
        known = self._blocks.get(block, {}).get(row)
        if known is None or known[0] != token:
            return None
        self._blocks.move_to_end(block)
        return known[1]

    def put(self, block: Hashable, row: int, token: int, score: TokenScore) -> None:
        rows = self._blocks.setdefault(block, {})
        self._blocks.move_to_end(block)
        self.num_bytes += _size(score) - (_size(rows[row][1]) if row in rows else 0)
        rows[row] = (token, score)
        while self.num_bytes > self.capacity:
            self.drop(next(iter(self._blocks)))

    def first_rows(self, block: Hashable, num_rows: int) -> list[tuple[int, int, TokenScore]]:
        """The row, token and score of each cached entry in the block's first `num_rows` rows."""
        return [
            (row, *known) for row, known in self._blocks.get(block, {}).items() if row < num_rows
        ]

    def drop(self, block: Hashable) -> None:
        self.num_bytes -= sum(_size(score) for _, score in self._blocks.pop(block, {}).values())

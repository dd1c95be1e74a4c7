"""One sequence's blocks."""

from collections.abc import Hashable

from truetoken.batch import BLOCK_SIZE, Copy
from truetoken.engine.cache.blocks import Block, BlockPool, Node
from truetoken.types import TokenScore


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class BlockTable:
    """Starts with the longest prefix of `tokens` that is cached under `key`. Must be released.

    With no key, it shares nothing.
    """

    def __init__(self, pool: BlockPool, key: Hashable, tokens: list[int]) -> None:
        self._pool = pool
        self._root = pool.hold_root(key)
        self._blocks: list[Block] = []
        self.ids: list[int] = []
        self.num_computed = 0
        parent: Node = self._root
        for start in range(0, len(tokens), BLOCK_SIZE):
            block, length = parent.closest_child(tuple(tokens[start : start + BLOCK_SIZE]))
            if block is None:
                break
            pool.hold(block)
            self._append(block)
            self.num_computed += length
            if length < BLOCK_SIZE:
                break
            parent = block

    def make_writable(self) -> list[Copy] | None:
        """Swaps a borrowed, partly matching last block for a copy. None if no block is free.

        Call it once, before reserving. The copy must run before any other block is written.
        """
        num_rows = self.num_computed % BLOCK_SIZE
        if not num_rows:
            return []
        borrowed = self._blocks[-1]
        if not self._pool.num_free and borrowed.holders > 1:
            return None
        # Released first, so that the last free block will do: it is then its own copy.
        self._pool.release(borrowed)
        own = self._blocks[-1] = self._pool.take()
        self.ids[-1] = own.id
        own.scores = {row: score for row, score in borrowed.scores.items() if row < num_rows}
        return [Copy(borrowed.id, own.id, num_rows)]

    def reserve(self, num_tokens: int) -> bool:
        """Makes room for that many positions in all, or changes nothing."""
        missing = blocks_for(num_tokens) - len(self._blocks)
        if missing > self._pool.num_free:
            return False
        for _ in range(missing):
            self._append(self._pool.take())
        return True

    def commit(self, tokens: list[int], num_computed: int) -> None:
        """Records that the positions below `num_computed` now hold those of `tokens`."""
        first, self.num_computed = self.num_computed, num_computed
        if self._root.key is None or first == num_computed:
            return
        for index in range(first // BLOCK_SIZE, blocks_for(num_computed)):
            rows = tuple(tokens[index * BLOCK_SIZE : min(num_computed, (index + 1) * BLOCK_SIZE)])
            own, parent = self._blocks[index], self._blocks[index - 1] if index else self._root
            twin, length = parent.closest_child(rows) if len(rows) == BLOCK_SIZE else (None, 0)
            if twin is not None and length == BLOCK_SIZE:
                # One path for each prefix, so that a lookup finds all that follows it.
                self._pool.hold(twin)
                self._pool.release(own)
                self._blocks[index], self.ids[index] = twin, twin.id
            else:
                self._pool.publish(own, parent, rows)

    def slot(self, position: int) -> int:
        return self.ids[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def recall(self, position: int, next_token: int, num_top: int) -> TokenScore | None:
        """That token's score after `position`, if someone has worked it out already."""
        known = self._blocks[position // BLOCK_SIZE].scores.get(position % BLOCK_SIZE)
        if known is None or known[0] != next_token or len(known[1].top) < num_top:
            return None
        score = known[1]
        return score if len(score.top) == num_top else score._replace(top=score.top[:num_top])

    def remember(self, position: int, next_token: int, score: TokenScore) -> None:
        self._blocks[position // BLOCK_SIZE].scores[position % BLOCK_SIZE] = (next_token, score)

    def release(self) -> None:
        while self._blocks:
            self._pool.release(self._blocks.pop())
        self._pool.release_root(self._root)

    def _append(self, block: Block) -> None:
        self._blocks.append(block)
        self.ids.append(block.id)

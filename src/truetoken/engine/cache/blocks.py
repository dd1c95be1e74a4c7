"""The cache's blocks: who holds them, what they contain, and which to give up next.

Blocks with contents form a tree in which a path is a token sequence. Tokens are compared
exactly, so no two prefixes can be mistaken for each other.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from truetoken.types import TokenScore

_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    children: "list[Block]" = field(default_factory=list)  # sorted by their tokens
    holders: int = 0

    def closest_child(self, tokens: tuple[int, ...]) -> "tuple[Block | None, int]":
        """The child that shares the longest start with `tokens`, and that length."""
        at = bisect_left(self.children, tokens, key=_by_tokens)
        best, longest = None, 0
        for child in reversed(self.children[max(0, at - 1) : at + 1]):
            if child.tokens == tokens:
                return child, len(tokens)
            if (length := common_length(child.tokens, tokens)) > longest:
                best, longest = child, length
        return best, longest


@dataclass(eq=False, slots=True)
class Root(Node):
    """Sequences share blocks only under the same key."""

    key: Hashable = None


@dataclass(eq=False, slots=True)
class Block(Node):
    """Whoever holds a block holds its ancestors too."""

    id: int = 0
    parent: Node | None = None  # None until it has contents
    tokens: tuple[int, ...] = ()
    # By row: the token that was last scored after it, and that score.
    scores: dict[int, tuple[int, TokenScore]] = field(default_factory=dict)


def common_length(a: tuple[int, ...] | list[int], b: tuple[int, ...] | list[int]) -> int:
    for length, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return length
    return min(len(a), len(b))


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_touched = 0  # later ids have never been used, so their memory is not committed
        self._empty: list[int] = []
        # Least recently held first. A block table is released from its end, so leaves come first.
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._roots: dict[Hashable, Root] = {}

    @property
    def num_free(self) -> int:
        """Blocks that nobody holds, with or without contents."""
        return self.num_blocks - self._num_touched + len(self._empty) + len(self._idle)

    def hold_root(self, key: Hashable) -> Root:
        root = self._roots.setdefault(key, Root(key=key))
        root.holders += 1
        return root

    def release_root(self, root: Root) -> None:
        root.holders -= 1
        self._prune(root)

    def take(self) -> Block:
        """An empty block, held. There must be a free one."""
        if not self._empty:
            if self._num_touched < self.num_blocks:
                self._empty.append(self._num_touched)
                self._num_touched += 1
            else:
                self._discard(self._idle.popitem(last=False)[0])
        return Block(id=self._empty.pop(), holders=1)

    def hold(self, block: Block) -> None:
        self._idle.pop(block, None)
        block.holders += 1

    def release(self, block: Block) -> None:
        block.holders -= 1
        if block.holders:
            return
        if block.parent is None:
            self._discard(block)
        elif not block.children and (twin := self._covering_sibling(block, block.parent)):
            twin.scores |= block.scores
            self._discard(block)
        else:
            self._idle[block] = None

    def publish(self, block: Block, parent: Node, tokens: tuple[int, ...]) -> None:
        """Offers the block's first rows to others. `tokens` extend those it had."""
        self._unlink(block)
        block.parent, block.tokens = parent, tokens
        insort(parent.children, block, key=_by_tokens)

    def _covering_sibling(self, block: Block, parent: Node) -> Block | None:
        """Another block that has all of this one's rows."""
        at = bisect_left(parent.children, block.tokens, key=_by_tokens)
        for other in parent.children[at : at + 2]:
            if other is not block and other.tokens[: len(block.tokens)] == block.tokens:
                return other
        return None

    def _discard(self, block: Block) -> None:
        assert not block.children and not block.holders
        self._unlink(block)
        self._empty.append(block.id)
        if isinstance(block.parent, Root):
            self._prune(block.parent)

    def _unlink(self, block: Block) -> None:
        if block.parent is not None:
            siblings = block.parent.children
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_by_tokens))]

    def _prune(self, root: Root) -> None:
        if not root.holders and not root.children:
            del self._roots[root.key]

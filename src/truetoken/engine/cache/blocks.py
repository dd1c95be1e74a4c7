"""The cached blocks, as a tree in which a path is a sequence of tokens.

Tokens are compared exactly, so no two prefixes can be mistaken for each other.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Sequence
from operator import attrgetter

from truetoken.batch import BLOCK_SIZE, CacheStore
from truetoken.engine.cache.pages import Page, PagePool
from truetoken.engine.cache.scores import ScoreCache

_by_tokens = attrgetter("tokens")


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    for length, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return length
    return min(len(a), len(b))


class PrefixTree:
    """One backend's cached prefixes. Sequences share them only under the same key."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.scores = ScoreCache(pool.budget.idle_limit)
        self.roots: dict[Hashable, Root] = {}

    def hold_root(self, key: Hashable) -> "Root":
        root = self.roots.setdefault(key, Root(self, key))
        root.holders += 1
        return root


class PrefixNode:
    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self.children: list[Block] = []  # sorted by their tokens
        # Pages of the other stores, which are of use only while this node is cached.
        self.attached: dict[Hashable, Page] = {}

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

    def match(self, tokens: list[int]) -> "tuple[list[Block], int]":
        """The path to the longest cached prefix of `tokens`, and that prefix's length."""
        path: list[Block] = []
        node, matched = self, 0
        while matched == len(path) * BLOCK_SIZE < len(tokens):
            block, length = node.closest_child(tuple(tokens[matched : matched + BLOCK_SIZE]))
            if block is None:
                break
            path.append(block)
            node, matched = block, matched + length
        return path, matched

    def evict_attached(self) -> None:
        for page in list(self.attached.values()):
            page.evict()


class Root(PrefixNode):
    def __init__(self, tree: PrefixTree, key: Hashable) -> None:
        super().__init__(tree)
        self.key = key
        self.holders = 0

    def release(self) -> None:
        self.holders -= 1
        self.prune()

    def prune(self) -> None:
        if not self.holders and not self.children:
            self.evict_attached()
            del self.tree.roots[self.key]


class Block(PrefixNode, Page):
    """A page of keys and values that is also a node of the prefix tree.

    Whoever holds a block holds its ancestors too, and releases it before them. So the least
    recently held block is always a leaf.
    """

    def __init__(self, tree: PrefixTree) -> None:
        PrefixNode.__init__(self, tree)
        Page.__init__(self, tree.pool, CacheStore.BLOCKS)
        self.parent: PrefixNode | None = None  # None until it is published
        self.tokens: tuple[int, ...] = ()

    @property
    def is_cached(self) -> bool:
        return self.parent is not None

    def publish(self, parent: PrefixNode, tokens: tuple[int, ...]) -> None:
        """Makes the block's first rows findable under `parent`. `tokens` may only grow."""
        self._unlink()
        self.parent, self.tokens = parent, tokens
        insort(parent.children, self, key=_by_tokens)

    def release(self) -> None:
        super().release()
        if not self.holders and not self.children and (twin := self._covering_sibling()):
            for known in self.tree.scores.first_rows(self, BLOCK_SIZE):
                self.tree.scores.put(twin, *known)
            self.evict()

    def detach(self) -> None:
        assert not self.children and not self.holders
        self.pool.note_uncached(self)
        self._unlink()
        self.evict_attached()
        self.tree.scores.drop(self)
        parent, self.parent = self.parent, None
        if isinstance(parent, Root):
            parent.prune()

    def _covering_sibling(self) -> "Block | None":
        """Another block that has all of this one's rows, in every store."""
        siblings = self.parent.children if self.parent else []
        at = bisect_left(siblings, self.tokens, key=_by_tokens)
        for other in siblings[at : at + 2]:
            covers = other.tokens[: len(self.tokens)] == self.tokens
            if other is not self and covers and self.attached.keys() <= other.attached.keys():
                return other
        return None

    def _unlink(self) -> None:
        if self.parent is not None:
            siblings = self.parent.children
            del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_by_tokens))]

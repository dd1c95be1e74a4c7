"""Finds how far the files on disk can carry a sequence."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from truetoken.batch import BLOCK_SIZE, CacheStore, ModelShape, blocks_for
from truetoken.engine.cache.disk.names import PageNames
from truetoken.engine.cache.window import first_seen


class Wanted(NamedTuple):
    start: int  # the positions before this one are in memory
    end: int  # no later position may come from a cache
    is_final: bool  # nothing will be computed after `end`
    max_blocks: int  # no later block is looked for


class Found(NamedTuple):
    num_matched: int  # tokens that have their blocks on disk
    position: int  # up to which all that is needed is there too
    goes_on: bool  # that includes the window and the recurrent state

    def end_of_block(self, index: int) -> int:
        """The position that names the block's files."""
        return min((index + 1) * BLOCK_SIZE, self.num_matched)


def find_prefix(
    has_file: Callable[[str], bool], names: PageNames, shape: ModelShape, wanted: Wanted
) -> Found:
    """Looks only at names, so a file that it counts on may yet turn out to be gone or damaged."""
    has = cache(lambda store, end: has_file(names.of(store, end)))
    first = wanted.start // BLOCK_SIZE
    # Prefixes are evicted from their ends, so the blocks that are there come first.
    indices = range(first, min(wanted.max_blocks, len(names.tokens) // BLOCK_SIZE))
    num_whole = first + bisect_left(
        indices, True, key=lambda index: not has(CacheStore.BLOCKS, (index + 1) * BLOCK_SIZE)
    )
    whole = num_whole * BLOCK_SIZE
    ends = range(min(len(names.tokens), whole + BLOCK_SIZE - 1), whole, -1)
    num_matched = next((end for end in ends if has(CacheStore.BLOCKS, end)), whole)
    found = Found(num_matched, min(num_matched, wanted.end), goes_on=False)
    if wanted.is_final and found.position == wanted.end:
        return found

    def can_resume(position: int) -> bool:
        if shape.state_bytes and not has(CacheStore.STATES, position):
            return False
        seen = range(max(first, first_seen(position, shape.window)), blocks_for(position))
        return not shape.window or all(
            has(CacheStore.WINDOW_BLOCKS, found.end_of_block(index)) for index in reversed(seen)
        )

    position = next(filter(can_resume, range(found.position, wanted.start, -1)), wanted.start)
    return Found(num_matched, position, goes_on=True)

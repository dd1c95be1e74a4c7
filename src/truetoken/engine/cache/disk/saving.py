"""Decides which of a sequence's pages go to the disk, and when."""

import time
from collections.abc import Sequence

from truetoken.batch import BLOCK_SIZE, CacheStore, ModelShape, blocks_for
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.disk.names import PageNames
from truetoken.engine.cache.disk.writer import PageWriter

# A state is as large as the keys and values of hundreds of tokens. One is saved only if the rows
# since the last saved one take at least this share of its size.
_MIN_SHARE_OF_A_STATE = 1 / 8
# Each block counts as used a little before its parent, so that a prefix is evicted from its end.
_NS_PER_BLOCK = 1000


class TableSaver:
    """Saves a table's whole blocks as they are committed, and the positions to resume from."""

    def __init__(
        self,
        writer: PageWriter,
        table: BlockTable,
        names: PageNames,
        shape: ModelShape,
        prompt: range,
        image_ends: Sequence[int] = (),
    ) -> None:
        """`prompt` runs from the first position that was not cached to the prompt's end.

        The end of an image is always saved, since going on from before it would need the tower.
        """
        self._image_ends = image_ends
        self._writer, self._table, self._names = writer, table, names
        self._start = self._end = prompt.start
        self._prompt_len = prompt.stop
        self._started_ns = time.time_ns()
        row_bytes = (shape.block_bytes + shape.window_block_bytes) / BLOCK_SIZE
        gap = int(_MIN_SHARE_OF_A_STATE * shape.state_bytes / row_bytes)
        earlier = range(self._start, max(0, self._start - gap), -1)
        self._first_state = gap + next(filter(self._has_saved_state, earlier), earlier.stop)

    def save_committed(self) -> None:
        """Call it after each commit, once the step that computed the rows has run."""
        table, first = self._table, self._end
        self._end = end = table.num_computed
        for index in range(first // BLOCK_SIZE, end // BLOCK_SIZE):
            self._save_whole_block(index, self._started_ns, is_new=True)
        for position in table.snapshot_positions(first, end):
            self._save_state(position, self._started_ns)
        for position in (*self._image_ends, self._prompt_len):
            if first < position <= end:
                self._save_last_block(position, self._started_ns)

    def save_end(self, *, may_go_on: bool) -> None:
        """Saves where the table ends, and records the use of all its pages. Call it last."""
        table, now = self._table, time.time_ns()
        for index, block in enumerate(table.blocks[: self._end // BLOCK_SIZE]):
            self._save_whole_block(index, now, is_new=False)
            for page in (block, *block.attached.values()):
                self._writer.refresh(page, _used_ns(now, index + (page is not block)))
        self._save_last_block(self._end, now)
        if may_go_on:
            table.publish_state()
            self._save_state(self._end, now)

    def _has_saved_state(self, position: int) -> bool:
        page = self._table.snapshot(position)
        return page is not None and self._writer.is_saved(page)

    def _save_whole_block(self, index: int, now: int, *, is_new: bool) -> None:
        for page in self._table.pages_of_block(index):
            if not self._writer.is_saved(page):
                name = self._names.of(page.store, (index + 1) * BLOCK_SIZE)
                self._writer.save(page, name, _used_ns(now, index), is_new=is_new)

    def _save_last_block(self, end: int, now: int) -> None:
        """A lookup finds a part of a block only under the name of exactly those tokens."""
        index = end // BLOCK_SIZE
        for page in self._table.pages_of_block(index) if end % BLOCK_SIZE else ():
            name = self._names.of(page.store, end)
            self._writer.save_start(page, name, _used_ns(now, index), is_new=end > self._start)

    def _save_state(self, position: int, now: int) -> None:
        page = self._table.snapshot(position)
        is_due = position >= self._first_state or position in self._image_ends
        if page and is_due and not self._writer.is_saved(page):
            self._save_last_block(position, now)
            name = self._names.of(CacheStore.STATES, position)
            self._writer.save(page, name, _used_ns(now, blocks_for(position)), is_new=True)


def _used_ns(now: int, index: int) -> int:
    return now - index * _NS_PER_BLOCK

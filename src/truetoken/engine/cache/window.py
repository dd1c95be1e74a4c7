"""One sequence's keys and values in the layers with a sliding window."""

from collections.abc import Collection, Mapping

from truetoken.batch import BLOCK_SIZE, NO_BLOCK, CacheStore, Copy, blocks_for
from truetoken.engine.cache.blocks import Block
from truetoken.engine.cache.pages import Page, PagePool

WINDOW = "window"  # the key under which a block's window block is attached to it


def first_seen(position: int, window: int) -> int:
    """The first block that a token at this position attends to."""
    return max(0, position - window + 1) // BLOCK_SIZE


class WindowTable:
    """Holds only the window blocks that the sequence can still attend to.

    Those that it has passed stay cached, but are the first to be evicted, unless they lie just
    before a position from which another sequence is likely to resume.
    """

    def __init__(self, pool: PagePool, blocks: list[Block], position: int) -> None:
        self._pool = pool
        self._window = pool.backend.shape.window
        self._first = first_seen(position, self._window)
        self._pages = {i: blocks[i].attached[WINDOW] for i in range(self._first, len(blocks))}
        self._passed: list[Page] = []  # those that are likely to be reused
        for page in self._pages.values():
            page.hold()
        self.ids = [NO_BLOCK] * self._first + [page.id for page in self._pages.values()]

    @property
    def last(self) -> Page:
        return self._pages[len(self.ids) - 1]

    def copy_last(self, num_rows: int) -> Copy:
        """Swaps the last page for a new one, as BlockTable.make_writable does."""
        borrowed = self.last
        self._pool.keep_readable(borrowed)
        borrowed.release()
        self._put(len(self.ids) - 1, self._new_page())
        return Copy(borrowed.id, self.last.id, num_rows)

    def bytes_missing(self, end: int) -> int:
        return (
            max(0, blocks_for(end) - len(self.ids))
            * self._pool.page_bytes[CacheStore.WINDOW_BLOCKS]
        )

    def reserve(self, end: int) -> None:
        for index in range(len(self.ids), blocks_for(end)):
            self.ids.append(NO_BLOCK)
            self._put(index, self._new_page())

    def drop_reserved(self, position: int) -> None:
        """Gives back the pages that hold nothing before `position`."""
        while len(self.ids) > blocks_for(position):
            self._pages.pop(len(self.ids) - 1).release()
            self.ids.pop()

    def skip(self, position: int, pages: Mapping[int, Page]) -> None:
        """Goes on from `position`, with these pages in place of its own at their indices."""
        self._first = first_seen(position, self._window)
        self.ids += [NO_BLOCK] * (blocks_for(position) - len(self.ids))
        for index in [index for index in self._pages if index < self._first or index in pages]:
            self._pages.pop(index).release()
            self.ids[index] = NO_BLOCK
        for index, page in pages.items():
            page.hold()
            self._put(index, page)

    def publish(self, index: int, block: Block) -> None:
        if index < self._first:  # it was skipped
            return
        own, cached = self._pages[index], block.attached.get(WINDOW)
        if cached is None:
            own.attach(block.attached, WINDOW)
        elif cached is not own:
            cached.hold()
            own.release()
            self._put(index, cached)

    def advance(self, position: int, resume_points: Collection[int]) -> None:
        """Releases the pages that the window has left behind."""
        while self._first < first_seen(position, self._window):
            index, page = self._first, self._pages.pop(self._first)
            if any(first_seen(p, self._window) <= index < blocks_for(p) for p in resume_points):
                page.high_priority = True
                self._passed.append(page)
            page.release()
            self.ids[index], self._first = NO_BLOCK, index + 1

    def release(self) -> None:
        for page in self._passed:
            page.refresh()
        for page in self._pages.values():
            page.high_priority = True
            page.release()

    def _new_page(self) -> Page:
        return Page(self._pool, CacheStore.WINDOW_BLOCKS, high_priority=False)

    def _put(self, index: int, page: Page) -> None:
        self._pages[index], self.ids[index] = page, page.id

"""Fills an admitted sequence's pages from the disk, while the engine goes on with others."""

import logging
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from truetoken.batch import BLOCK_SIZE, CacheStore, ModelShape, PageAccess
from truetoken.engine.cache.block_table import BlockTable, Skip
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.engine.cache.disk.lookup import Found, Wanted, find_prefix
from truetoken.engine.cache.disk.names import PageNames
from truetoken.engine.cache.disk.page_file import PageFile
from truetoken.engine.cache.disk.workers import DiskWorkers
from truetoken.engine.cache.pages import Page

logger = logging.getLogger(__name__)

_MAX_TRIES = 4  # each goes without the files that the ones before could not read


class _Reading:
    """Lets the readers' threads write a sequence's pages, until the sequence takes them back."""

    def __init__(self, pages: Iterable[Page]) -> None:
        self.locks = {page: threading.Lock() for page in pages}  # held only to copy a page
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        for lock in self.locks.values():
            with lock:
                pass


class PageReader:
    def __init__(
        self,
        folder: PageFolder,
        access: PageAccess,
        shape: ModelShape,
        finders: DiskWorkers,
        readers: DiskWorkers,
    ) -> None:
        """Lookups have threads of their own, so that a miss never waits for another's pages."""
        self.bytes_read = 0
        self._folder, self._access, self._shape = folder, access, shape
        self._finders, self._readers = finders, readers
        self._own = threading.local()

    @property
    def is_slow(self) -> bool:
        """Whether computing a prompt is now likely to be faster than reading it."""
        return self._finders.is_slow or self._readers.is_slow

    def restore(
        self, table: BlockTable, names: PageNames, wanted: Wanted, row_s: float
    ) -> Generator[bool, None, dict[Page, str]]:
        """Moves the table on as far as the disk allows. Returns the pages read, with their names.

        It yields True whenever it must wait, and may be closed there. After its first yield it
        takes pages, and so must not be advanced while a batch is planned or run. `row_s` is the
        time that computing a row takes.
        """
        unreadable: set[str] = set()

        def has_file(name: str) -> bool:
            return name not in unreadable and self._folder.has(name)

        for _ in range(_MAX_TRIES):
            find = partial(find_prefix, has_file, names, self._shape, wanted)
            lookup = self._finders.submit(find, BLOCK_SIZE * row_s)
            yield True  # even if the lookup has ended, since the first advance comes during a plan
            if not (yield from self._wait([lookup])):
                break
            found = lookup.result()
            if found.num_matched > wanted.start:
                table.resume_points.add(found.num_matched)
            if found.position <= wanted.start:
                break
            if (skip := table.reserve_skip(found.position, goes_on=found.goes_on)) is None:
                break
            files = _files_of(skip, found, names)
            try:
                failed = yield from self._read_all(files, (found.position - wanted.start) * row_s)
                if failed is None:
                    break
                if not failed:
                    table.commit_skip(names.tokens, skip)
                    return files
            finally:
                skip.release()
            unreadable.update(files[page] for page in failed)
            lost = (index for index, block in skip.blocks.items() if block in failed)
            wanted = wanted._replace(max_blocks=next(lost, wanted.max_blocks))
        return {}

    def _read_all(
        self, files: dict[Page, str], worth_s: float
    ) -> Generator[bool, None, set[Page] | None]:
        """Returns the pages that could not be read, or None if the disk is too slow."""
        reading = _Reading(files)
        reads = {
            page: self._readers.submit(
                partial(self._read, reading, page, name), worth_s / len(files)
            )
            for page, name in files.items()
        }
        try:
            if not (yield from self._wait(list(reads.values()))):
                return None
        finally:
            reading.close()
        failed = {page for page, read in reads.items() if not read.result()}
        self.bytes_read += sum(
            self._access.saved_page_bytes[p.store] for p in reads.keys() - failed
        )
        return failed

    def _wait(self, futures: list[Future[Any]]) -> Generator[bool, None, bool]:
        """Returns whether all have ended without an error, which they must do in good time."""
        try:
            for future in futures:
                while not future.done():
                    if self.is_slow:
                        logger.warning("The cache's disk is too slow, so a prompt is computed anew")
                        return False
                    yield True
                if error := future.exception():
                    logger.error("The cache on disk could not be read", exc_info=error)
                    return False
            return True
        finally:
            for future in futures:
                future.cancel()

    def _read(self, reading: _Reading, page: Page, name: str) -> bool:
        """Runs on a reader's thread. The page is written only once its file has proved sound."""
        # A state may be very large, and a prompt has only one, so its memory is not kept.
        files: dict[CacheStore, PageFile] = (
            {} if page.store == CacheStore.STATES else vars(self._own).setdefault("files", {})
        )
        if page.store not in files:
            files[page.store] = PageFile(self._access.saved_page_bytes[page.store])
        if not self._folder.read(name, files[page.store]):
            return False
        with reading.locks[page]:
            if reading.is_open:
                self._access.write_page(page.store, page.id, files[page.store].page)
        return True


def _files_of(skip: Skip, found: Found, names: PageNames) -> dict[Page, str]:
    files = {
        page: names.of(page.store, found.end_of_block(index))
        for pages in (skip.blocks, skip.window_blocks)
        for index, page in pages.items()
    }
    if skip.state:
        files[skip.state] = names.of(CacheStore.STATES, skip.position)
    return files

"""Writes cached pages in the background, straight from the cache's own memory.

A page that waits to be written is not held, so a slow disk takes no room from any sequence. If the
page is evicted first, the engine's thread copies it, up to a limit past which it is lost.
"""

import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from truetoken.batch import PageAccess, PageBytes
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.engine.cache.disk.page_file import PageFile
from truetoken.engine.cache.disk.workers import DiskWorkers
from truetoken.engine.cache.pages import Page
from truetoken.errors import DeviceError

logger = logging.getLogger(__name__)

_MAX_COPIED_BYTES = 256 << 20
_MAX_PENDING = 1 << 16
# Thousands of requests may share a prefix, and need not each record its use.
_REFRESH_NS = 10**9
_WARNING_GAP_S = 600.0
_POLL_S = 0.1


class _Saved(NamedTuple):
    name: str
    used_ns: int


@dataclass(eq=False)
class _Write:
    name: str
    used_ns: int
    is_new: bool  # just computed, so a file of its name may be one that could not be read
    page: Page | None  # None once the writer may not, or need not, read it
    copy: PageBytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # held only to copy the page


class PageWriter:
    """Any thread may call `flush`. The other methods are for the engine's."""

    def __init__(self, folder: PageFolder, access: PageAccess, workers: DiskWorkers) -> None:
        self.bytes_written = 0
        self._folder, self._access, self._workers = folder, access, workers
        self._saved: dict[Page, _Saved] = {}  # cached pages that can no longer change
        self._pending: deque[tuple[Future[None], _Write, Page]] = deque()
        self._latest: Future[None] | None = None
        self._by_name: dict[str, _Write] = {}
        self._by_page: dict[Page, list[_Write]] = {}
        self._copied: dict[_Write, int] = {}  # bytes
        self._files = [PageFile(size) for size in access.saved_page_bytes]  # the writer's thread's
        self._warned_at = -_WARNING_GAP_S

    def is_saved(self, page: Page) -> bool:
        return page in self._saved

    def note_saved(self, page: Page, name: str) -> None:
        """Records that a cached page has this file."""
        self._saved.setdefault(page, _Saved(name, 0))

    def save(self, page: Page, name: str, used_ns: int, *, is_new: bool) -> None:
        """Saves a cached page that can no longer change."""
        self._saved[page] = _Saved(name, used_ns)
        self.save_start(page, name, used_ns, is_new=is_new)

    def refresh(self, page: Page, used_ns: int) -> None:
        """Records a use of a saved page, and writes it again if the folder has lost it."""
        if (saved := self._saved.get(page)) and used_ns - saved.used_ns > _REFRESH_NS:
            self.save(page, saved.name, used_ns, is_new=False)

    def save_start(self, page: Page, name: str, used_ns: int, *, is_new: bool) -> None:
        """Saves the rows of a cached page that `name` covers. The later ones may still change."""
        self._drop_finished()
        if (earlier := self._by_name.get(name)) and earlier.page is not None:
            earlier.used_ns = used_ns
        elif len(self._pending) < _MAX_PENDING:
            write = self._by_name[name] = _Write(name, used_ns, is_new, page)
            self._by_page.setdefault(page, []).append(write)
            job = partial(self._run, write, self._files[page.store])
            self._latest = self._workers.submit(job, worth_s=math.inf)
            self._pending.append((self._latest, write, page))

    def forget(self, page: Page) -> None:
        """Lets go of a page that leaves the prefix tree, and may be overwritten from now on."""
        self._saved.pop(page, None)
        self._drop_finished()
        for write in self._by_page.get(page, ()):
            with write.lock:
                if write.page and write.is_new and sum(self._copied.values()) < _MAX_COPIED_BYTES:
                    size = self._copied[write] = self._access.saved_page_bytes[page.store]
                    write.copy = self._read(page, np.empty(size, np.uint8))
                write.page = None

    def flush(self) -> None:
        """Waits for the pending pages, unless the disk stops taking them."""
        while self._latest and not wait([self._latest], _POLL_S).done:
            if self._workers.is_slow:
                logger.warning("Some of the cache was not saved, since its disk does not answer")
                return

    def _drop_finished(self) -> None:
        while self._pending and self._pending[0][0].done():
            done, write, page = self._pending.popleft()
            if self._by_name.get(write.name) is write:
                del self._by_name[write.name]
            self._by_page[page].remove(write)
            if not self._by_page[page]:
                del self._by_page[page]
            self._copied.pop(write, None)
            if error := done.exception():
                logger.error("A page of the cache could not be saved", exc_info=error)

    def _read(self, page: Page, out: PageBytes) -> PageBytes | None:
        try:
            self._access.read_page(page.store, page.id, out)
        except DeviceError:
            return None
        return out

    # The rest is for the writer's thread.

    def _run(self, write: _Write, file: PageFile) -> None:
        is_there = not write.is_new and self._folder.touch(write.name, write.used_ns)
        with write.lock:
            data = self._read(write.page, file.page) if write.page and not is_there else write.copy
            write.page = write.copy = None
        if data is None:
            return
        if data is not file.page:
            np.copyto(file.page, data)
        try:
            self.bytes_written += data.size * self._folder.write(write.name, file, write.used_ns)
        except OSError as error:
            if time.monotonic() > self._warned_at + _WARNING_GAP_S:
                self._warned_at = time.monotonic()
                logger.warning(
                    "The cache cannot write to %s: %s", self._folder.path, error.strerror
                )

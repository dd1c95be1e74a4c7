"""A saved page's file: a version, a checksum, the page, and zeros up to a whole disk block."""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from truetoken.batch import PageBytes
from truetoken.engine.cache.disk.names import FORMAT_VERSION

HEADER_BYTES, _DISK_BLOCK = 32, 4096
_MAGIC = b"truetoken-kv" + FORMAT_VERSION.to_bytes(4, "little")


def size_on_disk(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _DISK_BLOCK


class PageFile:
    """The memory through which files of one size are written and read, by one thread at a time."""

    def __init__(self, page_bytes: int) -> None:
        self.size = size_on_disk(HEADER_BYTES + page_bytes)
        # A mapping is aligned, as direct I/O needs. The extra block shows a file that is too long.
        self._memory = memoryview(mmap.mmap(-1, self.size + _DISK_BLOCK))
        self.page: PageBytes = np.frombuffer(self._memory, np.uint8, page_bytes, HEADER_BYTES)

    def seal(self, name: str) -> memoryview:
        """The whole file for what `page` now holds."""
        self._memory[:HEADER_BYTES] = self._header(name)
        return self._memory[: self.size]

    def write(self, descriptor: int, name: str) -> None:
        """Raises OSError."""
        data = self.seal(name)
        if _directly(descriptor, lambda: os.pwrite(descriptor, data, 0)) < self.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read(self, path: Path) -> bool:
        """Fills `page` from the file. Returns False, and removes the file, if it is not sound."""
        try:
            # Without O_NONBLOCK, a pipe in the file's place would never open.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            size = _directly(descriptor, lambda: os.preadv(descriptor, [self._memory], 0))
        except OSError:
            size = 0
        finally:
            os.close(descriptor)
        is_sound = size == self.size and self._memory[:HEADER_BYTES] == self._header(path.name)
        if not is_sound:
            with suppress(OSError):
                path.unlink()
        return is_sound

    def _header(self, name: str) -> bytes:
        """The checksum covers the name too, so that a file under another's name is a miss."""
        checksum = xxhash.xxh3_128(name.encode())
        checksum.update(self._memory[HEADER_BYTES : self.size])
        return _MAGIC + checksum.digest()


def _directly(descriptor: int, transfer: Callable[[], int]) -> int:
    """Goes round the system's page cache, where the file system allows that.

    Filling that cache costs several times the CPU time, which the kernels' threads would lose.
    """
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        return transfer()
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return transfer()

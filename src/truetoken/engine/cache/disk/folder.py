"""A folder of saved pages that stays within its size, however many processes write to it.

There is no index to lose: a file's name says what it holds, and its modification time when it was
last used. Readers take no lock. Writers take turns, by a lock on the file that counts the bytes.
"""

import errno
import fcntl
import heapq
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from truetoken.engine.cache.disk.names import FILE_NAME
from truetoken.engine.cache.disk.page_file import PageFile, size_on_disk
from truetoken.errors import LoadError, setting
from truetoken.paths import expand_user

# The operator's folder may hold other things, and others may be allowed to read it.
_OWN_FOLDER = "truetoken-pages"
_USAGE, _UNFINISHED = "usage", "unfinished"
# So much of the disk stays free, since other files on it, such as a job's output, matter more.
_MARGIN_BYTES, _MARGIN_SHARE = 1 << 30, 0.05
_MIN_CANDIDATES, _CANDIDATE_SHARE = 4096, 8  # of the files, that one scan lists for eviction
_CLOCK_SKEW_NS = 60 * 10**9


class _Entry(NamedTuple):
    used_ns: int
    name: str
    size: int


class PageFolder:
    """Any thread may read. Only one thread may call `touch` and `write`."""

    def __init__(self, path: str, capacity: int) -> None:
        """Makes the folder if it is missing. Raises LoadError."""
        self.path = expand_user(path).absolute() / _OWN_FOLDER
        self.capacity = capacity
        self._usage = 0  # bytes; current only under the lock
        self._candidates: list[_Entry] | None = None  # the oldest last; None before the first scan
        try:
            self._make()
        except FileExistsError as error:
            message = f"{setting('kv_cache_dir')}: {error.filename} is a file, not a folder"
            raise LoadError(message) from None
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                reason = getattr(error, "strerror", error)
                raise LoadError(f"{setting('kv_cache_dir')}: cannot use {path}: {reason}") from None

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.R_OK)

    def read(self, name: str, file: PageFile) -> bool:
        """Fills `file`. Returns False if the one on disk is missing or not sound."""
        return file.read(self.path / name)

    def touch(self, name: str, used_ns: int) -> bool:
        """Records a use of the file. Returns False if there is no such file."""
        try:
            os.utime(f"{self.path}/{name}", ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def write(self, name: str, file: PageFile, used_ns: int) -> bool:
        """Saves a page in place of older ones. False if there is no room. Raises OSError."""
        with self._locked() as lock:
            self._remove(name)
            fits = self._make_room(file.size, used_ns)
            # Counted first, so that a process that is killed can only leave the count too high.
            self._usage += file.size * fits
            os.pwrite(lock, _encode(self._usage), 0)
            if fits:
                self._write_whole(name, file, used_ns)
        return fits

    def _make(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        stat = self.path.lstat()
        if stat.st_uid != os.geteuid():  # its owner could read our prompts, and plant answers
            raise PermissionError(errno.EPERM, f"{_OWN_FOLDER} in it belongs to another user")
        if stat.st_mode & 0o077:
            self.path.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._make()  # the operator may have deleted it
        lock = _open_private(self.path / _USAGE, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = os.pread(lock, len(_encode(0)), 0)
            self._usage = int.from_bytes(stored[:8], "little")
            if self._candidates is None or stored != _encode(self._usage):
                self._scan()
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too
            os.close(lock)

    def _write_whole(self, name: str, file: PageFile, used_ns: int) -> None:
        """There is no fsync, since the checksum shows what a power cut has torn."""
        unfinished = self.path / _UNFINISHED
        unfinished.unlink(missing_ok=True)
        descriptor = _open_private(unfinished, os.O_WRONLY | os.O_CREAT)
        try:
            file.write(descriptor, name)
            os.utime(descriptor, ns=(used_ns, used_ns))
            unfinished.replace(self.path / name)
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)

    def _make_room(self, size: int, used_ns: int) -> bool:
        """Removes files that were last used before `used_ns`, until `size` more bytes fit."""
        disk = os.statvfs(self.path)
        margin = min(_MARGIN_BYTES, int(_MARGIN_SHARE * disk.f_blocks * disk.f_frsize))
        spare = disk.f_bavail * disk.f_frsize - margin if disk.f_blocks else self.capacity
        has_scanned = False
        while self._usage + size > self.capacity or size > spare:
            if not self._candidates:
                if has_scanned:
                    return False
                self._scan()
                has_scanned = True
                continue
            oldest = self._candidates[-1]
            if _entry(self.path / oldest.name) == oldest:
                if oldest.used_ns > used_ns:
                    return False
                spare += self._remove(oldest.name)
                has_scanned = False
            self._candidates.pop()
        return True

    def _remove(self, name: str) -> int:
        """Returns the bytes that this has freed."""
        if (entry := _entry(self.path / name)) is None:
            return 0
        (self.path / name).unlink(missing_ok=True)
        self._usage = max(0, self._usage - entry.size)
        return entry.size

    def _scan(self) -> None:
        """Counts the bytes afresh, since readers and the operator remove files uncounted."""
        with os.scandir(self.path) as listing:
            ours = (one for one in listing if FILE_NAME.fullmatch(one.name) and not one.is_dir())
            entries = list(filter(None, map(_entry, ours)))
        self._usage = sum(entry.size for entry in entries)
        count = max(_MIN_CANDIDATES, len(entries) // _CANDIDATE_SHARE)
        self._candidates = heapq.nsmallest(count, entries)[::-1]


def _entry(file: "Path | os.DirEntry[str]") -> _Entry | None:
    with suppress(OSError):
        stat = os.lstat(file)
        # A file from a machine whose clock is ahead would otherwise outlast all of ours.
        is_dated = stat.st_mtime_ns < time.time_ns() + _CLOCK_SKEW_NS
        return _Entry(stat.st_mtime_ns if is_dated else 0, file.name, size_on_disk(stat.st_size))
    return None


def _encode(usage: int) -> bytes:
    count = usage.to_bytes(8, "little")
    return count + xxhash.xxh3_64_digest(count)


def _open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

"""An input file that is read more than once, and must be the same each time."""

import hashlib
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from truetoken.files.lines import FileError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class UnchangedFile(io.FileIO):
    """A file whose reads raise FileError before they return any byte of changed content."""

    def __init__(self, descriptor: int, shown_name: str) -> None:
        super().__init__(descriptor, closefd=False)
        self._shown_name = shown_name
        self._stamp = _stamp(os.fstat(descriptor))
        self.digest = _digest(descriptor)

    def readinto(self, buffer: "WriteableBuffer", /) -> int | None:
        count = super().readinto(buffer)
        self._check(self.fileno())
        return count

    def check_whole(self, path: str | None) -> None:
        """Checks at a run's end that the file is unchanged, and was not replaced at `path`."""
        self._check(self.fileno())
        if path is not None and Path(path).is_file():
            with io.FileIO(path) as current:
                self._check(current.fileno())

    def _check(self, descriptor: int) -> None:
        """Raises FileError if the bytes changed. They are hashed only if the file's stamp did."""
        if (stamp := _stamp(os.fstat(descriptor))) != self._stamp:
            if _digest(descriptor) != self.digest:
                raise FileError(f"{self._shown_name} was changed during the run")
            self._stamp = stamp


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(descriptor: int) -> str:
    with io.FileIO(descriptor, closefd=False) as file:
        position = file.tell()
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(position)
    return digest

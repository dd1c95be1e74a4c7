"""A job's output, written a whole row at a time, so that a later run can go on with it."""

import fcntl
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetoken.files.lines import FileError
from truetoken.files.opening import STANDARD, naming_failure


@contextmanager
def open_output(name: str, path: Path | None) -> Iterator["Output"]:
    """Changes nothing in an existing file yet. `path` is None unless it is a regular file."""
    if name == STANDARD:
        yield Output("standard output", io.FileIO(sys.stdout.fileno(), "w", closefd=False), None)
        return
    with naming_failure(f"cannot write {name}"):
        file = io.FileIO(name, "a")
    with file:
        if path:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"another run is writing {name}") from None
            except OSError:
                pass  # some network file systems have no locks
        yield Output(name, file, path)


def written_rows(path: Path, *, is_table: bool) -> Iterator[bytes]:
    """The whole rows of an output, after a table's header if it is whole."""
    with naming_failure(f"cannot read {path}"), path.open("rb") as file:
        lines, num_quotes = [], 0
        for line in file:
            lines.append(line)
            num_quotes += line.count(b'"') if is_table else 0
            if line.endswith(b"\n") and num_quotes % 2 == 0:  # not inside a quoted cell
                yield b"".join(lines)
                lines.clear()


class Output:
    def __init__(self, name: str, file: io.FileIO, path: Path | None) -> None:
        self.name, self._file, self._path = name, file, path
        self._size = 0  # of the whole rows
        self.advice = "; the finished rows are kept, and --resume goes on from them" if path else ""

    def keep(self, size: int) -> None:
        """Cuts the file to this many bytes, after which writing goes on."""
        with naming_failure(f"cannot write {self.name}"):
            self._size = self._file.truncate(size)

    def write(self, row: bytes) -> None:
        self.check_intact()
        with naming_failure(f"cannot write {self.name}", self.advice):
            try:
                rest = memoryview(row)
                while rest:
                    rest = rest[self._file.write(rest) or 0 :]
            except OSError:
                if self._path:  # a full disk may have taken half of the row
                    with suppress(OSError):
                        self._file.truncate(self._size)
                raise
        self._size += len(row)

    def check_intact(self) -> None:
        """Raises FileError unless the output's name still leads to just what was written."""
        if self._path is None:
            return
        try:
            found = self._path.stat()
        except OSError:
            raise FileError(f"{self.name} was deleted or moved during the run") from None
        if found.st_size != self._size or not os.path.samestat(
            found, os.fstat(self._file.fileno())
        ):
            raise FileError(f"another program changed {self.name} during the run")

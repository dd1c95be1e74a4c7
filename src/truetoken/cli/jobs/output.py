"""A job's output, written a whole record at a time, which a later run can go on with.

The output alone says how far a run came. A hidden file beside it, `.NAME.resume`, is written once
and says what the run was: `{"version": 1, "settings": {...}}`.
"""

import fcntl
import io
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from truetoken.cli.rows.lines import FileError
from truetoken.cli.rows.opening import STANDARD, naming_failure

logger = logging.getLogger(__name__)

VERSION = 1
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".gz")
_START_AGAIN = "; leave out --resume to start again"


def check_output(name: str, resume: bool) -> None:
    """The mistakes that can be told before a model loads."""
    if "://" in name:
        raise FileError(f"cannot write {name}: the output is a local file")
    if Path(name).suffix.lower() in _OTHER_FORMATS:
        raise FileError(f"cannot write {name}: the output is JSONL, CSV or TSV")
    if resume and not _is_file(name):
        raise FileError("--resume needs a file to go on with; name it with --output")


@contextmanager
def open_output(name: str) -> Iterator["Output"]:
    """Changes nothing in an existing file yet."""
    if name == STANDARD:
        yield Output("standard output", io.FileIO(sys.stdout.fileno(), "w", closefd=False), None)
        return
    path = Path(name).resolve() if _is_file(name) else None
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


def _is_file(name: str) -> bool:
    return name != STANDARD and (Path(name).is_file() or not Path(name).exists())


class Output:
    def __init__(self, name: str, file: io.FileIO, path: Path | None) -> None:
        self.name, self._file, self._path = name, file, path
        self._size = 0  # of the whole records
        self.advice = "; the finished rows are kept, and --resume goes on from them" if path else ""

    def start(self, settings: Mapping[str, object]) -> None:
        """Empties the file first, so that no row ever stands beside another run's settings."""
        if self._path is None:
            return
        self.keep(0)
        record = _record_of(self._path)
        try:
            record.unlink(missing_ok=True)
            with record.open("x") as file:
                json.dump({"version": VERSION, "settings": settings}, file)
        except PermissionError:
            logger.warning("%s cannot be written, so this run cannot be resumed", record)
            self.advice = ""
        except OSError:
            with naming_failure(f"cannot write {record}"):
                raise

    def earlier_records(self, settings: Mapping[str, object], is_table: bool) -> Iterator[bytes]:
        """The whole records of an earlier run. Refuses one that had other settings."""
        assert self._path is not None
        if not self._path.stat().st_size:
            return
        self._check_settings(_record_of(self._path), json.loads(json.dumps(settings)))
        with naming_failure(f"cannot read {self.name}"), self._path.open("rb") as file:
            lines, num_quotes = [], 0
            for line in file:
                lines.append(line)
                num_quotes += line.count(b'"') if is_table else 0
                if line.endswith(b"\n") and num_quotes % 2 == 0:  # not inside a quoted cell
                    yield b"".join(lines)
                    lines.clear()

    def keep(self, size: int) -> None:
        """Cuts the file to this many bytes, after which writing goes on."""
        with naming_failure(f"cannot write {self.name}"):
            self._size = self._file.truncate(size)

    def write(self, record: bytes) -> None:
        with naming_failure(f"cannot write {self.name}", self.advice):
            try:
                rest = memoryview(record)
                while rest:
                    rest = rest[self._file.write(rest) or 0 :]
            except OSError:
                if self._path:  # a full disk may have taken half of the record
                    with suppress(OSError):
                        self._file.truncate(self._size)
                raise
        self._size += len(record)

    def refusal(self, reason: str) -> FileError:
        return FileError(f"cannot resume {self.name}: {reason}{_START_AGAIN}")

    def _check_settings(self, record: Path, settings: Mapping[str, object]) -> None:
        try:
            stored = json.loads(record.read_bytes())
            if stored["version"] != VERSION:
                raise self.refusal("another version of truetoken began it")
            earlier = dict(stored["settings"])
        except (OSError, ValueError, LookupError, TypeError):
            raise self.refusal(f"{record.name}, which says how it was made, is lost") from None
        changed = [
            name for name in {**settings, **earlier} if earlier.get(name) != settings.get(name)
        ]
        if changed:
            raise self.refusal(f"this run differs from the earlier one in {', '.join(changed)}")


def _record_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.resume")

"""Reading the files of a checkpoint, which is untrusted input."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import xxhash

from truetoken.errors import LoadError

_REMEMBER_FROM_BYTES = 64 << 20
_BYTES_HASHED_AT_ONCE = 1 << 20


class Stamp(NamedTuple):
    """The state of a file, by which a later reader knows that it has not been written since."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Stamp":
        stat = os.fstat(file.fileno())
        return cls(stat.st_size, stat.st_mtime_ns)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's refusal to read `path` into one line."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror or error}") from error


def read_into(buffer: memoryview, path: Path, offset: int, stamp: Stamp) -> None:
    """Fills `buffer` from a file that must still be as `stamp` found it.

    Weights are read and never mapped: touching a mapping of a file that has since been cut short
    kills the process with SIGBUS.
    """
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        if file.readinto(buffer) < len(buffer) or Stamp.of(file) != stamp:
            raise LoadError(
                f"{path} changed while it was being read; load it again once it is fully written"
            )


def is_file(path: Path) -> bool:
    with reading(path):
        return path.is_file()


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := _parse_json(path), dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(value := _parse_json(path), list):
        raise LoadError(f"{path} must hold a JSON list")
    return value


def _parse_json(path: Path) -> object:
    with reading(path):
        text = path.read_bytes()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error


def check_length(path: Path, file_bytes: int, needed_bytes: int) -> None:
    if file_bytes < needed_bytes:
        raise LoadError(
            f"{path} is truncated: it has {file_bytes} bytes and needs {needed_bytes}; "
            "if nothing is still writing it, delete it and download it again"
        )


def stays_inside(name: object) -> bool:
    """Whether `name` is a relative path that does not climb out of its folder."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) < 256:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\\" not in name


def content_digest(path: Path, checksum: Callable[[Path], str] | None = None) -> str:
    """A hash of every byte. That of a large file is remembered until the file is touched.

    `checksum` is another way to the same hash.
    """
    checksum = checksum or _checksum
    with reading(path):
        stat = path.stat()
        if stat.st_size < _REMEMBER_FROM_BYTES:
            return checksum(path)
        state = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        digest: str | None = recall(key := ("xxh3-128", str(path.resolve()), state))
        if digest is None:
            remember(key, digest := checksum(path))
        return digest


def short_digest(*parts: object) -> str:
    """A short hash of values that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())[:12]


def recall(key: object) -> Any:
    """The value that was last remembered under `key`, or None."""
    with suppress(LoadError):
        return read_json(_asset_path(key)).get("value")
    return None


def remember(key: object, value: object) -> None:
    """Keeps `value` as JSON in the assets cache. `key` must name all that it depends on."""
    with suppress(OSError):  # a read-only cache costs only time
        (path := _asset_path(key)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"value": value}))


def assets_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "truetoken"


def _asset_path(key: object) -> Path:
    return assets_folder() / "v1" / xxhash.xxh3_128_hexdigest(ascii(key).encode())


def _checksum(path: Path) -> str:
    hashed, buffer = xxhash.xxh3_128(), memoryview(bytearray(_BYTES_HASHED_AT_ONCE))
    with path.open("rb") as file:
        while count := file.readinto(buffer):
            hashed.update(buffer[:count])
    return hashed.hexdigest()

"""Reading the files of a checkpoint, which is untrusted input."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from truetoken.errors import LoadError

_PAGE_BYTES = 4096
_CHUNK_BYTES = 256 * _PAGE_BYTES
_REMEMBER_FROM_BYTES = 64 << 20
_DIGEST_BYTES = 16


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's refusal to read `path` into one line."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror or error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        text = path.read_bytes()
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value


def stays_inside(name: object) -> bool:
    """Whether `name` is a relative path that does not climb out of its folder."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) < 256:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\\" not in name


def content_digest(path: Path) -> bytes:
    """A checksum of every byte. That of a large file is remembered until the file is touched."""
    with reading(path):
        stat = path.stat()
        if stat.st_size < _REMEMBER_FROM_BYTES:
            return _checksum(path)
        memo = _memo_path(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with suppress(OSError):
            if len(digest := memo.read_bytes()) == _DIGEST_BYTES:
                return digest
        digest = _checksum(path)
    with suppress(OSError):  # a read-only cache costs only time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(digest)
    return digest


def _memo_path(path: Path, *state: int) -> Path:
    from huggingface_hub import constants

    key = hashlib.sha256(ascii((str(path.resolve()), state)).encode()).hexdigest()[:32]
    return Path(constants.HF_ASSETS_CACHE) / "truetoken" / "checksums" / key


def _checksum(path: Path) -> bytes:
    """Hashes the sum of each page, which runs at the speed of memory. It is no proof of origin."""
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    chunk = bytearray(_CHUNK_BYTES)
    pages = np.frombuffer(chunk, "<u8").reshape(-1, _PAGE_BYTES // 8)
    with path.open("rb") as file:
        while (size := file.readinto(chunk)) == _CHUNK_BYTES:
            digest.update(pages.sum(axis=1).tobytes())
    digest.update(chunk[:size])
    return digest.digest()

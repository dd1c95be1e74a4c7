"""A saved page's file: a header with a version and a checksum, and then the page."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from truetoken.batch import PageBytes
from truetoken.engine.cache.disk.names import FORMAT_VERSION

HEADER_BYTES = 32
_MAGIC = b"truetoken-kv" + FORMAT_VERSION.to_bytes(4, "little")


def header_of(name: str, page: PageBytes) -> bytes:
    """The checksum covers the name too, so that a file under another's name is a miss."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(page.data)
    return _MAGIC + checksum.digest()


def read_page_file(path: Path, page: PageBytes) -> bool:
    """Fills `page` from the file. Returns False, and removes the file, if it is not sound."""
    header, surplus = bytearray(HEADER_BYTES), bytearray(1)
    try:
        # Without O_NONBLOCK, a pipe in the file's place would never open.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        size = os.readv(descriptor, [header, page.data, surplus])
    except OSError:
        size = 0
    finally:
        os.close(descriptor)
    is_sound = size == HEADER_BYTES + page.size and header == header_of(path.name, page)
    if not is_sound:
        with suppress(OSError):
            path.unlink()
    return is_sound

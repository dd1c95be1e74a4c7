"""A kernel's source, and the cache of what compilers have made of it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from truetoken.kernels.cuda import structs

ROW_THREADS = 256  # kRowThreads in csrc/cuda/views.h
_CACHE_VERSION = 1  # a file is the SHA-256 of its contents, and then the contents


class Kernel(NamedTuple):
    """One instance of a function in csrc/cuda/. Each is compiled by itself, when it is needed."""

    file: str
    function: str  # with its template arguments
    args: str  # the struct that it takes
    threads: int = ROW_THREADS
    least_blocks: int = 1  # that must fit a multiprocessor

    @property
    def entry(self) -> str:
        """Its name in a module, and in a profiler."""
        return "tt_" + re.sub(r"\W+", "_", self.function).strip("_")

    @property
    def source(self) -> str:
        size = ctypes.sizeof(structs.struct_type(self.args))
        shape = f"{self.entry}, {self.args}, {self.threads}, {self.least_blocks}"
        return (
            f'#include "cuda/{self.file}"\n'
            "using namespace tt;\n"
            f"static_assert(sizeof({self.args}) == {size});\n"
            f"TT_ENTRY({shape}, {self.function})\n"
        )


def source_digest(file: str) -> str:
    """Identifies a file of csrc/cuda/ with all that it may include."""
    return _digest(structs.SOURCE_DIR, file)


@functools.cache
def _digest(folder: Path, file: str) -> str:
    paths = [*sorted(folder.glob("*/*.h")), folder / "cuda" / file]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def cached_build(key: Sequence[object], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, kept on disk under `key`, which must name all that it depends on.

    A damaged file is built again, and a folder that cannot be written costs only time.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    name = hashlib.sha256(repr((_CACHE_VERSION, *key)).encode()).hexdigest()
    path = Path(home, "truetoken", "kernels", name)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    built = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, name)).write_bytes(hashlib.sha256(built).digest() + built)
            draft.replace(path)
    return built

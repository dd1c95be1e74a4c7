"""Folders for the large files that `truetoken pull` makes from a checkpoint's own.

A folder is named after its source's place on the disk, and holds a link to it. Whatever is there
can be made again, so any of it may be deleted.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetoken.checkpoints.files import assets_folder, short_digest
from truetoken.errors import LoadError

_LINK = "source"


def derived_folder(source: Path) -> Path:
    return _root() / short_digest(str(source.resolve()))


@contextmanager
def deriving(source: Path) -> Iterator[Path]:
    """Locks the source's folder, and gives a path there for a draft. Raises LoadError."""
    folder = derived_folder(source)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileExistsError):
                (folder / _LINK).symlink_to(source.resolve())
            (draft := folder / "draft").unlink(missing_ok=True)  # of a process that was killed
            try:
                yield draft
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise LoadError(f"cannot write in {folder}: {error.strerror or error}") from None


def remove_derived(source: Path | None = None) -> int:
    """Removes the source's folder, and those whose sources are gone. Returns the bytes freed."""
    freed = 0
    try:
        for folder in _root().glob("*"):
            is_orphan = (folder / _LINK).is_symlink() and not (folder / _LINK).exists()
            if is_orphan or (source and folder == derived_folder(source)):
                freed += sum(path.stat().st_size for path in folder.glob("*.*"))
                shutil.rmtree(folder)
    except OSError as error:
        raise LoadError(f"cannot remove {error.filename}: {error.strerror}") from None
    return freed


def _root() -> Path:
    return assets_folder() / "prepared"

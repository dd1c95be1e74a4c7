"""A folder of images, or one image, presented as a file that lists their paths."""

import hashlib
import io
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from truetoken.files.lines import FileError, Source
from truetoken.files.opening import STANDARD, naming_failure
from truetoken.images.file_names import is_image_name

logger = logging.getLogger(__name__)

PATH_COLUMN = "path"
_NUM_NAMED = 3  # of the files that are left out


@dataclass(frozen=True)
class ImageListing(Source):
    """JSON lines, each with a path that is relative to `folder`."""

    folder: Path = Path()

    def place(self, line: int) -> str:
        return f"{self.name}, image {line}"


def list_images(name: str, output: str) -> ImageListing | None:
    """None unless the name is a folder's or an image's."""
    if name == STANDARD or "://" in name:
        return None
    with naming_failure(f"cannot read {name}"):
        if (folder := Path(name)).is_dir():
            paths = _images_in(folder, Path(output))
        elif is_image_name(name) and folder.stat():
            folder, paths = Path(), [name]
        else:
            return None
    text = "".join(json.dumps({PATH_COLUMN: path}) + "\n" for path in paths).encode()
    digest = hashlib.sha256(text).hexdigest()
    return ImageListing(name, io.BytesIO(text), "utf-8", digest=digest, folder=folder)


def _images_in(folder: Path, output: Path) -> list[str]:
    images, others, written = list[str](), list[str](), output.absolute()
    for path in _files_in(folder, frozenset()):
        if path.absolute() != written:
            kept = images if is_image_name(path.name) else others
            kept.append(path.relative_to(folder).as_posix())
    named = ", ".join(others[:_NUM_NAMED]) + ", …" * (len(others) > _NUM_NAMED)
    if not images:
        raise FileError(f"{folder} holds no images" + f", only {named}" * bool(others))
    if others:
        count = "1 file that is not an image was"
        count = f"{len(others):,} files that are not images were" if others[1:] else count
        logger.warning("%s: %s left out: %s", folder, count, named)
    return images


def _files_in(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, except those that lead back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural(entry.name))
    except OSError as error:
        if not above:
            raise
        logger.warning("%s was left out: %s", folder, str(error.strerror).lower())
        return
    for entry in entries:
        if entry.name.startswith("."):  # which covers the ._ files of macOS
            continue
        if os.path.isdir(entry):  # noqa: PTH112  (it takes a link that cannot be followed)
            yield from _files_in(folder / entry.name, above | {real})
        else:
            yield folder / entry.name


def _natural(name: str) -> tuple[list[int | str], str]:
    """Puts 2.png before 10.png, whatever the letter case and the file system's accents."""
    pieces = re.split(r"(\d+)", unicodedata.normalize("NFD", name).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name

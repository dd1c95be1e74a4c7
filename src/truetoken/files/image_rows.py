"""Records to rows whose text is the path of an image: finds the file that each cell names."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from truetoken.files.reader import BadCell, Row, TextRows, key_of, tidy
from truetoken.images.file_names import is_image_name
from truetoken.paths import expand_user

_LOCAL_URL = re.compile(r"file://(?:localhost)?(/.*)")
_URL = re.compile(r"\w{2,}://|data:")


@dataclass(frozen=True)
class ImageRows(TextRows):
    """The cells stay as they are. A relative path is looked for in each of `folders` in turn."""

    folders: tuple[Path, ...] = ()

    def digest(self) -> str:
        """Of every image's bytes, and of which are missing."""
        whole = hashlib.sha256()
        for row in self:
            try:
                with Path(row.text).open("rb") as file:
                    whole.update(hashlib.file_digest(file, "sha256").digest())
            except OSError:
                whole.update(b"none")
        return whole.hexdigest()

    def _row(self, line: int, cells: dict[str, Any]) -> Row:
        cell = cells[key := key_of(cells, self.records.column, "--image-column")]
        if not isinstance(cell, str | None):
            raise BadCell(f"{key!r} must be an image's path, not {cell!r:.60}")
        if not (cell and cell.strip()):
            return Row(line, cells, notes=("the path is empty, so it has no result",))
        return Row(line, cells, text=str(self._file_named(cell)))

    def _file_named(self, cell: str) -> Path:
        for folder in self.folders:
            for name in [cell] if self.verbatim else _spellings(cell):
                for path in (folder / name, folder / expand_user(name)):
                    if os.path.isfile(path):  # noqa: PTH113  (it takes a name that is too long)
                        return path
        if _URL.match(cell := cell.strip()) and not _LOCAL_URL.match(cell):
            raise BadCell(f"{cell[:200]!r} is a URL; download the image, and give its path")
        raise BadCell(f"there is no file {cell[:200]!r}")


def _spellings(cell: str) -> list[str]:
    """As it is, and then without what Windows, macOS or a spreadsheet may have done to it."""
    name = tidy(cell, "", []).strip('"').replace("\\", "/")
    if url := _LOCAL_URL.fullmatch(name):
        name = unquote(url[1])
    return [cell, cell.strip(), name, unicodedata.normalize("NFD", name)]


def mostly_name_images(rows: Iterable[Row]) -> bool:
    """Whether most of the rows that have a text have an image's name for it."""
    texts = (row.text.strip().strip('"') for row in rows if row.text)
    return sum(1 if is_image_name(text) else -1 for text in texts) > 0

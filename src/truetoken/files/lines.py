"""A file's lines, whatever its encoding and line ends. It can be read more than once."""

import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from truetoken.errors import TruetokenError

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 2**24

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the codecs that read a byte-order mark
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a ZIP archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it, or pipe it through zcat",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or pipe it through zstdcat",
    b"%PDF-": "a PDF; export its text",
    b"{\\rtf": "rich text; save it as plain text",
    **dict.fromkeys(
        (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"),
        "an image; give its path to classify, or to chat's --image",
    ),
}
_PARQUET = b"PAR1\x15"  # the magic, and the first byte of the Thrift structure after it
_FENCE = "```"
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte


class FileError(TruetokenError):
    """A file cannot be read or written."""


@dataclass(frozen=True)
class Source:
    name: str
    file: BinaryIO  # seekable
    encoding: str
    is_parquet: bool = False
    is_verbatim: bool = False  # otherwise each line end becomes "\n"
    digest: str = ""  # the SHA-256 of its bytes
    max_line_chars: int = MAX_LINE_CHARS

    def place(self, line: int) -> str:
        return f"{self.name}, {'row' if self.is_parquet else 'line'} {line}"

    def error(self, line: int, problem: str) -> FileError:
        return FileError(f"{self.place(line)}: {problem}")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, from 1, and its end.

        An outer code fence is left out.
        """
        is_fenced = False
        for number, line in enumerate(self.pieces(self.max_line_chars + 1), 1):
            if len(line) > self.max_line_chars:
                raise self.error(number, f"it is longer than {self.max_line_chars:,} characters")
            # Files that were joined keep their marks, and DOS tools end theirs with Ctrl-Z.
            line = line.lstrip("\ufeff").removesuffix("\x1a")
            if number == 1 and line.startswith(_FENCE) and len(line.split()) == 1:
                is_fenced = True
            elif not (is_fenced and line.strip() == _FENCE):
                yield number, line

    def pieces(self, max_chars: int) -> Iterator[str]:
        """The text as it is, in pieces that end at a line's end or at this length."""
        if self.is_parquet:
            raise FileError(f"{self.name} is a Parquet file, and not text")
        self.file.seek(0)
        newline = "" if self.is_verbatim else None
        text = io.TextIOWrapper(self.file, self.encoding, "surrogateescape", newline)
        number = 1
        try:
            for piece in iter(partial(text.readline, max_chars), ""):
                if _UNDECODABLE.search(piece):
                    raise self.error(
                        number,
                        f"the text is not {self.encoding.removesuffix('-sig').upper()}; save it as "
                        "UTF-8, or name its encoding, as in --encoding cp1252",
                    )
                number += piece.endswith(("\n", "\r"))
                yield piece
        except UnicodeError as error:
            raise FileError(f"{self.name} is not {self.encoding} text: {error}") from None
        finally:
            if not self.file.closed:
                text.detach()


def open_source(name: str, file: BinaryIO, encoding: str | None, verbatim: bool = False) -> Source:
    """Finds the file's encoding. A byte-order mark outranks the one that the user named."""
    file.seek(0)
    head = file.read(4096)
    if head.startswith(_PARQUET):
        if encoding is not None:
            logger.warning("--encoding has no effect on %s: Parquet's text is UTF-8", name)
        return Source(name, file, "utf-8", is_parquet=True)
    refuse_other_kinds(name, head)
    if encoding is not None:
        try:
            b"a".decode(encoding, "ignore")
        except (LookupError, ValueError):
            raise FileError(f"--encoding: {encoding!r} is not a known text encoding") from None
    found = json.detect_encoding(head)
    if encoding is None and found == "utf-8" and head.count(0) > max(len(head) // 20, 1):
        raise FileError(f"{name} holds NUL bytes; name its encoding, as in --encoding utf-16-le")
    encoding = found if found in _MARKED else encoding or found
    return Source(name, file, encoding, is_verbatim=verbatim)


def refuse_other_kinds(name: str, head: bytes) -> None:
    """Raises FileError if a file's first bytes are those of a format that is not text."""
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise FileError(f"{name} is {what}")

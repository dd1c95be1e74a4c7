"""A file's text and its tokens, a piece at a time."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetoken.files.formats import Format, Records, format_of_name, guess_format
from truetoken.files.lines import Source
from truetoken.files.reader import TextRows

if TYPE_CHECKING:
    from truetoken.library.session import Session

_PIECE_CHARS = 16_384
_LEAD_CHARS = 64
_LAST_WORD_START = re.compile(r"(?s).*\S(?= \S)")


@dataclass(frozen=True)
class Text:
    """Plain text as it is, or the texts of a file's rows with a blank line between them."""

    source: Source
    column: str | None

    def __iter__(self) -> Iterator[str]:
        """Pieces end before a space where they can, so that no token would span two."""
        text = ""
        for part in self._parts():
            text += part
            while len(text) > _PIECE_CHARS:
                match = _LAST_WORD_START.match(text, 0, _PIECE_CHARS)
                end = match.end() if match else _PIECE_CHARS
                yield text[:end]
                text = text[end:]
        if text:
            yield text

    def _parts(self) -> Iterator[str]:
        source, column = self.source, self.column or "text"
        if not (self.column or source.is_parquet or format_of_name(source.name)):
            yield from source.pieces(_PIECE_CHARS)
            return
        found = guess_format(source, column)
        gap = ""
        for row in TextRows(
            Records(source, Format.csv if found is Format.text else found, column), verbatim=True
        ):
            if row.error:
                raise source.error(row.line, row.error)
            if row.text:
                yield gap + row.text
                gap = "\n\n"


def token_ids(session: "Session", pieces: Iterable[str]) -> Iterator[int]:
    lead = ""
    for piece in pieces:
        split = session.run(
            lambda service, lead=lead, piece=piece: service.split(  # type: ignore[misc]
                lead, [piece], add_special_tokens=False, apart=True
            )
        )
        yield from split.continuations[0]
        lead = "" if piece[-1].isspace() else piece[-_LEAD_CHARS:]

"""A whole file as one text, a piece at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from truetoken.files.formats import Format, Records, format_of_name, guess_format
from truetoken.files.lines import Source
from truetoken.files.reader import Notes, TextRows, tidy

_PIECE_CHARS = 16_384
# What may be the start of a character whose accents are in the next piece.
_LAST_LETTER = re.compile(r".[\u0300-\u036f]{0,8}\Z")


@dataclass(frozen=True)
class WholeText:
    """Plain text, or the texts of a file's rows with a blank line between them.

    Unless the source is verbatim, the characters are tidied as those of a row's text are.
    """

    source: Source
    column: str | None

    def __iter__(self) -> Iterator[str]:
        return self.parts(Notes(self.source))

    def parts(self, notes: Notes) -> Iterator[str]:
        """The pieces, which add up to the text. `notes` gets what was changed in them."""
        if self.column or self.source.is_parquet or format_of_name(self.source.name):
            return self._rows(notes)
        return self.source.pieces(_PIECE_CHARS) if self.source.is_verbatim else self._lines(notes)

    def _lines(self, notes: Notes) -> Iterator[str]:
        line, held = 1, ""
        for piece in self.source.pieces(_PIECE_CHARS):
            text, remarks = held + piece, list[str]()
            last = _LAST_LETTER.search(text, max(len(text) - 9, 0))
            text, held = (text[: last.start()], last[0]) if last else (text, "")
            yield tidy(text, "both", remarks)
            for remark in remarks:
                notes.add(line, remark)
            line += piece.endswith("\n")
        yield tidy(held, "both", [])

    def _rows(self, notes: Notes) -> Iterator[str]:
        source, column, gap = self.source, self.column or "text", ""
        found = guess_format(source, column)
        records = Records(source, Format.csv if found is Format.text else found, column)
        for row in TextRows(records, verbatim=source.is_verbatim):
            if row.error:
                raise source.error(row.line, row.error)
            if row.text:
                for remark in row.notes:
                    notes.add(row.line, remark)
                yield gap + row.text
                gap = "\n\n"

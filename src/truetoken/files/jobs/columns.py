"""Jobs that add columns to a file's rows, and the flags that they share."""

import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any, Literal

from truetoken.errors import TruetokenError, TruetokenWarning, UsageError, plain, renamed
from truetoken.files.formats import Format, Records, format_of_name, guess_format
from truetoken.files.image_folders import PATH_COLUMN, ImageListing, list_images
from truetoken.files.image_rows import ImageRows, mostly_name_images
from truetoken.files.jobs.destination import OUTPUT_FLAGS, Destination, RestartFlags
from truetoken.files.jobs.run import FileJob, JobModel, run_job
from truetoken.files.lines import FileError
from truetoken.files.opening import STANDARD, open_input
from truetoken.files.reader import Notes, Row, TextRows, survey
from truetoken.files.records import matching_keys, unused_name
from truetoken.files.tables import Quoting
from truetoken.files.writer import RowWriter, TableStyle
from truetoken.images.file_names import is_image_name
from truetoken.settings import REQUIRED, Topic, flag

_IMAGES = "the images"  # a job's setting


@dataclass(frozen=True)
class EncodingFlag:
    encoding: str | None = flag(None, Topic.FILES, "For a file that is not Unicode.")


@dataclass(frozen=True)
class VerbatimFlag:
    verbatim: bool = flag(
        False, Topic.FILES, "Keep outer spaces, no-break spaces and separate accents."
    )


@dataclass(frozen=True, kw_only=True)
class FileFlags(RestartFlags, EncodingFlag, VerbatimFlag):
    file: str = flag(
        REQUIRED,
        Topic.FILES,
        "Text, JSONL, CSV, TSV or Parquet; - is standard input.",
        is_positional=True,
    )
    output: str = flag(
        STANDARD,
        Topic.FILES,
        "A file to write; - is standard output.",
        *OUTPUT_FLAGS,
        metavar="FILE",
    )
    column: str | None = flag(
        None, Topic.FILES, "The column or key that holds the text; by default `text`."
    )
    input_format: Format | None = flag(None, Topic.FILES, "By default, by the file's name.")
    output_format: Literal["jsonl", "csv", "tsv"] | None = flag(
        None, Topic.FILES, "By default, by the output's name, and in the input's dialect."
    )
    quoting: Quoting | None = flag(
        None, Topic.FILES, "Whether a table's cells may be in double quotes."
    )


@contextmanager
def open_rows(
    flags: FileFlags,
    context_column: str | None = None,
    spans_column: str | None = None,
    has_separator: bool = False,
    *,
    are_images: bool = False,
) -> Iterator["RowFile"]:
    """Reads the whole file once, and so shows its faults before a model loads."""
    destination, column = Destination(flags.output, flags), flags.column or "text"
    with open_input(
        flags.file, flags.output, encoding=flags.encoding, verbatim=flags.verbatim
    ) as source:
        found = flags.input_format or guess_format(source, column)
        if found is Format.text and not flags.input_format and (flags.column or context_column):
            found = Format.csv  # only a table has columns
        is_new = not destination.conventions.follows_0_2_0
        named_by = "--image-column" if are_images else "--column"
        records = Records(source, found, column, flags.quoting, is_new, named_by)
        rows = TextRows(
            records, context_column, flags.verbatim, spans_column, has_separator and is_new
        )
        yield RowFile(flags, _as_images(rows, flags) if are_images else rows, destination)


@contextmanager
def open_texts_or_images(flags: FileFlags, image_column: str | None) -> Iterator["RowFile"]:
    """As `open_rows`, and also for a folder of images, one image, or a column of their paths."""
    if flags.column and image_column:
        raise UsageError("give --column or --image-column, not both")
    if listing := list_images(flags.file, flags.output):
        yield _listed_images(listing, flags, image_column)
        return
    flags = replace(flags, column=image_column or flags.column)
    with open_rows(flags, are_images=bool(image_column)) as file:
        yield file


def _listed_images(listing: ImageListing, flags: FileFlags, image_column: str | None) -> "RowFile":
    given = {**vars(flags), "image_column": image_column}
    for name in ("column", "image_column", "input_format", "encoding", "quoting", "verbatim"):
        if given[name]:
            raise UsageError(f"--{name.replace('_', '-')} is for a file of rows, not for images")
    if is_image_name(flags.output):
        raise FileError(f"cannot write {flags.output}: the output is JSONL, CSV or TSV")
    records = Records(listing, Format.jsonl, PATH_COLUMN)
    rows = ImageRows(records, verbatim=True, folders=(listing.folder,))
    return RowFile(flags, rows, Destination(flags.output, flags))


def _as_images(rows: TextRows, flags: FileFlags) -> ImageRows:
    folders = Path(flags.file).parent, Path()
    return ImageRows(rows.records, verbatim=flags.verbatim, folders=folders)


class RowFile:
    """An input whose rows have been checked, and the place for their results."""

    def __init__(self, flags: FileFlags, rows: TextRows, destination: Destination) -> None:
        self._flags, self._rows, self._source = flags, rows, rows.records.source
        self.destination = destination
        self._survey = survey(rows, rows.records)
        destination.refuse_to_erase(self._source.digest, self._survey.num_rows)
        self.notes = Notes(self._source)  # logged when the run ends
        wanted = Format(flags.output_format or format_of_name(flags.output) or rows.records.format)
        self._format = wanted if wanted in (Format.csv, Format.tsv) else Format.jsonl

    @property
    def has_images(self) -> bool:
        """Whether each row's text is the path of an image's file."""
        return isinstance(self._rows, ImageRows)

    def names_images(self) -> bool:
        """Whether its texts plainly are the names of images."""
        return mostly_name_images(self._rows)

    def as_images(self) -> "RowFile":
        """The same file, with its texts read as the paths of images."""
        if self.has_images:
            return self
        return RowFile(self._flags, _as_images(self._rows, self._flags), self.destination)

    def add_columns(
        self,
        empty: Mapping[str, Any],
        compute: Callable[[Iterator[Row]], Generator[Any, None, None]],
        results_of: Callable[[Row, Any], Sequence[Mapping[str, Any]]],
        *,
        model: JobModel,
        settings: Mapping[str, object],
        names: Mapping[str, str | None],
        optional: Mapping[str, bool] | None = None,
        is_itemized: bool = False,
        notes: Mapping[str, str] | None = None,
        counted: tuple[str, Counter[str | None]] | None = None,
    ) -> None:
        """Runs the job. `empty` has the new columns, with the values of a row without a result.

        `compute` yields a result or an error for each row, and `results_of` gives a result's
        cells. If the job `is_itemized`, each row has many records, with the row's number in place
        of its texts. `names` are the flags that an error should name, `notes` word warnings by
        their codes, and `optional` is as RowWriter has it. `counted` gets a column's values.
        """
        rows, conventions, style = self._rows, self.destination.conventions, self._table_style()
        columns, texts = list(self._survey.columns), set[str]()
        if is_itemized:  # a long text in each of its words' records would fill the disk
            named = filter(None, (rows.records.column, rows.context_column, rows.spans_column))
            texts = {key for name in named for key in matching_keys(columns, name)}
            texts |= {key for key in columns if key.casefold() in map(str.casefold, texts)}
            number_column = unused_name("row", columns)
            columns = [number_column, *(name for name in columns if name not in texts)]
        writer = RowWriter(
            style,
            columns,
            [*empty, "error"],
            {**(optional or {}), "error": conventions.has_error_column},
        )

        def cells_of(number: int, row: Row) -> Mapping[str, Any]:
            kept = {name: cell for name, cell in row.cells.items() if name not in texts}
            return {number_column: number, **kept} if is_itemized else kept

        def process(numbered: Iterator[tuple[int, Row]]) -> Generator[bytes, None, None]:
            to_write, to_compute = tee(numbered)
            results = compute(row for _, row in to_compute if row.text and not row.error)

            def records() -> Generator[bytes, None, None]:
                with closing(results), warnings.catch_warnings(record=True) as warned:
                    warnings.simplefilter("always", TruetokenWarning)
                    for number, row in to_write:
                        result = next(results) if row.text and not row.error else None
                        self._note(row, warned, notes or {})
                        found = [{**empty, "error": row.error or self._error(row, result, names)}]
                        if not isinstance(result, TruetokenError | None):
                            found = list(map(dict, results_of(row, result))) or found
                        cells = cells_of(number, row)
                        yield b"".join(writer.record(cells, each) for each in found)
                    next(results, None)  # raises what ended the rows, if that was a fault

            return records()

        def count(record: bytes) -> None:
            if counted:
                counted[1][writer.text_in(record, counted[0])] += 1

        of_images: dict[str, object] = {}
        if isinstance(rows, ImageRows):  # without --column, no job on texts is taken for this one
            of_images = {"--column": None, "--image-column": rows.records.column}
            of_images[_IMAGES] = rows.digest()
        job = FileJob(
            source=self._source,
            rows=rows,
            num_rows=self._survey.num_rows,
            models=[model],
            settings={
                "--column": rows.records.column,
                "--input-format": rows.records.format,
                "--output-format": self._format,
                "the output's dialect": style and style.delimiter + style.decimal_mark,
                "--encoding": self._source.encoding,
                "--quoting": self._flags.quoting,
                "--verbatim": self._flags.verbatim,
                **of_images,
                **settings,
            },
            process=process,
            opening=lambda number, row: writer.opening(cells_of(number, row)),
            header=writer.header,
            is_itemized=is_itemized,
            observe=count,
        )
        with closing(self.notes):
            run_job(job, self.destination)
        if isinstance(rows, ImageRows) and rows.digest() != of_images[_IMAGES]:
            raise FileError(f"an image of {self._source.name} was changed during the run")

    def _table_style(self) -> TableStyle | None:
        """The input's dialect, unless --output-format asks for the standard one."""
        if self._format is Format.jsonl:
            return None
        is_old, own = self.destination.conventions.follows_0_2_0, self._rows.records.delimiter
        delimiter, mark = "\t" if self._format is Format.tsv else ",", "."
        keeps_kind = self._format is self._rows.records.format
        if own and keeps_kind and not (is_old or self._flags.output_format):
            # Spreadsheets write semicolons where the comma is the decimal mark.
            marks = self._survey.decimal_marks or {"," if own == ";" else "."}
            delimiter, mark = own, "," if marks == {","} else "."
        # Excel needs the mark, and a file that is not plain UTF-8 likely came from it.
        has_bom = self._flags.output != STANDARD and self._source.encoding != "utf-8"
        return TableStyle(delimiter, mark, has_bom, has_reversible_guard=not is_old)

    def _note(
        self, row: Row, warned: list[warnings.WarningMessage], notes: Mapping[str, str]
    ) -> None:
        for each in warned:
            if note := notes.get(getattr(each.message, "code", ""), str(each.message)):
                self.notes.add(row.line, note)
        warned.clear()

    def _error(self, row: Row, result: object, names: Mapping[str, str | None]) -> str | None:
        if not isinstance(result, TruetokenError):
            return None
        text = plain(renamed(result.marked, names))
        self.notes.add(row.line, text)
        return text

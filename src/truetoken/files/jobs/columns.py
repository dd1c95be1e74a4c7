"""Jobs that add columns to a file's rows, and the flags that they share."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from truetoken.cards import ModelCard
from truetoken.errors import EngineDeadError, GenerationError, InvalidRequestError
from truetoken.files.formats import Format, Records, format_of_name, guess_format
from truetoken.files.jobs.destination import OUTPUT_FLAGS, Destination, RestartFlags
from truetoken.files.jobs.run import ROWS_IN_FLIGHT, Job, run_job
from truetoken.files.opening import STANDARD, open_input
from truetoken.files.reader import Notes, Row, TextRows, survey
from truetoken.files.tables import Quoting
from truetoken.files.writer import RowWriter
from truetoken.settings import REQUIRED, Topic, flag


@dataclass(frozen=True)
class EncodingFlag:
    encoding: str | None = flag(None, Topic.FILES, "For a file that is not Unicode.")


@dataclass(frozen=True, kw_only=True)
class FileFlags(RestartFlags, EncodingFlag):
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
        None, Topic.FILES, "By default, by the output's name, or as the input."
    )
    quoting: Quoting | None = flag(
        None, Topic.FILES, "Whether a table's cells may be in double quotes."
    )
    verbatim: bool = flag(
        False, Topic.FILES, "Keep outer spaces, no-break spaces and separate accents."
    )


@contextmanager
def open_rows(flags: FileFlags, context_column: str | None = None) -> Iterator["RowFile"]:
    """Reads the whole file once, and so shows its faults before a model loads."""
    destination, column = Destination(flags.output, flags), flags.column or "text"
    with open_input(
        flags.file, flags.output, encoding=flags.encoding, verbatim=flags.verbatim
    ) as source:
        found = flags.input_format or guess_format(source, column)
        if found is Format.text and not flags.input_format and (flags.column or context_column):
            found = Format.csv  # only a table has columns
        undoes_guard = destination.conventions.has_reversible_guard
        records = Records(source, found, column, flags.quoting, undoes_guard)
        yield RowFile(flags, TextRows(records, context_column, flags.verbatim), destination)


class RowFile:
    def __init__(self, flags: FileFlags, rows: TextRows, destination: Destination) -> None:
        self._flags, self._rows, self._source = flags, rows, rows.records.source
        self.destination = destination
        self._survey = survey(rows, rows.records)
        destination.refuse_to_erase(self._source.digest, self._survey.num_rows)
        self.notes = Notes(self._source)  # logged when the run ends
        wanted = Format(flags.output_format or format_of_name(flags.output) or rows.records.format)
        self._format = wanted if wanted in (Format.csv, Format.tsv) else Format.jsonl

    def add_columns(
        self,
        empty: Mapping[str, Any],
        compute: Callable[[Row], Awaitable[Sequence[Any]]],
        *,
        card: ModelCard,
        settings: Mapping[str, object],
        optional: Mapping[str, bool] | None = None,
        rows_in_flight: int = ROWS_IN_FLIGHT,
    ) -> None:
        """`empty` has the new columns, with their values for a row that has no result.

        Every row also has an `error`. `optional` is as RowWriter has it.
        """
        flags, conventions = self._flags, self.destination.conventions
        writer = RowWriter(
            self._format,
            self._survey.columns,
            [*empty, "error"],
            {**(optional or {}), "error": conventions.has_error_column},
            has_reversible_guard=conventions.has_reversible_guard,
            # Excel needs the mark, and a file that is not plain UTF-8 likely came from it.
            with_bom=flags.output != STANDARD and self._source.encoding != "utf-8",
        )

        async def process(row: Row) -> bytes:
            error = row.error
            if row.text and error is None:
                try:
                    return writer.record(row.cells, [*await compute(row), None])
                except EngineDeadError:
                    raise
                except (InvalidRequestError, GenerationError) as problem:
                    error = str(problem)
                    self.notes.add(row.line, error)
            return writer.record(row.cells, [*empty.values(), error])

        job = Job(
            source=self._source,
            rows=self._rows,
            num_rows=self._survey.num_rows,
            cards=[card],
            settings={
                "--column": self._rows.records.column,
                "--input-format": self._rows.records.format,
                "--output-format": self._format,
                "--encoding": self._source.encoding,
                "--quoting": flags.quoting,
                "--verbatim": flags.verbatim,
                **settings,
            },
            process=process,
            opening=lambda row: writer.opening(row.cells),
            header=writer.header,
            rows_in_flight=rows_in_flight,
        )
        with closing(self.notes):
            run_job(job, self.destination)

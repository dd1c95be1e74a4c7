"""Jobs that add columns to a file's rows, and the flags that they share."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from truetoken.cards import ModelCard
from truetoken.cli.jobs.output import check_output
from truetoken.cli.jobs.run import ROWS_IN_FLIGHT, Job, ResumeOption, run_job
from truetoken.cli.rows.formats import Format, Records, format_of_name, guess_format
from truetoken.cli.rows.opening import STANDARD, open_input
from truetoken.cli.rows.reader import Notes, Row, TextRows, survey
from truetoken.cli.rows.tables import Quoting
from truetoken.cli.rows.writer import RowWriter
from truetoken.errors import EngineDeadError, GenerationError, InvalidRequestError

EncodingOption = Annotated[str | None, Option(help="For a file that is not Unicode.")]


class OutputFormat(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"


@dataclass(frozen=True)
class FileFlags:
    file: Annotated[str, Argument(help="Text, JSONL, CSV, TSV or Parquet; - is standard input.")]
    output: Annotated[
        str, Option("--output", "-o", help="A file to write; - is standard output.")
    ] = STANDARD
    resume: ResumeOption = False
    column: Annotated[
        str | None, Option(help="The column or key that holds the text; by default `text`.")
    ] = None
    input_format: Annotated[Format | None, Option(help="By default, by the file's name.")] = None
    output_format: Annotated[
        OutputFormat | None, Option(help="By default, by the output's name, or as the input.")
    ] = None
    encoding: EncodingOption = None
    quoting: Annotated[
        Quoting | None, Option(help="Whether a table's cells may be in double quotes.")
    ] = None
    verbatim: Annotated[
        bool, Option("--verbatim", help="Keep outer spaces, no-break spaces and separate accents.")
    ] = False


@contextmanager
def open_rows(flags: FileFlags, context_column: str | None = None) -> Iterator["RowFile"]:
    """Reads the whole file once, and so shows its faults before a model loads."""
    check_output(flags.output, flags.resume)
    with open_input(
        flags.file, flags.output, encoding=flags.encoding, verbatim=flags.verbatim
    ) as source:
        found = flags.input_format or guess_format(source, flags.column or "text")
        if found is Format.text and not flags.input_format and (flags.column or context_column):
            found = Format.csv  # only a table has columns
        records = Records(source, found, flags.column or "text", flags.quoting)
        yield RowFile(flags, TextRows(records, context_column, flags.verbatim))


class RowFile:
    def __init__(self, flags: FileFlags, rows: TextRows) -> None:
        self._flags, self._rows, self._source = flags, rows, rows.records.source
        self._survey = survey(rows, rows.records)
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
        optional: Mapping[str, bool],
        rows_in_flight: int = ROWS_IN_FLIGHT,
    ) -> None:
        """`empty` has the new columns, with their values for a row that has no result.

        Every row also has an `error`. `optional` is as RowWriter has it.
        """
        flags = self._flags
        writer = RowWriter(
            self._format,
            self._survey.columns,
            [*empty, "error"],
            {**optional, "error": optional["error"] or self._survey.num_bad > 0},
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
            run_job(job, flags.output, flags.resume)

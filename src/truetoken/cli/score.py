"""`truetoken score`."""

import asyncio
import logging
import os
import shutil
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from math import fsum
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Exit, Option

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import engine_flags, flag_groups
from truetoken.cli.local import ModelOption, open_session
from truetoken.cli.rows.lines import FileError, open_source
from truetoken.cli.rows.reader import Row, RowReader
from truetoken.cli.rows.records import Format, format_of_name, guess_format
from truetoken.cli.rows.writer import RowWriter
from truetoken.config import EngineConfig
from truetoken.library.progress import Progress
from truetoken.service import Scoring, Service, ServiceConfig

logger = logging.getLogger(__name__)

_STANDARD = "-"
# Enough to fill every step, and all that is ever held in memory.
_ROWS_IN_FLIGHT = 512
_TOKENS_IN_FLIGHT = 32_768
_CACHE_TOKENS = 4096  # enough for the prefixes that neighbouring rows share
_REDRAW_S = 0.2


class OutputFormat(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"


@flag_groups(engine=engine_flags)
def score(
    file: Annotated[str, Argument(help="Text, JSONL, CSV or TSV; - is standard input.")],
    output: Annotated[
        str, Option("--output", "-o", help="A file to write; - is standard output.")
    ] = _STANDARD,
    column: Annotated[
        str | None, Option(help="The column or key that holds the text; by default `text`.")
    ] = None,
    context_column: Annotated[
        str | None, Option(help="A column that comes before the text, and is not scored.")
    ] = None,
    input_format: Annotated[Format | None, Option(help="By default, by the file's name.")] = None,
    output_format: Annotated[
        OutputFormat | None, Option(help="By default, by the output's name, or as the input.")
    ] = None,
    encoding: Annotated[str | None, Option(help="For a file that is not Unicode.")] = None,
    verbatim: Annotated[
        bool, Option("--verbatim", help="Keep outer spaces, no-break spaces and separate accents.")
    ] = False,
    model_option: ModelOption = None,
    *,
    engine: EngineConfig,
) -> None:
    """Add each row's logprob, token count and perplexity to a file's rows."""
    with ExitStack() as stack:
        name = "standard input" if file == _STANDARD else file
        with _naming_failure(f"cannot read {name}"):
            source = open_source(name, _open_input(stack, file, output), encoding)
            found = input_format or guess_format(source, column or "text")
            if found is Format.text and not input_format and (column or context_column):
                found = Format.csv  # only a table has columns
            rows = RowReader(
                source=source,
                format=found,
                column=column or "text",
                context_column=context_column,
                verbatim=verbatim,
            )
            survey = rows.survey()
        written = Format(output_format or format_of_name(output) or found)
        engine = replace(engine, max_cache_tokens=_CACHE_TOKENS)
        session = stack.enter_context(closing(open_session(engine, model_option, ServiceConfig())))
        if session.service.card.is_encoder_decoder and context_column is None:
            logger.warning("This model scores targets; name their inputs with --context-column")

        # Rows on a terminal show the progress themselves, and a bar would garble them.
        hidden = output == _STANDARD and sys.stdout.isatty()
        progress = Progress(survey.num_rows, "row", False if hidden else None)
        target = "standard output" if output == _STANDARD else output
        try:
            with _naming_failure(f"cannot write {target}"), _open_output(output) as sink:
                writer = RowWriter(
                    sink,
                    Format.jsonl if written is Format.text else written,
                    survey.columns,
                    # Excel needs the mark, and a file that is not plain UTF-8 likely came from it.
                    with_bom=output != _STANDARD and source.encoding != "utf-8",
                )
                asyncio.run(
                    _showing(progress, _score_rows(session.service, rows, writer, progress))
                )
        except KeyboardInterrupt:
            kept = f"{progress.done:,} of {survey.num_rows:,} rows"
            print(f"Interrupted: {kept} were written to {target}.", file=sys.stderr)
            raise Exit(INTERRUPTED) from None


async def _showing(progress: Progress, work: Awaitable[None]) -> None:
    """Redraws by the clock, since a single long row may take minutes."""

    async def redraw() -> None:
        while True:
            progress.show()
            await asyncio.sleep(_REDRAW_S)

    with closing(progress):
        redrawing = asyncio.create_task(redraw())
        try:
            await work
        finally:
            redrawing.cancel()


async def _score_rows(
    service: Service, rows: RowReader, writer: RowWriter, progress: Progress
) -> None:
    running: deque[tuple[Row, list[Scoring], int]] = deque()
    num_tokens, has_warned = 0, False

    async def write_oldest() -> int:
        row, windows, size = running.popleft()
        scores = [score for window in windows for score in (await window.whole())[0].scores]
        writer.write(row.cells, fsum(score.logprob for score in scores), len(scores))
        progress.advance(1)
        await asyncio.sleep(0)  # lets the bar and Ctrl-C in, even if results are always ready
        return size

    for row in rows:
        split = await service.split(row.context, [row.text if row.text else ()])
        size = len(split.context) + len(split.continuations[0])
        if size > service.card.context_len and row.text:
            if service.card.is_encoder_decoder:
                while running:
                    await write_oldest()
                problem = f"{size} tokens, but the model's context is {service.card.context_len}"
                raise rows.source.error(row.line, problem)
            if not has_warned:
                logger.warning(
                    "%s, line %d: rows longer than the model's %d tokens are scored in windows",
                    *(rows.source.name, row.line, service.card.context_len),
                )
                has_warned = True
        # Under one id the rows run in order, so they can be written as they finish.
        parts = split.windows(service.card.context_len)
        running.append((row, [await service.score(p, call_id="file") for p in parts], size))
        num_tokens += size
        while len(running) > _ROWS_IN_FLIGHT or (num_tokens > _TOKENS_IN_FLIGHT and running):
            num_tokens -= await write_oldest()
    while running:
        await write_oldest()


def _open_input(stack: ExitStack, name: str, output: str) -> BinaryIO:
    """Seekable, since it is read twice."""
    file = sys.stdin.buffer if name == _STANDARD else stack.enter_context(Path(name).open("rb"))  # noqa: SIM115
    own = os.fstat(file.fileno())
    with suppress(FileNotFoundError):
        other = os.fstat(sys.stdout.fileno()) if output == _STANDARD else Path(output).stat()
        if stat.S_ISREG(own.st_mode) and os.path.samestat(own, other):
            raise FileError("the output is the input file; choose another with --output")
    if stat.S_ISREG(own.st_mode) and file.tell() == 0:
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


@contextmanager
def _open_output(name: str) -> Iterator[BinaryIO]:
    if name == _STANDARD:
        yield sys.stdout.buffer
        return
    if Path(name).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".gz"):
        raise FileError(f"cannot write {name}: the output is JSONL, CSV or TSV")
    with Path(name).open("wb") as file:
        yield file


@contextmanager
def _naming_failure(action: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and the command line exits quietly
    except OSError as error:
        raise FileError(f"{action}: {(error.strerror or str(error)).lower()}") from None

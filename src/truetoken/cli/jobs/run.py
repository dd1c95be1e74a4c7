"""Runs a job: a bounded number of rows at once, each written in order as it finishes."""

import asyncio
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Exit, Option

from truetoken.cards import ModelCard
from truetoken.cli import INTERRUPTED
from truetoken.cli.jobs.output import Output, open_output
from truetoken.cli.rows.lines import Source
from truetoken.cli.rows.opening import STANDARD
from truetoken.cli.rows.reader import Row
from truetoken.library.progress import Progress

ResumeOption = Annotated[
    bool, Option("--resume", help="Go on with the output of a run that was stopped.")
]

CACHE_TOKENS = 4096  # enough for the prefixes that neighbouring rows share
# Enough to fill every step, and all that is ever held in memory.
ROWS_IN_FLIGHT = 512
_CHARS_IN_FLIGHT = 131_072


@dataclass(frozen=True, kw_only=True)
class Job:
    source: Source
    rows: Iterable[Row]
    num_rows: int
    cards: Sequence[ModelCard]
    settings: Mapping[str, object]  # whatever else decides the results, by the name a user knows
    process: Callable[[Row], Coroutine[Any, Any, bytes]]  # gives the row's record
    opening: Callable[[Row], bytes]  # what that record starts with
    header: bytes = b""  # only a table has one
    rows_in_flight: int = ROWS_IN_FLIGHT


def run_job(job: Job, output_name: str, resume: bool) -> None:
    job.source.file.seek(0)
    settings = {
        "its input": hashlib.file_digest(job.source.file, "sha256").hexdigest(),  # type: ignore[call-overload]
        "the model": [card.fingerprint for card in job.cards],
        "--max-model-len": [card.context_len for card in job.cards],
        **job.settings,
    }
    # Rows on a terminal show the progress themselves, and a bar would garble them.
    is_hidden = output_name == STANDARD and sys.stdout.isatty()
    progress = Progress(job.num_rows, "row", False if is_hidden else None)
    with open_output(output_name) as output, closing(progress):
        try:
            rows = iter(job.rows)
            if resume:
                progress.advance(_skip_finished(job, rows, output, settings))
            if progress.done:
                print(
                    f"Resuming after {progress.done:,} of {job.num_rows:,} rows.", file=sys.stderr
                )
            else:
                output.start(settings)
                output.write(job.header)
            asyncio.run(progress.during(_write_rows(job, rows, output, progress)))
        except KeyboardInterrupt:
            progress.close()
            kept = f"{progress.done:,} of {job.num_rows:,} rows were written to {output.name}"
            print(f"Interrupted: {kept}{output.advice}.", file=sys.stderr)
            raise Exit(INTERRUPTED) from None


def _skip_finished(
    job: Job, rows: Iterator[Row], output: Output, settings: Mapping[str, object]
) -> int:
    """Takes from `rows` those that the output holds, and cuts off a record that is not whole."""
    records = output.earlier_records(settings, is_table=bool(job.header))
    if job.header and next(records, job.header) != job.header:
        raise output.refusal("its header has been changed")
    count, size = 0, len(job.header)
    for count, record in enumerate(records, 1):
        row = next(rows, None)
        if row is None or not record.startswith(job.opening(row)):
            raise output.refusal(f"its row {count:,} is not the one that was written")
        size += len(record)
    if count:
        output.keep(size)
    return count


async def _write_rows(job: Job, rows: Iterator[Row], output: Output, progress: Progress) -> None:
    running: deque[tuple[asyncio.Task[bytes], int]] = deque()
    num_chars = 0

    async def write_oldest() -> int:
        task, size = running[0]
        output.write(await task)
        running.popleft()
        progress.advance(1)
        await asyncio.sleep(0)  # lets the bar and Ctrl-C in, even if results are always ready
        return size

    try:
        for row in rows:
            size = len(row.context) + len(row.text)
            running.append((asyncio.create_task(job.process(row)), size))
            num_chars += size
            while len(running) > job.rows_in_flight or (
                num_chars > _CHARS_IN_FLIGHT and len(running) > 1
            ):
                num_chars -= await write_oldest()
        while running:
            await write_oldest()
    finally:
        for task, _ in running:
            task.cancel()
        await asyncio.gather(*(task for task, _ in running), return_exceptions=True)

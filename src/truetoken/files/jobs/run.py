"""Runs a job: a bounded number of rows at once, each written in order as it finishes."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from truetoken.cards import ModelCard
from truetoken.cli import INTERRUPTED
from truetoken.files.jobs.destination import Destination
from truetoken.files.jobs.output import Output, open_output, written_rows
from truetoken.files.jobs.record import INPUT, MODEL, JobRecord, without_release
from truetoken.files.lines import Source
from truetoken.files.opening import STANDARD
from truetoken.files.reader import Row
from truetoken.library.progress import Progress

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


def run_job(job: Job, destination: Destination) -> None:
    settings = {
        INPUT: job.source.digest,
        MODEL: [without_release(card.fingerprint) for card in job.cards],
        "--max-model-len": [card.context_len for card in job.cards],
        **job.settings,
    }
    record = JobRecord(
        settings=settings, num_rows=job.num_rows, conventions=destination.conventions
    )
    # Rows on a terminal show the progress themselves, and a bar would garble them.
    is_hidden = destination.name == STANDARD and sys.stdout.isatty()
    progress = Progress(job.num_rows, "row", False if is_hidden else None)
    with open_output(destination.name, destination.path) as output, closing(progress):
        try:
            rows = iter(job.rows)
            # Asked again under the output's lock: another run may have written while we loaded.
            destination.refuse_to_erase(job.source.digest, job.num_rows)
            if earlier := destination.resumed_job():
                destination.check_same_job(earlier, record)
                progress.advance(_skip_finished(job, rows, output, destination))
                print(
                    f"Resuming after {progress.done:,} of {job.num_rows:,} rows.", file=sys.stderr
                )
            else:
                destination.begin(output, record)
                output.write(job.header)
            asyncio.run(progress.during(_write_rows(job, rows, output, progress)))
            output.check_intact()
        except KeyboardInterrupt:
            progress.close()
            kept = f"{progress.done:,} of {job.num_rows:,} rows were written to {output.name}"
            print(f"Interrupted: {kept}{output.advice}.", file=sys.stderr)
            sys.exit(INTERRUPTED)


def _skip_finished(job: Job, rows: Iterator[Row], output: Output, destination: Destination) -> int:
    """Takes from `rows` those that the output holds, and cuts off a row that is not whole."""
    assert destination.path is not None
    written = written_rows(destination.path, is_table=bool(job.header))
    if job.header and next(written) != job.header:
        raise destination.refusal("its header has been changed")
    count, size = 0, len(job.header)
    for count, line in enumerate(written, 1):
        row = next(rows, None)
        if row is None or not line.startswith(job.opening(row)):
            raise destination.refusal(f"its row {count:,} is not the one that was written")
        size += len(line)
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

"""Runs a job over a file's rows, and writes each result in order as it comes."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from truetoken.files.jobs.destination import Destination
from truetoken.files.jobs.output import Output, open_output, written_rows
from truetoken.files.jobs.record import INPUT, MODEL, JobRecord, without_release
from truetoken.files.lines import Source
from truetoken.files.opening import STANDARD
from truetoken.files.reader import Row
from truetoken.progress import Progress


class JobModel(Protocol):
    """What a job records of a model."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def max_model_len(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class FileJob:
    """Work on each row of a file. Rows are numbered from 1."""

    source: Source
    rows: Iterable[Row]
    num_rows: int
    models: Sequence[JobModel]
    settings: Mapping[str, object]  # whatever else decides the results, by the name a user knows
    # Checks its settings at once, and then yields what is written for each row.
    process: Callable[[Iterator[tuple[int, Row]]], Generator[bytes, None, None]]
    opening: Callable[[int, Row], bytes]  # what each of a row's records starts with
    header: bytes = b""  # only a table has one
    is_itemized: bool = False  # a row has one or more records, and not just one
    observe: Callable[[bytes], None] = lambda record: None  # sees those of earlier runs too


def run_job(job: FileJob, destination: Destination) -> None:
    settings = {
        INPUT: job.source.digest,
        MODEL: [without_release(model.fingerprint) for model in job.models],
        "--max-model-len": [model.max_model_len for model in job.models],
        **job.settings,
    }
    record = JobRecord(
        settings=settings,
        num_rows=None if job.is_itemized else job.num_rows,
        conventions=destination.conventions,
    )
    # Rows on a terminal show the progress themselves, and a bar would garble them.
    is_hidden = destination.name == STANDARD and sys.stdout.isatty()

    def unfinished() -> Iterator[tuple[int, Row]]:
        yield from islice(enumerate(job.rows, 1), progress.done, None)

    with (
        closing(job.process(unfinished())) as results,
        open_output(destination.name, destination.path) as output,
        closing(Progress(job.num_rows, "row", False if is_hidden else None)) as progress,
    ):
        try:
            # Asked again under the output's lock: another run may have written while we loaded.
            destination.refuse_to_erase(job.source.digest, job.num_rows)
            if earlier := destination.resumed_job():
                destination.check_same_job(earlier, record)
                progress.advance(_keep_finished(job, output, destination))
                print(
                    f"Resuming after {progress.done:,} of {job.num_rows:,} rows.", file=sys.stderr
                )
            else:
                destination.begin(output, record)
                output.write(job.header)
            for result in results:
                output.write(result)
                job.observe(result)
                progress.advance(1)
            output.check_intact()
            if job.is_itemized and destination.path:
                written = written_rows(destination.path, is_table=record.is_table)
                destination.save(
                    replace(record, num_rows=sum(1 for _ in written) - record.is_table)
                )
        except KeyboardInterrupt:
            progress.close()
            kept = f"{progress.done:,} of {job.num_rows:,} rows were written to {output.name}"
            print(f"Interrupted: {kept}{output.advice}.", file=sys.stderr)
            raise


def _keep_finished(job: FileJob, output: Output, destination: Destination) -> int:
    """Counts the rows that the output holds, and cuts off one that may not be whole."""
    assert destination.path is not None
    written = written_rows(destination.path, is_table=bool(job.header))
    if job.header and next(written) != job.header:
        raise destination.refusal("its header has been changed")
    rows, number, opening = enumerate(job.rows, 1), 0, None
    size = start = len(job.header)  # of all the records, and of those before the last row's
    for count, line in enumerate(written, 1):
        if not (job.is_itemized and opening and line.startswith(opening)):
            number, row = next(rows, (0, None))
            if row is None or not line.startswith(opening := job.opening(number, row)):
                raise destination.refusal(f"its row {count:,} is not the one that was written")
            start = size
        job.observe(line)
        size += len(line)
    output.keep(start if job.is_itemized else size)
    return number - job.is_itemized

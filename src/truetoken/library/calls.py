"""Runs a library call on one input, on a list of them, or on an iterator of any length."""

import asyncio
import sys
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from truetoken.errors import (
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    TruetokenWarning,
    field_names,
)
from truetoken.library.session import Session
from truetoken.measure.ordered import Job, iterate_in_order, run_in_order
from truetoken.progress import Progress

T = TypeVar("T")
Prepare = Callable[[Any], Awaitable[Job[T]]]
"""Checks one input, and gives the job that computes its result."""

_MAX_WARNINGS = 5  # of one call
_FOLDER = str(Path(__file__).parent)
# An error about one of these is the fault of one input. Any other would recur with each.
_OF_ONE_INPUT = frozenset(
    ("prompt", "messages", "context", "continuations", "text", "texts", "questions", "spans")
)


class Lazy(NamedTuple):
    """What `LLM.iterate` gives a call in place of its list."""

    items: Iterable[Any]
    return_errors: bool


class Inputs(NamedTuple):
    """A call's inputs, which have not been checked."""

    items: Iterable[Any]  # a list, unless the call is lazy
    is_single: bool = False  # the caller gave one input, and so gets one result
    lazy: Lazy | None = None


@dataclass(frozen=True)
class LibraryCall:
    """One call of an LLM's method."""

    session: Session
    shows_progress: bool | None
    names: dict[str, str | None] = field(default_factory=dict)  # its own, for the service's

    def terms(self) -> AbstractContextManager[None]:
        """Makes errors name options and settings as the library's arguments."""
        return field_names({"logprobs": "top_logprobs", **self.names}, flags=False)

    def progress(self, total: int, unit: str) -> Progress:
        return Progress(total, unit, self.shows_progress, self.session.longest_prefill)

    def results(
        self, inputs: Inputs, prepare: Prepare[Any], unit: str, progress: Progress | None = None
    ) -> Any:
        """One result, a list of them or a generator, as the inputs came.

        Unless the jobs advance a `progress` of their own, the bar counts inputs in this `unit`.
        """
        if inputs.lazy:
            return self._each(inputs.items, prepare, inputs.lazy.return_errors)
        items = list(inputs.items)
        bar = progress or self.progress(len(items), unit)
        found: list[TruetokenWarning] = []

        async def counted(job: Job[T]) -> T:
            result = await job.run()
            bar.advance(0 if progress else 1)
            return result

        async def run() -> list[Any]:
            jobs = []
            for index, item in enumerate(items):
                place = f"item {index}: " if len(items) > 1 else ""
                job = await _prepared(prepare, item, place)
                found.extend(_placed(job.warnings, place))
                jobs.append(Job(partial(counted, job), job.weight))
                await asyncio.sleep(0)  # lets Ctrl-C in
            return await run_in_order(jobs, self.session.capacity)

        with closing(bar), self.terms():
            results = self.session.run(run())
        warn(found)
        return results[0] if inputs.is_single else results

    def _each(
        self, items: Iterable[Any], prepare: Prepare[Any], return_errors: bool
    ) -> Generator[Any, None, None]:
        async def with_warnings(job: Job[Any]) -> tuple[Any, Iterable[TruetokenWarning]]:
            try:
                with self.terms():
                    return await job.run(), job.warnings
            except (InvalidRequestError, GenerationError) as error:
                if isinstance(error, EngineDeadError) or not return_errors:
                    raise
                return error, job.warnings

        def jobs() -> Iterator[Job[tuple[Any, Iterable[TruetokenWarning]]]]:
            for index, item in enumerate(items):
                place = "" if return_errors else f"item {index}: "
                try:
                    with self.terms():
                        job = self.session.run(_prepared(prepare, item, place))
                except InvalidRequestError as error:
                    if not (return_errors and error.param in _OF_ONE_INPUT):
                        raise
                    job = Job(partial(_given, error))
                yield Job(partial(with_warnings, job), job.weight)

        with closing(iterate_in_order(jobs(), self.session, self.session.capacity)) as results:
            for result, found in results:
                warn(found)
                yield result


async def _given(value: T) -> T:
    return value


async def _prepared(prepare: Prepare[T], item: object, place: str) -> Job[T]:
    try:
        return await prepare(item)
    except InvalidRequestError as error:
        if place and error.param in _OF_ONE_INPUT:
            raise InvalidRequestError(place + error.marked, error.param, error.code) from None
        raise


def _placed(found: Iterable[TruetokenWarning], place: str) -> Iterator[TruetokenWarning]:
    """Only a warning with a code is about its input. The others are the same for each."""
    return (TruetokenWarning(place + str(x), x.code) if x.code else x for x in found)


def warn(found: Iterable[TruetokenWarning]) -> None:
    """Issues the warnings, each once, as coming from the line that called the library."""
    distinct = list({str(warning): warning for warning in found}.values())
    if (count := len(distinct) - _MAX_WARNINGS) > 0:
        distinct[_MAX_WARNINGS:] = [TruetokenWarning(f"there are {count} more warnings")]
    level = 1
    while distinct and sys._getframe(level - 1).f_code.co_filename.startswith(_FOLDER):
        level += 1
    for warning in distinct:
        warnings.warn(warning, stacklevel=level)

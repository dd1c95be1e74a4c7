"""Runs jobs a bounded number at a time, and gives their results in the jobs' order."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from truetoken.errors import TruetokenWarning

T = TypeVar("T")

# The weight that runs at once on one engine: enough sequences to fill every step.
CAPACITY = 512
_TOKENS_PER_WEIGHT = 128
# A stream holds finished results up to this many times its capacity, behind one that is slow.
_READ_AHEAD = 4


class Job(NamedTuple, Generic[T]):
    """Work that has been checked, and has not started."""

    run: Callable[[], Coroutine[Any, Any, T]]
    weight: int = 1  # see weight_of
    warnings: tuple[TruetokenWarning, ...] = ()  # from the check


def weight_of(num_sequences: int, num_tokens: int = 0) -> int:
    """A job's share of the capacity. Its tokens count too, since their results take memory."""
    return num_sequences + num_tokens // _TOKENS_PER_WEIGHT


class BlockingRunner(Protocol):
    """An event loop, as code outside it uses it."""

    def run(self, work: Coroutine[Any, Any, T], /) -> T:
        """Waits for the coroutine's result."""

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Has the loop call this, and does not wait."""


async def run_in_order(jobs: Iterable[Job[T]], capacity: int = CAPACITY) -> list[T]:
    """Every job's result. If a job fails, the others are cancelled."""
    queue, results = _JobQueue[T](capacity, math.inf), list[T]()
    try:
        for job in jobs:
            results += (task.result() for task in await queue.add(job))
            while queue.is_full:
                results += (task.result() for task in await queue.wait())
        while queue:
            results += (task.result() for task in await queue.wait())
    finally:
        queue.cancel()
    return results


def iterate_in_order(
    jobs: Iterable[Job[T]], runner: BlockingRunner, capacity: int = CAPACITY
) -> Generator[T, None, None]:
    """As `run_in_order`, in bounded memory. `jobs` is read in the caller's thread.

    If reading it fails, the results of the earlier jobs come before the error.
    """
    queue, pending = _JobQueue[T](capacity, _READ_AHEAD * capacity), iter(jobs)
    failure = None
    try:
        while True:
            try:
                job = next(pending)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            yield from (task.result() for task in runner.run(queue.add(job)))
            while queue.is_full:
                yield from (task.result() for task in runner.run(queue.wait()))
        while queue:
            yield from (task.result() for task in runner.run(queue.wait()))
    finally:
        runner.call_soon(queue.cancel)  # the garbage collector may close this on any thread
    if failure is not None:
        raise failure


class _JobQueue(Generic[T]):
    """Started jobs whose results have not been taken, oldest first."""

    def __init__(self, max_running: float, max_held: float) -> None:
        self._max_running, self._max_held = max_running, max_held
        self._tasks: deque[tuple[asyncio.Task[T], int]] = deque()
        self._num_running = self._running = self._held = 0  # the last two are weights
        self._has_changed = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._tasks)

    @property
    def is_full(self) -> bool:
        """Two jobs may always run, so that the engine never waits for the next one."""
        is_busy = self._num_running > 1 and self._running >= self._max_running
        return is_busy or (len(self._tasks) > 1 and self._held >= self._max_held)

    async def add(self, job: Job[T]) -> list[asyncio.Task[T]]:
        """Starts the job, and takes the oldest tasks that have ended."""

        def ended(task: asyncio.Task[T]) -> None:
            if not task.cancelled():
                task.exception()  # asyncio would log the errors that follow the first
            self._num_running -= 1
            self._running -= job.weight
            self._has_changed.set()

        task = asyncio.create_task(job.run())
        task.add_done_callback(ended)
        self._tasks.append((task, job.weight))
        self._num_running += 1
        self._running += job.weight
        self._held += job.weight
        return self._take()

    async def wait(self) -> list[asyncio.Task[T]]:
        """Waits until a job has ended since the last wait, and takes as `add` does."""
        await self._has_changed.wait()
        self._has_changed.clear()
        return self._take()

    def cancel(self) -> None:
        for task, _ in self._tasks:
            task.cancel()

    def _take(self) -> list[asyncio.Task[T]]:
        taken = []
        while self._tasks and self._tasks[0][0].done():
            task, weight = self._tasks.popleft()
            self._held -= weight
            taken.append(task)
        return taken

"""The threads that wait for the disk, so that the engine's thread never does."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

MAX_LAG_S = 5.0
# A disk that was too slow is tried again, for this share of the time.
_RETRY_SHARE = 0.1

_Job = tuple[Future[Any], Callable[[], Any], float]


class DiskWorkers:
    """Runs jobs in their order, and knows whether they take longer than they are worth.

    The threads are daemons, unlike a ThreadPoolExecutor's. So a disk that hangs cannot keep the
    process from ending, and they still work while a library's model is closed at exit.
    """

    def __init__(self, name: str, num_threads: int) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lag = _Lag(num_threads)
        for _ in range(num_threads):
            threading.Thread(
                target=_work, args=(self._jobs, self._lag), name=f"truetoken-{name}", daemon=True
            ).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False

    @property
    def is_slow(self) -> bool:
        return self._lag.seconds() > MAX_LAG_S

    def submit(self, job: Callable[[], T], worth_s: float) -> Future[T]:
        """`worth_s` is the time that the job saves the engine."""
        future = Future[T]()
        self._jobs.put((future, job, worth_s))
        return future


class _Lag:
    """The time by which recent jobs have overrun their worth, counting those that still run."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._lock = threading.Lock()
        self._started_at: dict[int, float] = {}  # by thread
        self._overrun_s, self._updated_at = 0.0, time.monotonic()

    def seconds(self) -> float:
        with self._lock:
            now = time.monotonic()
            return self._overrun_at(now) + now - min(self._started_at.values(), default=now)

    @contextmanager
    def timing(self, worth_s: float) -> Iterator[None]:
        with self._lock:
            self._started_at[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                now = time.monotonic()
                taken_s = (now - self._started_at.pop(threading.get_ident())) / self._num_threads
                overrun_s = self._overrun_at(now) + taken_s - worth_s
                self._overrun_s, self._updated_at = min(overrun_s, 2 * MAX_LAG_S), now

    def _overrun_at(self, now: float) -> float:
        return max(0.0, self._overrun_s - _RETRY_SHARE * (now - self._updated_at))


def _work(jobs: SimpleQueue[_Job | None], lag: _Lag) -> None:
    while (job := jobs.get()) is not None:
        _run(*job, lag)
        del job  # it may refer to a model that has been closed


def _run(future: Future[T], job: Callable[[], T], worth_s: float, lag: _Lag) -> None:
    if future.set_running_or_notify_cancel():
        try:
            with lag.timing(worth_s):
                result = job()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

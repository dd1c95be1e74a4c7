"""Runs costly work on grammars off the event loop, once for each grammar."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

from truetoken.errors import OverloadedError
from truetoken.types import Grammar

T = TypeVar("T")

MAX_WAITING = 64  # different grammars
STACK_BYTES = 8 * 2**20  # llguidance recurses, and musl gives a thread a small stack
_MAX_CACHED = 64
_NUM_THREADS = 2  # their own, so that costly grammars never hold up tokenizing


@contextmanager
def large_stack() -> Iterator[None]:
    """Gives the threads that start inside this block a stack large enough for llguidance."""
    before = threading.stack_size(STACK_BYTES)
    try:
        yield
    finally:
        threading.stack_size(before)


class GrammarWorkers(Generic[T]):
    """A pool that runs one function on grammars, for callers on any thread or event loop.

    Its threads start with the first grammar.
    """

    def __init__(
        self, work: Callable[[Grammar], T], is_stale: Callable[[T], bool] = lambda _: False
    ) -> None:
        self._work, self._is_stale = work, is_stale
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "truetoken-grammar")
        self._cache: dict[Grammar, T] = {}  # least recently used first
        self._waiting: dict[Grammar, _Waiters] = {}
        self._lock = threading.Lock()

    async def run(self, grammar: Grammar) -> T:
        """The function's result for `grammar`. Raises OverloadedError if too many are waiting.

        A caller that is cancelled leaves the queue.
        """
        if (result := self._recall(grammar)) is not None:
            return result
        with self._lock:
            if grammar not in self._waiting and len(self._waiting) >= MAX_WAITING:
                raise OverloadedError(f"{MAX_WAITING} grammars are waiting to be compiled")
            waiters = self._waiting.setdefault(grammar, _Waiters())
            waiters.count += 1
            with large_stack():
                future = self._threads.submit(self._run_in_turn, grammar, waiters)
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._lock:
                waiters.count -= 1
                if not waiters.count:
                    del self._waiting[grammar]

    def run_here(self, grammar: Grammar) -> T:
        if (result := self._recall(grammar)) is not None:
            return result
        result = self._work(grammar)
        with self._lock:
            self._cache[grammar] = result
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        return result

    def _run_in_turn(self, grammar: Grammar, waiters: "_Waiters") -> T:
        with waiters.turn:  # so that the later ones find it cached
            return self.run_here(grammar)

    def _recall(self, grammar: Grammar) -> T | None:
        with self._lock:
            if (result := self._cache.pop(grammar, None)) is None or self._is_stale(result):
                return None
            self._cache[grammar] = result
            return result


class _Waiters:
    def __init__(self) -> None:
        self.count = 0
        self.turn = threading.Lock()

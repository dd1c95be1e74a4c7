"""Runs a call's preparation off the event loop, and stops it when nobody waits for it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

# Up to this many characters or ids, the work costs less than a hop to a thread and back.
INLINE_SIZE = 4096
# Tokenising takes hundreds of bytes for each character, so inputs above this size take turns.
LARGE_SIZE = 128 * 1024

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    """Raises CancelledError if nobody waits for this worker's result any more.

    Every loop whose length a caller chooses must call this, between pieces of bounded work.
    """
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


class Workers:
    """Threads for a call's preparation.

    Each Service has its own, since pools do not survive forks.
    """

    def __init__(self) -> None:
        self._large_inputs = ThreadPoolExecutor(1, "truetoken-large-input")  # started on first use

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work`: inline if it is small, or else in a thread.

        `size` is in characters to tokenise.
        """
        if size <= INLINE_SIZE:
            return work()
        abandoned, context = threading.Event(), copy_context()
        context.run(_abandoned.set, abandoned)
        threads = self._large_inputs if size > LARGE_SIZE else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
        finally:
            abandoned.set()

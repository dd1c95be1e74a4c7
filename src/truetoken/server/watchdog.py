"""Ends the process at a deadline, whatever its other threads are doing."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

logger = logging.getLogger(__name__)


def on_stop_signals(handle: Callable[[int], None]) -> None:
    """Calls `handle` for SIGINT and SIGTERM, once or twice each. Call it from the main thread.

    Python's handlers wait for the main thread, which may be in a native call. So a thread also
    reads the wake-up descriptor.
    """
    heard, (reader, writer) = (signal.SIGINT, signal.SIGTERM), os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in heard:
        signal.signal(number, lambda received, _: handle(received))

    def listen() -> None:
        while True:
            if (received := os.read(reader, 1)[0]) in heard:
                handle(received)

    threading.Thread(target=listen, name="truetoken-signals", daemon=True).start()


class Watchdog:
    """Kills the process at a deadline, since an engine's step or a tokenizer cannot be stopped."""

    def __init__(self) -> None:
        self.exit_status = 0
        self._deadlines: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self._watch, name="truetoken-watchdog", daemon=True).start()

    def exit_within(self, seconds: float) -> None:
        """Sets a deadline, unless an earlier one is set. Safe in a signal handler."""
        self._deadlines.put(monotonic() + seconds)

    def _watch(self) -> None:
        deadline = self._deadlines.get()
        while (left_s := deadline - monotonic()) > 0:
            with suppress(Empty):
                deadline = min(deadline, self._deadlines.get(timeout=left_s))
        threading.Timer(0.2, os._exit, [self.exit_status]).start()  # the log may be blocked too
        logger.warning("Some work did not stop in time, so the process ends without it")
        os._exit(self.exit_status)

"""The one thread that steps a process's engines, which share the kernels' threads and the cache."""

import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from truetoken.grammar.workers import large_stack

T = TypeVar("T")

_STALL_S = 0.001  # between looks at engines that are busy and have nothing to run


class SteppedEngine(Protocol):
    """What the thread needs of each engine that it steps."""

    time_share: int

    @property
    def has_work(self) -> bool: ...

    def run_commands(self) -> bool:
        """Starts and cancels sequences. Returns False once the engine has stopped for good."""

    def step(self) -> bool:
        """Runs one step. Returns False if there was nothing to do."""


class EngineThread:
    """Steps several engines, dividing the time among the busy ones by their `time_share`.

    The thread starts with the first engine, and ends after the last.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()  # notified when an engine gets work
        self._seconds: dict[SteppedEngine, float] = {}  # time used, divided by `time_share`
        self._floor = 0.0  # that of the engine that last had a turn
        self._thread: threading.Thread | None = None
        self._is_working, self._num_pausing = False, 0

    def add(self, engine: SteppedEngine) -> None:
        with self.changed:
            self._seconds[engine] = 0.0
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="truetoken-engine")
                self._thread.daemon = True
                with large_stack():  # it computes grammars' masks
                    self._thread.start()

    def wait_for_exit(self, engine: SteppedEngine) -> None:
        """Returns once an engine that was told to stop is no longer in use."""
        thread = self._thread
        # After a fork, the thread exists only in the parent.
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            with self.changed:
                self.changed.wait_for(lambda: engine not in self._seconds)
                has_ended = self._thread is not thread
            if has_ended:
                thread.join()

    def between_steps(self, work: Callable[[], T]) -> T:
        """Runs `work` while no engine is being stepped, as any change to their budget must."""
        with self.changed:
            self._num_pausing += 1
            try:
                self.changed.wait_for(lambda: not self._is_working)
                return work()
            finally:
                self._num_pausing -= 1
                self.changed.notify_all()

    def _run(self) -> None:
        # A round's variables must not outlive it, or they would keep a stopped engine in memory.
        while self._run_round():
            pass

    def _run_round(self) -> bool:
        """Runs the engines' commands and one step. Returns False once there is no engine left."""
        seconds = self._seconds
        with self.changed:
            self._is_working = False
            if self._num_pausing:
                self.changed.notify_all()
            ready = self.changed.wait_for(
                lambda: [e for e in seconds if e.has_work and not self._num_pausing]
            )
            self._is_working = True
        stopped = [engine for engine in ready if not engine.run_commands()]
        with self.changed:
            for engine in stopped:
                del seconds[engine]
                self.changed.notify_all()
            if not seconds:
                self._thread, self._is_working = None, False
                return False
        # An engine saves up no time while it is idle.
        turns = {e: max(seconds[e], self._floor) for e in ready if e not in stopped}
        for engine in sorted(turns, key=turns.__getitem__):
            started = time.perf_counter()
            if engine.step():
                self._floor = turns[engine]
                seconds[engine] = self._floor + (time.perf_counter() - started) / engine.time_share
                return True
        with self.changed:
            self.changed.wait(_STALL_S)
        return True

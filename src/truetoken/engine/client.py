"""Carries calls to an engine on its thread, and their deltas back to the event loops."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial

from truetoken.engine.engine import Engine
from truetoken.engine.sequence import SequenceState
from truetoken.engine.thread import EngineThread
from truetoken.errors import EngineDeadError, OverloadedError
from truetoken.types import Delta, EngineStats, Finish, Request, add_deltas

logger = logging.getLogger(__name__)

_FEW_REQUESTS = 4  # are prepared faster than another thread wakes
_SHUT_DOWN = "the engine was shut down"


class Mailbox:
    """One call's unread deltas. The engine never waits for the reader."""

    def __init__(self, num_requests: int, cancel: Callable[["Mailbox"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.numbers: list[int] = []  # the engine's, for its thread alone
        self._cancel = cancel
        self._num_unfinished = num_requests
        self._unread: dict[int, list[Delta]] = {}
        self._failure: str | None = None
        self._arrived = asyncio.Event()

    def put(self, index: int, delta: Delta) -> None:
        self._unread.setdefault(index, []).append(delta)
        self._num_unfinished -= delta.finish is not None
        self._arrived.set()

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._arrived.set()

    def cancel(self) -> None:
        if self._num_unfinished:
            self._cancel(self)

    async def __aiter__(self) -> AsyncIterator[dict[int, Delta]]:
        while self._unread or self._num_unfinished:
            if self._unread:
                unread, self._unread = self._unread, {}
                yield {index: add_deltas(deltas) for index, deltas in unread.items()}
            elif self._failure is not None:
                raise EngineDeadError(self._failure)
            else:
                self._arrived.clear()
                await self._arrived.wait()


def _deliver(deltas: list[tuple[Mailbox, int, Delta]]) -> None:
    for mailbox, index, delta in deltas:
        mailbox.put(index, delta)


def _call_in(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
        loop.call_soon_threadsafe(callback)


def require_room(num_sequences: int, *, queued: int, most: int) -> None:
    """Raises OverloadedError if a call does not fit the queue. An empty queue takes any call."""
    if queued and queued + num_sequences > most:
        raise OverloadedError(f"the queue of {most} sequences is full")


class LocalEngineClient:
    """An `EngineClient` over an engine in this process."""

    def __init__(
        self, engine: Engine, *, max_queued_seqs: int, thread: EngineThread | None = None
    ) -> None:
        self._engine = engine
        self._max_queued_seqs = max_queued_seqs
        # Someone waits for each token of a reply, whereas embedding is mostly bulk work.
        self.time_share = 2 if engine.card.generates else 1
        self._stats = engine.stats()
        self._addresses: dict[int, tuple[Mailbox, int]] = {}
        self._outbox: dict[asyncio.AbstractEventLoop, list[tuple[Mailbox, int, Delta]]] = {}
        self._thread = thread or EngineThread()
        # The condition guards the next four, which other threads touch.
        self._changed = self._thread.changed
        self._commands: deque[Callable[[], None]] = deque()
        self._open: dict[Mailbox, int] = {}  # how many sequences each has left
        self._num_sequences = 0
        self._stopped_because: str | None = None
        self._thread.add(self)

    @property
    def healthy(self) -> bool:
        return self._stopped_because is None

    async def stats(self) -> EngineStats:
        return self._engine.with_disk_totals(self._stats)

    async def submit(self, requests: Sequence[Request]) -> Mailbox:
        submitted_at = time.monotonic()
        compiled = await self._engine.grammars.compile_all(requests)
        prepare = partial(self._engine.intake.sequences, requests, compiled, submitted_at)
        sequences = (
            prepare() if len(requests) <= _FEW_REQUESTS else await asyncio.to_thread(prepare)
        )
        mailbox = Mailbox(len(requests), self._ask_to_cancel)
        with self._changed:
            if self._stopped_because is not None:
                raise EngineDeadError(self._stopped_because)
            require_room(len(requests), queued=self._num_sequences, most=self._max_queued_seqs)
            if requests:
                self._num_sequences += len(requests)
                self._open[mailbox] = len(requests)
                self._commands.append(partial(self._add, mailbox, sequences))
                self._changed.notify_all()
        return mailbox

    def close(self) -> None:
        """Stops the engine and waits for it. Callers that still wait get an EngineDeadError."""
        self._stop(_SHUT_DOWN)
        self._thread.wait_for_exit(self)
        self._engine.flush()

    def _stop(self, reason: str) -> None:
        with self._changed:
            self._stopped_because = self._stopped_because or reason
            self._changed.notify_all()

    def _ask_to_cancel(self, mailbox: Mailbox) -> None:
        with self._changed:
            self._commands.append(partial(self._cancel, mailbox))
            self._changed.notify_all()

    # The rest is for the engine thread.

    @property
    def has_work(self) -> bool:
        return bool(self._commands) or self._engine.busy or not self.healthy

    def run_commands(self) -> bool:
        """Starts and cancels sequences. Returns False once the engine has stopped for good."""
        if self._commands and self.healthy:
            with self._sending():
                for _ in range(len(self._commands)):
                    self._commands.popleft()()
        if self.healthy:
            return True
        if self._stopped_because == _SHUT_DOWN:
            with self._sending():
                self._engine.cancel_all()
        for mailbox in self._open:
            _call_in(mailbox.loop, partial(mailbox.fail, str(self._stopped_because)))
        return False

    def step(self) -> bool:
        """Runs one step and sends its deltas. Returns False if there was nothing to do."""
        if not self._engine.busy:
            return False
        with self._sending():
            for number, delta in self._engine.step().items():
                self._route(number, delta)
        return not self._engine.is_stalled

    def _add(self, mailbox: Mailbox, sequences: list[SequenceState | Exception]) -> None:
        for index, sequence in enumerate(sequences):
            if isinstance(sequence, Exception):
                logger.error("A request could not start", exc_info=sequence)
                self._post(mailbox, index, Delta(finish=Finish.ERROR, error=str(sequence)))
            else:
                self._engine.enqueue(sequence)
                mailbox.numbers.append(sequence.number)
                self._addresses[sequence.number] = (mailbox, index)

    def _cancel(self, mailbox: Mailbox) -> None:
        while mailbox.numbers:
            number = mailbox.numbers.pop()
            if (delta := self._engine.cancel(number)) is not None:
                self._route(number, delta)

    def _route(self, number: int, delta: Delta) -> None:
        self._post(*self._addresses[number], delta)
        if delta.finish is not None:
            del self._addresses[number]

    def _post(self, mailbox: Mailbox, index: int, delta: Delta) -> None:
        self._outbox.setdefault(mailbox.loop, []).append((mailbox, index, delta))
        if delta.finish is not None:
            with self._changed:
                self._num_sequences -= 1
                self._open[mailbox] -= 1
                if not self._open[mailbox]:
                    del self._open[mailbox]

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """Sends the deltas posted inside the block, waking each event loop once.

        An exception in the block stops the engine.
        """
        try:
            yield
        except BaseException as error:
            logger.exception("The engine has failed")
            self._stop(f"the engine has failed with {type(error).__name__}")
        self._stats = self._engine.stats()
        while self._outbox:
            loop, deltas = self._outbox.popitem()
            _call_in(loop, partial(_deliver, deltas))

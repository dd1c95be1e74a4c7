"""An `EngineClient` over replicas. It has its own thread, so a slow reader delays no one."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from truetoken.cluster.dispatch import Dispatcher, Timeouts
from truetoken.cluster.protocol import Link
from truetoken.config import EngineConfig
from truetoken.engine.client import Mailbox
from truetoken.errors import EngineDeadError
from truetoken.grammar.compiler import GrammarCompiler
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import EngineStats, Request

T = TypeVar("T")

_SHUT_DOWN = "the engine was shut down"


class ClusterClient:
    """An `EngineClient` that spreads calls over replicas. Any event loop may use it."""

    def __init__(
        self,
        links: Sequence[Link],
        config: EngineConfig,
        tokenizer: Tokenizer,
        timeouts: Timeouts | None = None,
    ) -> None:
        """Returns once every replica is up. Raises LoadError."""
        self._dispatcher = Dispatcher(links, config, timeouts or Timeouts())
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()  # nothing is handed to the loop once it is closing
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="truetoken-cluster", daemon=True)
        self._thread.start()
        try:
            self.card = self._dispatcher.ready.result()
        except BaseException:
            self.close()
            raise
        self._grammars = GrammarCompiler(tokenizer, self.card)

    @property
    def healthy(self) -> bool:
        """Whether calls are taken. That holds while replicas restart: requests then wait."""
        return self._dispatcher.stopped_because is None

    async def stats(self) -> EngineStats:
        try:
            return await self._ask(self._dispatcher.stats)
        except EngineDeadError:
            return self._dispatcher.stats()

    async def submit(self, requests: Sequence[Request]) -> Mailbox:
        submitted_at = time.monotonic()
        await self._grammars.compile_all(requests)  # a bad one is refused before any replica has it
        mailbox = Mailbox(len(requests), self._cancel)
        try:
            await self._ask(partial(self._dispatcher.accept, mailbox, requests, submitted_at))
        except asyncio.CancelledError:
            mailbox.cancel()
            raise
        return mailbox

    def close(self) -> None:
        """Stops the client and waits for its thread. Waiting callers get an EngineDeadError."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _cancel(self, mailbox: Mailbox) -> None:
        with contextlib.suppress(EngineDeadError):
            self._hand_over(partial(self._dispatcher.cancel, mailbox))

    async def _ask(self, question: Callable[[], T]) -> T:
        answer: Future[T] = Future()

        def work() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(question())
                except Exception as error:
                    answer.set_exception(error)

        self._hand_over(work)
        return await asyncio.wrap_future(answer)

    def _hand_over(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._closed:
                raise EngineDeadError(_SHUT_DOWN)
            self._loop.call_soon_threadsafe(work)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._dispatch_until_closed())

    async def _dispatch_until_closed(self) -> None:
        dispatching = asyncio.create_task(self._dispatcher.run())
        await self._closing.wait()
        self._dispatcher.stop(_SHUT_DOWN)
        dispatching.cancel()

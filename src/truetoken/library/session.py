"""A loaded model with an event loop of its own, so that any thread can wait for a call."""

import asyncio
import concurrent.futures
import contextlib
import copy
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from dataclasses import replace
from typing import Any, TypeVar, cast

from truetoken.backends.adapters import Adapters
from truetoken.config import EngineConfig
from truetoken.errors import EngineDeadError, LoadError
from truetoken.loading import load
from truetoken.service import Call, Choice, Limits, Options, PromptInput, Service, ServiceConfig

T = TypeVar("T")

_THREAD_PREFIX = "truetoken-"
_POLL_S = 0.1  # a wait with no timeout misses a notebook's interrupt
# A server's limits keep its clients from harming each other. Here there is one, who paces itself.
_NO_LIMITS = Limits(
    max_prompts=sys.maxsize,
    max_prompt_chars=sys.maxsize,
    max_choices=2**20,
    max_sequences=sys.maxsize,
    max_logprobs=None,
    max_reply_entries=sys.maxsize,
)


class Session:
    """Must be closed. Nothing in it refers to its owner, so the owner's finalizer may do that."""

    def __init__(self, engine: EngineConfig, config: ServiceConfig) -> None:
        with contextlib.ExitStack() as on_failure:
            model = load(replace(engine, max_queued_seqs=sys.maxsize))
            on_failure.callback(model.close)
            config = replace(config, limits=_NO_LIMITS)
            self._service: Service | None = Service(
                model.card, model.tokenizer, model.engine, config
            )
            self._adapters: Adapters | None = model.adapters
            self._base: Session | None = None  # of an adapter's session
            self._pid = os.getpid()
            self._lock = threading.RLock()  # orders every submission before the loop's stop
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._serve, args=[model.close], name=f"{_THREAD_PREFIX}library", daemon=True
            )
            self._thread.start()
            on_failure.pop_all()

    @property
    def service(self) -> Service:
        if os.getpid() != self._pid:
            raise EngineDeadError("a model does not survive a fork; load it in the new process")
        if (service := self._service) is None or (self._base and not self._base._service):
            raise _closed()
        return service

    def with_adapter(self, path: str) -> "Session":
        """It runs on this session's loop and engine, and ends with it at the latest."""
        service, adapters = self.service, self._adapters
        if adapters is None:
            raise LoadError(f"{service.card.name} is an adapter too; call its base's with_adapter")
        adapted = copy.copy(self)
        adapted._service = service.with_adapter(adapters.load(path, path))
        adapted._base, adapted._adapters = self, None
        return adapted

    def run(
        self,
        work: Callable[[Service], Coroutine[Any, Any, T]],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> T:
        """Blocks until `work` is done. Whatever ends the wait, as Ctrl-C does, cancels it."""
        future = None
        try:
            with self._lock:
                future = asyncio.run_coroutine_threadsafe(work(self.service), self._loop)
            while not future.done():
                while_waiting()
                with contextlib.suppress(TimeoutError):
                    future.exception(_POLL_S)
            return future.result()
        except concurrent.futures.CancelledError:
            raise _closed() from None
        finally:
            if future is not None:
                future.cancel()
            del future  # it may hold the exception, whose traceback holds this frame

    def stream(
        self, source: PromptInput, options: Options, fallback: Options, warnings: list[str]
    ) -> Generator[Choice, None, None]:
        """Starts at once. Closing the generator, or dropping it, frees the sequence."""
        parts = self._parts(source, options, fallback, warnings)
        next(parts)
        return cast("Generator[Choice, None, None]", parts)

    def close(self) -> None:
        """Whoever still waits gets an EngineDeadError. Safe to call again, from any thread."""
        if os.getpid() != self._pid:
            return
        if self._base:
            self._service = None
            return
        with self._lock:
            if self._service is not None:
                self._service = self._adapters = None  # lets go of the weights
                self._loop.call_soon_threadsafe(self._loop.stop)
        # The garbage collector may call this on one of the threads that the loop waits for.
        if not threading.current_thread().name.startswith(_THREAD_PREFIX):
            self._thread.join()

    def _parts(
        self, source: PromptInput, options: Options, fallback: Options, warnings: list[str]
    ) -> Generator[Choice | None, None, None]:
        """Yields None once the call has started: only a started generator runs its `finally`."""
        calls: list[Call] = []

        async def start(service: Service) -> AsyncIterator[list[Choice]]:
            calls.append(await service.start([source], options, fallback))
            warnings.extend(calls[0].prepared.warnings)
            return aiter(calls[0])

        async def read(_: Service) -> list[Choice] | None:
            return await anext(reader, None)

        def cancel() -> None:
            for call in calls:
                call.cancel()

        try:
            reader = self.run(start)
            yield None
            while (parts := self.run(read)) is not None:
                yield from parts
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the engine with it
                self._loop.call_soon_threadsafe(cancel)

    def _serve(self, close_model: Callable[[], None]) -> None:
        loop = self._loop
        workers = concurrent.futures.ThreadPoolExecutor(
            thread_name_prefix=f"{_THREAD_PREFIX}prepare"
        )
        loop.set_default_executor(workers)
        try:
            loop.run_forever()
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            close_model()
            workers.shutdown(cancel_futures=True)
            loop.close()


def _closed() -> EngineDeadError:
    return EngineDeadError("the model has been closed")

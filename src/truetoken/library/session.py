"""A loaded model with an event loop of its own, so that any thread can wait for a call."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from truetoken.backends.adapters import Adapters
from truetoken.cards import LoadedAdapter
from truetoken.cluster import load_models
from truetoken.config import ClusterConfig, EngineConfig
from truetoken.errors import EngineDeadError, LoadError, setting
from truetoken.measure.ordered import CAPACITY
from truetoken.service import Limits, Service, ServiceConfig

T = TypeVar("T")

_THREAD_PREFIX = "truetoken-"
_POLL_S = 0.1  # a wait with no timeout misses a notebook's interrupt
# A server's limits keep its clients from harming each other. Here there is one, who paces itself.
_NO_LIMITS = Limits(
    max_prompts=sys.maxsize,
    max_prompt_chars=sys.maxsize,
    max_images=sys.maxsize,
    max_image_bytes=2**30,
    max_image_pixels=2**28,  # above any camera's, since a damaged header may claim anything
    max_choices=2**20,
    max_sequences=sys.maxsize,
    max_logprobs=None,
    max_reply_entries=sys.maxsize,
)
_IN_THIS_PROCESS = ClusterConfig()


class Session:
    """An engine and its loop, until `close`. Nothing in it refers to its owner, so the owner's
    finalizer may close it.
    """

    def __init__(
        self, engine: EngineConfig, config: ServiceConfig, cluster: ClusterConfig = _IN_THIS_PROCESS
    ) -> None:
        with contextlib.ExitStack() as on_failure:
            [model] = load_models([replace(engine, max_queued_seqs=sys.maxsize)], cluster)
            on_failure.callback(model.close)
            config = replace(config, limits=_NO_LIMITS)
            # The model's own is under None, and each adapter's under a key that its user holds.
            self._services: dict[object, Service] = {
                None: Service(model.card, model.tokenizer, model.engine, config)
            }
            self._adapters: Adapters | None = model.adapters
            self.capacity = CAPACITY * (cluster.replicas or 1)
            self._pid = os.getpid()
            self._lock = threading.RLock()  # orders every submission before the loop's stop
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._serve, args=[model.close], name=f"{_THREAD_PREFIX}library", daemon=True
            )
            self._thread.start()
            on_failure.pop_all()

    def service(self, adapter: object = None) -> Service:
        """The model's, or that of the adapter with this key. Raises EngineDeadError once closed."""
        if os.getpid() != self._pid:
            raise EngineDeadError("a model does not survive a fork; load it in the new process")
        if (service := self._services.get(adapter)) is None:
            raise _closed()
        return service

    def add_adapter(self, path: str) -> object:
        """Loads an adapter, and returns its key."""
        service, key = self.service(), object()
        if self._adapters is None:
            raise LoadError(f"with_adapter does not work with {setting('replicas')}")
        adapter: LoadedAdapter = self._adapters.load(path, path)
        self._services[key] = service.with_adapter(adapter)
        return key

    def remove_adapter(self, key: object) -> None:
        self._services.pop(key, None)

    def run(self, work: Coroutine[Any, Any, T], /) -> T:
        """Blocks until `work` is done. Whatever ends the wait, as Ctrl-C does, cancels it."""
        # Ctrl-C may strike at any point, even while the loop is being woken. So whichever thread
        # takes `work` out of the list owns it, and the future exists before the loop hears of it.
        unstarted, future = [work], concurrent.futures.Future[T]()
        try:
            with self._lock:
                self.service()
                self._loop.call_soon_threadsafe(self._start, unstarted, future)
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(_POLL_S)
            return future.result()
        except concurrent.futures.CancelledError:
            raise _closed() from None
        finally:
            future.cancel()
            with contextlib.suppress(IndexError):
                unstarted.pop().close()
            del future  # it may hold the exception, whose traceback holds this frame

    def longest_prefill(self) -> tuple[int, int]:
        """How many tokens of the longest prompt being read are done, and how many it has."""
        try:
            stats = self.run(self.service().stats())
        except EngineDeadError:
            return 0, 0
        return stats.longest_prefill_done, stats.longest_prefill_total

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Has the loop call this, and does not wait. Any thread may ask, the loop's own too."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, and the engine with it
            self._loop.call_soon_threadsafe(callback)

    def close(self) -> None:
        """Whoever still waits gets an EngineDeadError. Safe to call again, from any thread."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._services:
                self._services, self._adapters = {}, None  # lets go of the weights
                self._loop.call_soon_threadsafe(self._loop.stop)
        # The garbage collector may call this on one of the threads that the loop waits for.
        if not threading.current_thread().name.startswith(_THREAD_PREFIX):
            self._thread.join()

    def _start(
        self, unstarted: list[Coroutine[Any, Any, T]], future: concurrent.futures.Future[T]
    ) -> None:
        """Runs the work as a task that settles `future`, and that is cancelled along with it."""
        try:
            task = self._loop.create_task(unstarted.pop())
        except IndexError:
            return

        def cancel(_: object) -> None:
            if not task.done():
                self._loop.call_soon_threadsafe(task.cancel)

        task.add_done_callback(partial(_settle, future))
        future.add_done_callback(cancel)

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


def _settle(future: concurrent.futures.Future[T], task: asyncio.Task[T]) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # the caller has left
        if task.cancelled():
            future.cancel()
        elif (error := task.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(task.result())


def _closed() -> EngineDeadError:
    return EngineDeadError("the model has been closed")

"""Decides which models are in memory. It all runs on one event loop.

Models are loaded one at a time, in the order of their first requests. Where room is short, idle
models leave, the least recently used first. If all are busy, one takes no new requests, and leaves
once its running ones end. So a wait is bounded by the requests that came before it.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from truetoken.service import Service


class Loaded(NamedTuple):
    service: Service
    num_bytes: int  # of the budget
    unload: Callable[[], Awaitable[None]]  # its memory is free once this is done


MakeRoom = Callable[[int], Awaitable[None]]
"""Returns once the budget has so many bytes for the model that is loading."""

Load = Callable[[MakeRoom], Awaitable[Loaded]]


@dataclass(eq=False)
class Slot:
    """A model in memory."""

    name: str
    service: Service | None  # None once it is leaving
    num_bytes: int
    unload: Callable[[], Awaitable[None]]
    keep_alive_s: float
    leases: dict["Lease", float] = field(default_factory=dict)  # with when each began, in order
    last_used: float = field(default_factory=monotonic)
    is_draining: bool = False
    timer: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float:
        idle_s = 0 if self.leases else monotonic() - self.last_used
        return max(0.0, self.keep_alive_s - idle_s)


@dataclass(eq=False)
class Lease:
    """One request's claim on a model, from when it starts to wait."""

    name: str
    load: Load
    keep_alive_s: float | None
    granted: asyncio.Future[Service] | None


class NobodyWaitsError(Exception):
    """The requests for a model left before there was room for it."""


class Residency:
    def __init__(self, budget_bytes: int, max_models: int | None, keep_alive_s: float) -> None:
        self._budget, self._max_models = budget_bytes, max_models or math.inf
        self._keep_alive_s = keep_alive_s
        self._slots: dict[str, Slot] = {}
        self._waiting: dict[str, list[Lease]] = {}  # in the order in which they are loaded
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_loading = False

    def __iter__(self) -> Iterator[Slot]:
        return iter([slot for slot in self._slots.values() if slot.service])

    def acquire(self, name: str, load: Load, keep_alive_s: float | None) -> Lease:
        """Queues a request for the model. The lease must be released, granted or not."""
        lease = Lease(name, load, keep_alive_s, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(name, []).append(lease)
        self._grant()
        if self._waiting and not self._is_loading:
            self._is_loading = True
            self._start(self._load_in_turn())
        return lease

    def release(self, lease: Lease) -> None:
        lease.granted = None  # it refers to the model
        if lease in (waiting := self._waiting.get(lease.name, [])):
            waiting.remove(lease)
            if not waiting:
                del self._waiting[lease.name]
        elif (slot := self._slots.get(lease.name)) and lease in slot.leases:
            del slot.leases[lease]
            slot.last_used = monotonic()
            self._set_timer(slot)
        self._changed.set()

    def expire(self, name: str) -> None:
        """Has the model leave as soon as it is idle."""
        if slot := self._slots.get(name):
            slot.keep_alive_s = 0
            self._set_timer(slot)

    def _grant(self) -> None:
        for name in self._waiting.keys() & self._slots.keys():
            slot = self._slots[name]
            if slot.service and not slot.is_draining:
                for lease in self._waiting.pop(name):
                    slot.leases[lease] = monotonic()
                    if lease.keep_alive_s is not None:
                        slot.keep_alive_s = lease.keep_alive_s
                    if lease.granted and not lease.granted.done():
                        lease.granted.set_result(slot.service)
                self._set_timer(slot)

    async def _load_in_turn(self) -> None:
        try:
            while self._waiting:
                await self._load_first()
        finally:
            self._is_loading = False

    async def _load_first(self) -> None:
        name, (first, *_) = next(iter(self._waiting.items()))
        if name in self._slots:  # it is still leaving, and its prompts may not be saved yet
            return await self._next_change()
        try:
            loaded = await first.load(lambda num_bytes: self._make_room(name, num_bytes))
        except NobodyWaitsError:
            return None
        except Exception as error:
            error.__traceback__ = error.__context__ = None  # their frames would keep its weights
            for lease in self._waiting.pop(name, ()):
                if lease.granted and not lease.granted.done():
                    lease.granted.set_exception(error)
            return None
        slot = self._slots[name] = Slot(name, *loaded, self._keep_alive_s)
        self._grant()
        return self._set_timer(slot)

    async def _make_room(self, name: str, num_bytes: int) -> None:
        def lacks_room(slots: list[Slot]) -> bool:
            taken = sum(slot.num_bytes for slot in slots)
            return len(slots) >= self._max_models or taken + num_bytes > self._budget

        try:
            while self._slots and lacks_room([*self._slots.values()]):
                if name not in self._waiting:
                    raise NobodyWaitsError
                if not ((staying := [*self]) and lacks_room(staying)):
                    await self._next_change()
                elif idle := [slot for slot in staying if not slot.leases]:
                    self._evict(min(idle, key=lambda s: (s.keep_alive_s == math.inf, s.last_used)))
                else:
                    if not any(slot.is_draining for slot in staying):
                        # A request that has run for long is likely to go on for long.
                        max(staying, key=lambda s: next(iter(s.leases.values()))).is_draining = True
                    await self._next_change()
        finally:
            for slot in self:
                slot.is_draining = False
            self._grant()

    def _set_timer(self, slot: Slot) -> None:
        if slot.timer:
            slot.timer.cancel()
        if slot.service and not slot.leases and slot.keep_alive_s < math.inf:
            loop = asyncio.get_running_loop()
            slot.timer = loop.call_later(slot.seconds_left, self._evict, slot)

    def _evict(self, slot: Slot) -> None:
        async def unload() -> None:
            try:
                await slot.unload()
            finally:
                del self._slots[slot.name]
                self._changed.set()

        slot.service = None
        self._set_timer(slot)
        self._start(unload())

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=Context()))  # of no request
        task.add_done_callback(self._tasks.discard)

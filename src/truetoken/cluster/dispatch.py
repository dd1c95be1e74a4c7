"""Places sequences on replicas, and places them again when a replica is lost."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import NamedTuple, NoReturn

from truetoken.cards import ModelCard
from truetoken.cluster.protocol import Cancel, Link, Start
from truetoken.cluster.replay import Delivered
from truetoken.cluster.replica_client import ReplicaClient, add_stats
from truetoken.cluster.routing import ReplicaRouter
from truetoken.config import EngineConfig
from truetoken.engine.client import Mailbox, require_room
from truetoken.errors import EngineDeadError, LoadError
from truetoken.types import Delta, EngineStats, Finish, Request

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3  # a request that kills its replica must not go on to kill them all
_TICK_S = 0.1


class Timeouts(NamedTuple):
    silence_s: float = 30.0  # after this, a replica that does not answer counts as lost
    outage_s: float = 300.0  # after this, a cluster with no replica counts as dead


@dataclass(eq=False)
class _Call:
    mailbox: Mailbox
    replies: dict[int, Delivered]  # the unfinished ones, by index of request
    part_ids: set[int] = field(default_factory=set)


@dataclass
class _Part:
    """The sequences of one call on one replica."""

    call: _Call
    replica: ReplicaClient
    indexes: list[int]  # of the call's requests, in the order that the replica knows them
    num_unfinished: int


class Dispatcher:
    """Assigns calls to replicas, on one event loop. Mailboxes belong to their readers' loops."""

    def __init__(self, links: Sequence[Link], config: EngineConfig, timeouts: Timeouts) -> None:
        self.ready: Future[ModelCard] = Future()  # done once every replica is up
        self.stopped_because: str | None = None
        self._config = config
        self._outage_s = timeouts.outage_s
        self._replicas = [
            ReplicaClient(number, link, self, silence_s=timeouts.silence_s)
            for number, link in enumerate(links)
        ]
        self._card: ModelCard | None = None
        self._router = ReplicaRouter(max_lead=config.max_num_seqs)
        self._calls: dict[Mailbox, _Call] = {}
        self._parts: dict[int, _Part] = {}
        self._unplaced: list[tuple[_Call, list[int]]] = []  # only while no replica is up
        self._loads: Counter[int] = Counter()
        self._num_sequences = 0
        self._part_ids = itertools.count()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_deadlines())
                for replica in self._replicas:
                    tasks.create_task(replica.run())
        except Exception:
            logger.exception("The dispatcher has failed")
            self.stop("the dispatcher has failed")

    def stats(self) -> EngineStats:
        unplaced = EngineStats(num_waiting=self._num_sequences - self._loads.total())
        return add_stats(unplaced, *(replica.stats() for replica in self._replicas))

    def accept(self, mailbox: Mailbox, requests: Sequence[Request], submitted_at: float) -> None:
        """Queues a whole call. The queue is limited here alone, so no replica refuses a part."""
        if self.stopped_because is not None:
            raise EngineDeadError(self.stopped_because)
        require_room(len(requests), queued=self._num_sequences, most=self._config.max_queued_seqs)
        if requests:
            replies = {index: Delivered(one, submitted_at) for index, one in enumerate(requests)}
            call = self._calls[mailbox] = _Call(mailbox, replies)
            self._num_sequences += len(replies)
            self._place(call, list(replies))

    def cancel(self, mailbox: Mailbox) -> None:
        if call := self._calls.get(mailbox):
            for part_id in list(call.part_ids):
                self._withdraw(part_id).replica.command(Cancel(part_id))
            self._end(call, list(call.replies), Finish.CANCELLED)

    def stop(self, reason: str) -> None:
        """Stops for good. Callers that still wait get an EngineDeadError."""
        reason = self.stopped_because = self.stopped_because or reason
        if not self.ready.done():
            self.ready.set_exception(LoadError(reason))
        for mailbox in self._calls:
            _call_reader(mailbox, mailbox.fail, reason)
        self._calls, self._parts, self._unplaced = {}, {}, []

    def check_card(self, card: ModelCard) -> None:
        """Raises LoadError if a replica differs from the others: all must give the same bits."""
        self._card = self._card or card
        for name in (each.name for each in fields(card)):
            ours, theirs = getattr(self._card, name), getattr(card, name)
            if ours != theirs:
                hint = "; set --max-model-len" if name == "context_len" else ""
                raise LoadError(f"the replicas differ in {name}: {ours} and {theirs}{hint}")

    def on_up(self) -> None:
        if not self.ready.done() and all(each.is_up for each in self._replicas):
            assert self._card is not None
            self.ready.set_result(self._card)
        unplaced, self._unplaced = self._unplaced, []
        for call, indexes in unplaced:
            self._place(call, indexes)

    def on_deltas(self, by_part: dict[int, dict[int, Delta]]) -> None:
        for part_id, deltas in by_part.items():
            if part := self._parts.get(part_id):
                self._pass_on(part_id, part, deltas)

    def on_down(self, replica: ReplicaClient) -> None:
        self._router.forget(replica.number)
        for part_id in [
            part_id for part_id, part in self._parts.items() if part.replica is replica
        ]:
            part = self._withdraw(part_id)
            call = part.call
            left = [index for index in part.indexes if index in call.replies]
            spent = [index for index in left if call.replies[index].num_attempts >= _MAX_ATTEMPTS]
            error = f"{_MAX_ATTEMPTS} replicas were lost while they ran this request"
            self._end(call, spent, Finish.ERROR, error)
            self._place(call, left)

    def on_refusal(self, replica: ReplicaClient) -> None:
        assert replica.refusal is not None
        if not self.ready.done():
            self.stop(replica.refusal)
        elif self.stopped_because is None:
            logger.error("Replica %d cannot serve: %s", replica.number, replica.refusal)
            if all(each.refusal for each in self._replicas):
                self.stop("no replica can serve the model any more")

    def _place(self, call: _Call, indexes: list[int]) -> None:
        loads = {each.number: self._loads[each.number] for each in self._replicas if each.is_up}
        if not loads:
            self._unplaced.append((call, indexes))
            return
        assert self._card is not None
        whole = self._card.is_encoder_decoder
        shares: defaultdict[int, list[int]] = defaultdict(list)
        for index in filter(call.replies.__contains__, indexes):
            number = self._router.choose(call.replies[index].request, loads, whole_prompt=whole)
            loads[number] += 1
            shares[number].append(index)
        now = time.monotonic()
        for number, share in shares.items():
            part_id, replica = next(self._part_ids), self._replicas[number]
            self._parts[part_id] = _Part(call, replica, share, len(share))
            self._loads[number] += len(share)
            call.part_ids.add(part_id)
            replica.command(Start(part_id, tuple(call.replies[i].attempt(now) for i in share)))

    def _pass_on(self, part_id: int, part: _Part, deltas: dict[int, Delta]) -> None:
        fresh = {}
        for position, delta in deltas.items():
            index = part.indexes[position]
            reply = part.call.replies.get(index)
            if reply and (new := reply.accept(delta)) is not None:
                fresh[index] = new
            if delta.finish is not None:
                part.num_unfinished -= 1
                self._loads[part.replica.number] -= 1
        if not part.num_unfinished:
            self._withdraw(part_id)
        self._deliver(part.call, fresh)

    def _withdraw(self, part_id: int) -> _Part:
        part = self._parts.pop(part_id)
        part.call.part_ids.remove(part_id)
        self._loads[part.replica.number] -= part.num_unfinished
        return part

    def _end(
        self, call: _Call, indexes: list[int], finish: Finish, error: str | None = None
    ) -> None:
        self._deliver(call, dict.fromkeys(indexes, Delta(finish=finish, error=error)))

    def _deliver(self, call: _Call, deltas: dict[int, Delta]) -> None:
        if not deltas:
            return
        for index, delta in deltas.items():
            if delta.finish is not None:
                del call.replies[index]
                self._num_sequences -= 1
        if not call.replies:
            del self._calls[call.mailbox]
            for part_id in list(call.part_ids):  # a replay that diverged is still running
                self._withdraw(part_id).replica.command(Cancel(part_id))
        _call_reader(call.mailbox, _put_all, call.mailbox, deltas)

    async def _watch_deadlines(self) -> NoReturn:
        """Watches the deadlines that no engine can, because none is up."""
        last_served = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            if self.ready.done() and any(replica.is_up for replica in self._replicas):
                last_served = now
            elif now - last_served > self._outage_s:
                self.stop(f"the replicas have not come up in {self._outage_s:g} s")
            self._unplaced = [entry for entry in self._unplaced if entry[0].replies]
            for call, _ in self._unplaced:
                overdue = [index for index, reply in call.replies.items() if reply.is_overdue(now)]
                self._end(call, overdue, Finish.TIME_LIMIT)


def _put_all(mailbox: Mailbox, deltas: dict[int, Delta]) -> None:
    for index, delta in deltas.items():
        mailbox.put(index, delta)


def _call_reader(mailbox: Mailbox, callback: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # the reader's loop has closed
        mailbox.loop.call_soon_threadsafe(callback, *arguments)

"""The ingress's side of the link: keeps a session with one replica, and says when it is lost."""

import asyncio
import logging
from dataclasses import fields, replace
from typing import NoReturn, Protocol

from truetoken.cards import ModelCard
from truetoken.cluster.protocol import Hello, Link, ReplicaCommand, ReplicaReport
from truetoken.errors import EngineDeadError, LoadError
from truetoken.types import GAUGES, Delta, EngineStats

logger = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 2.0


def add_stats(*parts: EngineStats) -> EngineStats:
    names = [field.name for field in fields(EngineStats)]
    return EngineStats(**{name: sum(getattr(part, name) for part in parts) for name in names})


class Listener(Protocol):
    def check_card(self, card: ModelCard) -> None:
        """Raises LoadError if a replica with this card must not serve."""

    def on_up(self) -> None: ...

    def on_deltas(self, deltas: dict[int, dict[int, Delta]]) -> None: ...

    def on_down(self, replica: "ReplicaClient") -> None: ...

    def on_refusal(self, replica: "ReplicaClient") -> None: ...


class ReplicaClient:
    """One place in the cluster, held by a replica and then by each of its successors."""

    def __init__(self, number: int, link: Link, listener: Listener, *, silence_s: float) -> None:
        self.number = number
        self.is_up = False
        self.refusal: str | None = None  # why the replica that is there cannot serve
        self._link = link
        self._listener = listener
        self._silence_s = silence_s
        self._commands: asyncio.Queue[ReplicaCommand] = asyncio.Queue()
        self._engine_id: str | None = None
        self._stats = EngineStats()
        self._earlier_stats = EngineStats()  # of dead engines, so that no total ever falls

    def stats(self) -> EngineStats:
        return add_stats(self._earlier_stats, self._stats)

    def command(self, command: ReplicaCommand) -> None:
        self._commands.put_nowait(command)

    async def run(self) -> NoReturn:
        while True:
            hello = await self._connect()
            try:
                async with asyncio.TaskGroup() as tasks:
                    for work in (self._watch, self._send, self._receive):
                        tasks.create_task(work(hello.session))
            except ExceptionGroup as failures:
                logger.warning("Replica %d is lost: %s", self.number, self._cause(failures))
            self.is_up, self._commands = False, asyncio.Queue()
            self._stats = replace(self._stats, **dict.fromkeys(GAUGES, 0))
            self._listener.on_down(self)

    async def _connect(self) -> Hello:
        pause_s = _FIRST_RETRY_S
        while True:
            try:
                async with asyncio.timeout(self._silence_s):
                    hello = await self._link.open()
                self._listener.check_card(hello.card)
                break
            except LoadError as error:
                if self.refusal != str(error):
                    self.refusal = str(error)
                    self._listener.on_refusal(self)
            except Exception as error:
                logger.debug("Replica %d does not answer yet: %r", self.number, error)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LAST_RETRY_S)
        if hello.engine_id != self._engine_id:
            self._earlier_stats = self.stats()
        self._engine_id, self.refusal = hello.engine_id, None
        self._read(hello.report)
        logger.info("Replica %d is up", self.number)
        self.is_up = True
        self._listener.on_up()
        return hello

    async def _watch(self, session: str) -> NoReturn:
        await self._link.watch(session)
        raise EngineDeadError("it ended the session")

    async def _send(self, session: str) -> NoReturn:
        """Sends one message at a time, so that a cancellation never overtakes its start."""
        while True:
            commands = [await self._commands.get()]
            commands += [self._commands.get_nowait() for _ in range(self._commands.qsize())]
            async with asyncio.timeout(self._silence_s):
                await self._link.send(session, commands)

    async def _receive(self, session: str) -> NoReturn:
        while True:
            async with asyncio.timeout(self._silence_s):
                report = await self._link.poll(session)
            self._read(report)

    def _read(self, report: ReplicaReport) -> None:
        self._stats = report.stats
        for level, text in report.logs:
            logger.log(level, "Replica %d: %s", self.number, text)
        self._listener.on_deltas(report.deltas)

    def _cause(self, failures: ExceptionGroup[Exception]) -> str:
        error = failures.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"it has not answered for {self._silence_s:g} s"
        return str(error) if isinstance(error, EngineDeadError) else repr(error)

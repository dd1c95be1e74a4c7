"""A replica's side of the link: runs commands on an engine, and collects its deltas."""

import asyncio
import contextlib
import logging
import secrets
from collections import defaultdict, deque
from collections.abc import Sequence

from truetoken.cards import ModelCard
from truetoken.cluster.protocol import Hello, ReplicaCommand, ReplicaReport, Start
from truetoken.errors import EngineDeadError
from truetoken.types import Delta, EngineClient, Generation, add_deltas

_HEARTBEAT_S = 1.0
_MAX_LOG_LINES = 256


class LogBuffer(logging.Handler):
    """Keeps a replica's latest log lines, so that they appear in the server's own log."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[int, str]] = deque(maxlen=_MAX_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class _Session:
    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self.running: dict[int, tuple[Generation, asyncio.Task[None]]] = {}
        self.unread: defaultdict[int, dict[int, list[Delta]]] = defaultdict(dict)
        self.changed = asyncio.Event()
        self.ended = asyncio.Event()

    def start(self, part_id: int, generation: Generation) -> None:
        self.running[part_id] = generation, asyncio.create_task(self._gather(part_id, generation))

    def cancel(self, part_id: int) -> None:
        if part_id in self.running:
            self.running[part_id][0].cancel()

    def end(self) -> None:
        for part_id in self.running:
            self.cancel(part_id)
        self.ended.set()

    def take_deltas(self) -> dict[int, dict[int, Delta]]:
        unread, self.unread = self.unread, defaultdict(dict)
        self.changed.clear()
        return {
            part_id: {index: add_deltas(deltas) for index, deltas in by_index.items()}
            for part_id, by_index in unread.items()
        }

    async def _gather(self, part_id: int, generation: Generation) -> None:
        try:
            async for deltas in generation:
                for index, delta in deltas.items():
                    self.unread[part_id].setdefault(index, []).append(delta)
                self.changed.set()
        except EngineDeadError:
            self.changed.set()  # the poll that this wakes reports the death
        finally:
            del self.running[part_id]


class ReplicaServer:
    """A `Link` to the engine of this process. Only the ingress may limit the queue."""

    def __init__(self, card: ModelCard, engine: EngineClient, logs: LogBuffer) -> None:
        self._card = card
        self._engine = engine
        self._logs = logs
        self._engine_id = secrets.token_hex(8)
        self._session = _Session()

    def check_engine(self) -> None:
        if not self._engine.healthy:
            causes = [text for level, text in self._logs.take() if level >= logging.ERROR]
            raise EngineDeadError("\n".join(["its engine has stopped", *causes]))

    async def open(self) -> Hello:
        self.check_engine()
        self._session.end()
        self._session = _Session()
        return Hello(self._engine_id, self._session.name, self._card, await self._report({}))

    async def send(self, session: str, commands: Sequence[ReplicaCommand]) -> None:
        current = self._current(session)
        for command in commands:
            if isinstance(command, Start):
                current.start(command.part_id, await self._engine.submit(command.requests))
            else:
                current.cancel(command.part_id)

    async def poll(self, session: str) -> ReplicaReport:
        current = self._current(session)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                await current.changed.wait()
        self.check_engine()
        return await self._report(current.take_deltas())

    async def watch(self, session: str) -> None:
        await self._current(session).ended.wait()

    async def _report(self, deltas: dict[int, dict[int, Delta]]) -> ReplicaReport:
        return ReplicaReport(deltas, await self._engine.stats(), self._logs.take())

    def _current(self, session: str) -> _Session:
        self.check_engine()
        if session != self._session.name:
            raise EngineDeadError("it was restarted")
        return self._session

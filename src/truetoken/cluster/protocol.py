"""What the ingress and a replica say to each other. Every message is picklable."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from truetoken.cards import ModelCard
from truetoken.types import Delta, EngineStats, Request


class Start(NamedTuple):
    """Starts the part of one call that runs on this replica."""

    part_id: int
    requests: tuple[Request, ...]


class Cancel(NamedTuple):
    part_id: int


ReplicaCommand = Start | Cancel


class ReplicaReport(NamedTuple):
    """A replica's deltas and log lines since its last report, and its statistics."""

    deltas: dict[int, dict[int, Delta]]  # by part, then by index of request
    stats: EngineStats
    logs: list[tuple[int, str]]  # level and message


class Hello(NamedTuple):
    engine_id: str  # a restarted replica has another
    session: str
    card: ModelCard
    report: ReplicaReport


class Link(Protocol):
    """A way to one replica. Any failure ends the session, so no message is ever sent twice."""

    async def open(self) -> Hello:
        """Begins a session, and cancels the work of the one before. Raises LoadError."""

    async def send(self, session: str, commands: Sequence[ReplicaCommand]) -> None: ...

    async def poll(self, session: str) -> ReplicaReport:
        """Returns as soon as there are deltas, and within about a second if there are none."""

    async def watch(self, session: str) -> None:
        """Waits for as long as the session lasts, to notice at once if the replica dies.

        A call that is under way fails the moment its replica dies, whereas one made afterwards
        may wait for the successor. So this one is always under way.
        """

"""Recent turns of conversations, kept in memory so that a request can continue one by its id."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from truetoken.service.callers import Caller

# Each protocol has a store of its own.
CALLER_BYTES, STORE_BYTES = 64 * 2**20, 512 * 2**20
_LARGE_SHARE = 64  # a conversation is large if it takes more than one such part of a caller's room
_OBJECT_BYTES = 512  # Python's own, of a turn or an entry
NOT_STORED = "This turn is too large to be stored; send the whole conversation with the next one."


@dataclass(eq=False)
class _Conversation:
    """The entries that go back to one first turn."""

    num_bytes: int = 0
    names: dict[str, None] = field(default_factory=dict)  # least recently used first


@dataclass(eq=False)
class Turn:
    """What one request and its reply added. Later turns refer to it, and do not copy it."""

    data: bytes
    previous: "Turn | None"
    conversation: _Conversation
    history_bytes: int  # of this turn and those before it
    num_holders: int = 0  # its entry, and the turns that continue it

    def history(self) -> list[bytes]:
        """The data of each turn up to this one, from the first."""
        turn: Turn | None = self
        newest_first = []
        while turn:
            newest_first.append(turn.data)
            turn = turn.previous
        return newest_first[::-1]


class StoredTurn(NamedTuple):
    turn: Turn
    reply: bytes  # as it was sent


class TurnStore:
    """Stored turns by caller and id. Any thread may use it.

    Each caller has a fixed number of bytes, which no other caller's use affects.
    """

    def __init__(self, caller_bytes: int = CALLER_BYTES) -> None:
        self._caller_bytes = caller_bytes
        self._rooms: dict[str, _Room] = {}
        self._lock = threading.Lock()

    def put(
        self, caller: Caller, name: str, previous: Turn | None, data: bytes, reply: bytes = b""
    ) -> bool:
        """Stores a turn. Returns False if the turn, with its history, is too large to keep."""
        conversation = previous.conversation if previous else _Conversation()
        history_bytes = (previous.history_bytes if previous else 0) + _OBJECT_BYTES + len(data)
        entry = StoredTurn(Turn(data, previous, conversation, history_bytes), reply)
        with self._lock:
            return self._room(caller).put(name, entry)

    def get(self, caller: Caller, name: str) -> StoredTurn | None:
        with self._lock:
            return self._room(caller).use(name)

    def delete(self, caller: Caller, name: str) -> bool:
        with self._lock:
            return self._room(caller).remove(name)

    def _room(self, caller: Caller) -> "_Room":
        max_bytes = min(self._caller_bytes, STORE_BYTES // caller.num_callers)
        return self._rooms.setdefault(caller.name, _Room(max_bytes))


class _Room:
    """One caller's entries. The least recently used go first.

    Large conversations have half of the room among them, and so make room for each other.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._entries: dict[str, StoredTurn] = {}
        # Both least recently used first.
        self._conversations: dict[_Conversation, None] = {}
        self._large: dict[_Conversation, None] = {}

    def put(self, name: str, entry: StoredTurn) -> bool:
        if entry.turn.history_bytes + _OBJECT_BYTES + len(entry.reply) > self._max_bytes // 2:
            return False
        self._entries[name] = entry
        self._count(entry, +1)
        self.use(name)
        while sum(each.num_bytes for each in self._large) > self._max_bytes // 2:
            self.remove(next(iter(next(iter(self._large)).names)))
        while self._num_bytes > self._max_bytes:
            self.remove(next(iter(next(iter(self._conversations)).names)))
        return True

    def use(self, name: str) -> StoredTurn | None:
        if entry := self._entries.get(name):
            conversation = entry.turn.conversation
            conversation.names[name] = conversation.names.pop(name, None)
            self._conversations[conversation] = self._conversations.pop(conversation, None)
            if self._is_large(conversation):
                self._large[conversation] = self._large.pop(conversation, None)
        return entry

    def remove(self, name: str) -> bool:
        if (entry := self._entries.pop(name, None)) is None:
            return False
        conversation = entry.turn.conversation
        self._count(entry, -1)
        del conversation.names[name]
        if not conversation.names:
            del self._conversations[conversation]
        if not self._is_large(conversation):
            self._large.pop(conversation, None)
        return True

    def _is_large(self, conversation: _Conversation) -> bool:
        return conversation.num_bytes > self._max_bytes // _LARGE_SHARE

    def _count(self, entry: StoredTurn, sign: int) -> None:
        """Adds or takes away an entry, and each turn that nothing else holds."""
        turn: Turn | None = entry.turn
        num_bytes = _OBJECT_BYTES + len(entry.reply)
        while turn:
            was_held = turn.num_holders > 0
            turn.num_holders += sign
            if was_held and turn.num_holders:
                break
            num_bytes += _OBJECT_BYTES + len(turn.data)
            turn = turn.previous
        entry.turn.conversation.num_bytes += sign * num_bytes
        self._num_bytes += sign * num_bytes

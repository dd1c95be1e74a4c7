"""Recent conversations, kept in memory so that a request can continue one by its id."""

import json
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetoken.service import Message

MAX_BYTES = 64 * 2**20  # of one store; each protocol has its own
_ENTRY_BYTES, _MESSAGE_BYTES = 1024, 512  # Python's own objects
_PARSED_PER_CHARACTER = 16  # JSON as Python's objects, over its text


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]  # all of its history, so that it outlives earlier entries
    tools: Sequence[Mapping[str, Any]] = ()
    reply: bytes = b""  # as it was sent

    def num_bytes(self) -> int:
        calls = [call for message in self.messages for call in message.tool_calls]
        texts = [text for call in calls for text in (call.id, call.name, call.arguments)]
        texts += (text for m in self.messages for text in (m.content, m.reasoning, m.tool_call_id))
        objects = _ENTRY_BYTES + _MESSAGE_BYTES * (len(self.messages) + len(calls))
        tools = _PARSED_PER_CHARACTER * len(json.dumps(self.tools))
        return objects + tools + len(self.reply) + sum(map(sys.getsizeof, texts))


class Store:
    """Each caller sees only its own entries. Any thread may use it.

    Room is made at the cost of the caller that holds the most, least recently used first.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[str, dict[str, tuple[Conversation, int]]] = {}
        self._num_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, caller: str, name: str, conversation: Conversation) -> None:
        if (size := conversation.num_bytes()) > self._max_bytes:
            return
        with self._lock:
            while self._num_bytes.total() + size > self._max_bytes:
                largest = max(self._num_bytes, key=self._num_bytes.__getitem__)
                self._remove(largest, next(iter(self._entries[largest])))
            self._entries.setdefault(caller, {})[name] = conversation, size
            self._num_bytes[caller] += size

    def get(self, caller: str, name: str) -> Conversation | None:
        with self._lock:
            entries = self._entries.get(caller, {})
            if name not in entries:
                return None
            entries[name] = entries.pop(name)
            return entries[name][0]

    def delete(self, caller: str, name: str) -> bool:
        with self._lock:
            if is_there := name in self._entries.get(caller, {}):
                self._remove(caller, name)
            return is_there

    def _remove(self, caller: str, name: str) -> None:
        self._num_bytes[caller] -= self._entries[caller].pop(name)[1]

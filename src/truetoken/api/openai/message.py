"""A chat choice's message, whole or in deltas: its content, reasoning and tool calls."""

import hashlib
from typing import Any

from truetoken.chat.reasoning import Thinking
from truetoken.chat.reply import ReplyReader
from truetoken.chat.tool_calls import CallPiece
from truetoken.service import Choice
from truetoken.types import Finish


class MessageWriter:
    """Writes one choice, from its first part on."""

    def __init__(self, first: Choice, echoed_text: str) -> None:
        self._first, self._format = first, first.prompt.reply_format
        self._echoed_text = echoed_text
        self._has_content = False
        self.reader = ReplyReader(self._format)

    def whole(self) -> dict[str, Any]:
        message = self.delta(self._first)
        message["refusal"] = None
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self._format.thinking is not Thinking.OFF:
            message.setdefault("reasoning", None)
        return message

    def delta(self, part: Choice) -> dict[str, Any]:
        reasoning, content, calls = self.reader.push(part.text, part.tokens, part.finish)
        delta: dict[str, Any] = {}
        if part.is_first:
            delta["role"], content = "assistant", self._echoed_text + content
        # A reply of calls alone has no content, not an empty one.
        self._has_content |= bool(content) or self._format.calls is None
        self._has_content |= part.finish is not None and not self.reader.num_calls
        delta["content"] = content if self._has_content else None
        if reasoning:
            delta["reasoning"] = reasoning
        if calls:
            delta["tool_calls"] = list(map(self._call, calls))
        return delta

    def ends_with_calls(self, part: Choice) -> bool:
        """Ask once `part` is written."""
        return part.finish is Finish.EOS_TOKEN and self.reader.num_calls > 0

    def _call(self, piece: CallPiece) -> dict[str, Any]:
        if piece.name is None:
            return {"index": piece.number, "function": {"arguments": piece.arguments}}
        # A seeded request repeats its ids too, while each turn of a chat gets new ones.
        origin = (self._first.seed, self._first.number, piece.number, self._first.prompt.ids)
        return {
            "index": piece.number,
            "id": f"call_{hashlib.sha256(repr(origin).encode()).hexdigest()[:24]}",
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }

"""A chat choice's message, whole or in deltas: its content, reasoning and tool calls."""

from typing import Any

from truetoken.chat.parts import CallPart
from truetoken.service import Choice


class ChatMessageWriter:
    """Writes one choice, from its first part on."""

    def __init__(self, first: Choice, echoed_text: str, includes_reasoning: bool) -> None:
        self._first, self._format = first, first.prompt.reply_format
        self._echoed_text, self._includes_reasoning = echoed_text, includes_reasoning
        self._has_content = self._format.calls is None
        self._has_calls = False
        self.reasoning_tokens = 0

    def whole(self) -> dict[str, Any]:
        message = self.delta(self._first)
        message["refusal"] = None
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self._format.reasoning:
            message.setdefault("reasoning", None)
        return message

    def delta(self, part: Choice) -> dict[str, Any]:
        content, calls = part.content, part.tool_calls
        self.reasoning_tokens = part.reasoning_tokens
        delta: dict[str, Any] = {}
        if part.is_first:
            delta["role"], content = "assistant", self._echoed_text + content
        # A reply of calls alone has no content, not an empty one.
        self._has_calls |= bool(calls)
        self._has_content |= bool(content) or (part.finish is not None and not self._has_calls)
        delta["content"] = content if self._has_content else None
        if self._includes_reasoning and (reasoning := part.reasoning):
            delta["reasoning"] = reasoning
        if calls:
            delta["tool_calls"] = list(map(_call, calls))
        return delta


def _call(call: CallPart) -> dict[str, Any]:
    if not call.is_first:
        return {"index": call.number, "function": {"arguments": call.text}}
    function = {"name": call.name, "arguments": call.text}
    return {"index": call.number, "id": call.id, "type": "function", "function": function}

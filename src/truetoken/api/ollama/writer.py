"""Writes a reply as Ollama's lines, or as the one object that they add up to."""

import time
from datetime import UTC, datetime

import orjson

from truetoken.api.common.errors import message_of
from truetoken.api.common.logprobs import chat_logprobs
from truetoken.api.common.tool_set import Json
from truetoken.chat.parts import CallPart
from truetoken.service import Call, Choice, MessageToolCall, Service

LINES = "application/x-ndjson"
_LAST_YEAR_S = 253_370_764_800  # 9999, which stands for never


def line(value: object) -> bytes:
    return orjson.dumps(value) + b"\n"


def error_body(error: Exception) -> Json:
    return {"error": message_of(error)}


def timestamp(seconds: float) -> str:
    return (
        datetime.fromtimestamp(min(max(0, seconds), _LAST_YEAR_S), UTC)
        .isoformat()
        .replace("+00:00", "Z")
    )


def reply_line(
    model: str, is_chat: bool, text: str = "", thinking: str = "", calls: list[Json] | None = None
) -> Json:
    """A line before the last. With no text it is a sign of life, which a blank one cannot be."""
    said: Json = {"role": "assistant", "content": text} if is_chat else {"response": text}
    said |= {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    head = {"model": model, "created_at": timestamp(time.time())}
    return head | ({"message": said} if is_chat else said) | {"done": False}


class ReplyWriter:
    """Gathers a reply's parts. Each line has those since the last, so a whole reply is one line."""

    def __init__(self, service: Service, model: str, is_chat: bool, arrived_ns: int) -> None:
        self._service, self._model, self._is_chat = service, model, is_chat
        self._arrived_ns, self._loaded_ns = arrived_ns, time.monotonic_ns()
        self._first_token_ns = 0
        self._parts: list[Choice] = []
        self._open_calls: dict[int, CallPart] = {}  # with their arguments so far
        self._output_ids: list[int] = []
        self.warnings: list[str] = []  # that are still to be sent

    def add(self, part: Choice) -> None:
        self._parts.append(part)
        self._output_ids += (token.id for token in part.tokens)
        self._first_token_ns = self._first_token_ns or time.monotonic_ns()

    def line(self, call: Call, *, with_context: bool) -> Json | None:
        """The parts since the last line, or None if they say nothing yet."""
        parts, self._parts = self._parts, []
        text = "".join(part.content for part in parts)
        thinking = "".join(part.reasoning for part in parts)
        calls = [done for part in parts for one in part.tool_calls if (done := self._whole(one))]
        fields = reply_line(self._model, self._is_chat, text, thinking, calls)
        tokens = [token for part in parts for token in part.tokens]
        if (k := call.prepared.options.logprobs) is not None and tokens:
            texts, token_bytes = self._service.chat_token_texts, self._service.tokenizer.token_bytes
            fields["logprobs"] = chat_logprobs(tokens, k, texts, token_bytes)["content"]
        if parts[-1].finish:
            fields |= self._ending(call, parts[-1], with_context)
        elif not (text or thinking or calls or "logprobs" in fields):
            return None
        if self.warnings:
            fields["warnings"], self.warnings = self.warnings, []
        return fields

    def _whole(self, piece: CallPart) -> Json | None:
        """The call, once its arguments are a whole object. Clients act on a call as it arrives."""
        if not piece.is_first:
            if (begun := self._open_calls.get(piece.number)) is None:
                return None  # only spaces can follow a whole object
            piece = begun._replace(text=begun.text + piece.text)
        self._open_calls[piece.number] = piece
        call = MessageToolCall(name=piece.name, arguments=piece.text)
        if not (piece.text.rstrip().endswith("}") and call.is_whole):
            return None
        del self._open_calls[piece.number]
        # As the model wrote them: they keep their order, and integers of any length.
        arguments = orjson.Fragment(piece.text.replace("\n", " ").replace("\r", " "))
        function = {"index": piece.number, "name": piece.name, "arguments": arguments}
        return {"id": piece.id, "function": function}

    def _ending(self, call: Call, last: Choice, with_context: bool) -> Json:
        now, usage = time.monotonic_ns(), call.usage
        for cut in self._open_calls.values():
            self.warnings.append(
                f"The call of {cut.name!r:.80} is left out, since it is not whole."
            )
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            **({"context": [*last.prompt.ids, *self._output_ids]} if with_context else {}),
            "total_duration": now - self._arrived_ns,
            "load_duration": self._loaded_ns - self._arrived_ns,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": self._first_token_ns - self._loaded_ns,
            "eval_count": usage.completion_tokens,
            "eval_duration": max(1, now - self._first_token_ns),
        }

"""Writes a message: its events, and the object that they add up to."""

from collections.abc import Callable, Iterator

import pydantic_core

from truetoken.api.common.errors import NotStoredError, message_of, status_of
from truetoken.api.common.store import NOT_STORED
from truetoken.api.common.tool_set import Json
from truetoken.chat.parts import CallPart, ReasoningPart, ReplyPart
from truetoken.errors import ContextLengthError
from truetoken.service import Call, Choice, Service, Usage
from truetoken.service.service import new_call_id
from truetoken.types import Finish

_NO_USAGE = Usage(prompt_tokens=0, completion_tokens=0, cached_tokens=0)
_SIGNATURE = "unsigned"  # clients want one, and send it back; nothing checks it
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: Exception) -> Json:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    fields: Json = {"type": kind, "message": message_of(error)}
    if isinstance(error, ContextLengthError):  # Anthropic's clients compact on these words
        fields["message"] = f"prompt is too long: {error.num_tokens} tokens > {error.limit} maximum"
    if isinstance(error, NotStoredError):  # Anthropic's client then sends the whole thread again
        fields["details"] = {"error_code": error.code}
    return {"type": "error", "error": fields, "request_id": None}


class AnthropicWriter:
    """Writes one message, as events or whole.

    `keep` stores the message's id and content, and returns False if they are too large.
    """

    def __init__(
        self, service: Service, keep: Callable[[str, list[Json]], bool], *, shows_thinking: bool
    ) -> None:
        self._keep, self._shows_thinking, self.call_id = keep, shows_thinking, new_call_id()
        self._call: Call | None = None
        self._has_unsent_warnings = False  # some came after `message_start` was sent
        self._content: list[Json] = []
        self._message: Json = {
            "id": f"msg_{self.call_id}",
            "type": "message",
            "role": "assistant",
            "model": service.model_names[0],
            "system_fingerprint": service.card.fingerprint,
            "content": self._content,
            **dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container")),
        }
        self._open: ReplyPart | None = None  # the first part of the block that is being written
        self._pieces: list[str] = []

    def set_call(self, call: Call, fields: Json) -> None:
        self._call = call
        self._message |= fields

    def opening(self) -> Iterator[Json]:
        """Yields `message_start`. Cached tokens are not known yet, and come in `message_delta`."""
        yield {"type": "message_start", "message": self._message | {"usage": self._usage(0)}}
        self._has_unsent_warnings = self._call is None

    def sign_of_life(self) -> Json:
        return {"type": "ping"}

    def whole(self) -> bytes:
        # A call's integers may be too long for orjson.
        return pydantic_core.to_json(self._message, inf_nan_mode="null")

    def events(self, part: Choice) -> Iterator[Json]:
        reason = part.finish_reason
        for piece in part.parts:
            if type(piece) is not type(self._open) or (
                isinstance(piece, CallPart) and piece.is_first
            ):
                yield from self._close()
                yield self._begin(piece)
            if piece.text and (self._shows_thinking or not isinstance(piece, ReasoningPart)):
                self._pieces.append(piece.text)
                kind, key = _DELTAS[self._content[-1]["type"]]
                yield self._event("delta", delta={"type": kind, key: piece.text})
        if reason is None:
            return
        yield from self._close()
        stop = part.stop_reason if reason == "stop" and isinstance(part.stop_reason, str) else None
        is_full = part.finish is Finish.TOKEN_LIMIT
        cut = "model_context_window_exceeded" if is_full else "max_tokens"
        names = {"length": cut, "tool_calls": "tool_use"}
        ending = {
            "stop_reason": names.get(reason, "stop_sequence" if stop else "end_turn"),
            "stop_sequence": stop,
            "stop_details": None,
            "container": None,
        }
        self._message |= ending | {"usage": self._usage(part.reasoning_tokens)}
        if not self._keep(self._message["id"], self._content):
            self._message["warnings"] = [*self._message.get("warnings", ()), NOT_STORED]
            self._has_unsent_warnings = True
        last = {"type": "message_delta", "delta": ending, "usage": self._message["usage"]}
        if self._has_unsent_warnings and "warnings" in self._message:
            last["warnings"] = self._message["warnings"]
        yield last
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Iterator[Json]:
        yield error_body(error)

    def _begin(self, first: ReplyPart) -> Json:
        block: Json = {"type": "text", "text": "", "citations": None}
        if isinstance(first, ReasoningPart):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif isinstance(first, CallPart):
            block = {"type": "tool_use", "id": first.id, "name": first.name, "input": {}}
            block["caller"] = {"type": "direct"}
        self._content.append(block)
        self._open, self._pieces = first, []
        return self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._open is None:
            return
        block, text = self._content[-1], "".join(self._pieces)
        if block["type"] == "tool_use":
            block["input"] = _input(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def _usage(self, reasoning_tokens: int) -> Json:
        usage = self._call.usage if self._call else _NO_USAGE
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # as Anthropic counts
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": reasoning_tokens},
            "service_tier": "standard",
            **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use")),
        }

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content) - 1, **fields}


def _input(arguments: str) -> object:
    """Parses a call's arguments. If a limit cut them short, only the whole ones are kept."""
    try:
        return pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return {}

"""Writes a response: its events, and the object that they add up to."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import count

import orjson

from truetoken.api.common.errors import error_body
from truetoken.api.common.logprobs import chat_logprobs
from truetoken.api.common.store import NOT_STORED
from truetoken.api.common.tool_set import Json
from truetoken.api.openai.responses.client_tools import CLIENT_TOOLS
from truetoken.api.openai.responses.tools import Origin, custom_input
from truetoken.chat.parts import CallPart, ReasoningPart, ReplyPart, TextPart
from truetoken.errors import ContextLengthError
from truetoken.service import Call, Choice, Service
from truetoken.service.service import new_call_id
from truetoken.types import OutputToken, Sampling

_SAMPLED = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}


def response_of(item_id: str) -> str:
    """The id of the response to which an output item belongs."""
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


class ResponseWriter:
    """Writes one response, as events or whole.

    `keep` stores the response's id, output and text, and returns False if they are too large.
    """

    def __init__(
        self, service: Service, defaults: Json, keep: Callable[[str, list[Json], bytes], bool]
    ) -> None:
        """`defaults` stand in for the request's fields until its call is accepted."""
        self._service, self._keep, self.call_id = service, keep, new_call_id()
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{self.call_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.model_names[0],
            "system_fingerprint": service.card.fingerprint,
            "output": self._output,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            **{name: getattr(Sampling, name) for name in _SAMPLED},
            "top_logprobs": 0,
            "background": False,
            "service_tier": "default",
            **defaults,
        }
        self._sequence = count()
        self._open: ReplyPart | None = None  # the first part of the item that is being written
        self._pieces: list[str] = []
        self._tokens: list[OutputToken] = []
        self._num_reasoning = 0
        self._logprobs: list[Json] = []
        self._whole = b""

    def set_call(self, call: Call, fields: Json, origins: Mapping[str, Origin]) -> None:
        self._call, self._origins = call, origins
        self._num_alternatives = call.prepared.options.logprobs
        sampling = call.prepared.requests[0].sampling
        self._response |= {name: getattr(sampling, name) for name in _SAMPLED}
        self._response |= {"top_logprobs": self._num_alternatives or 0, **fields}

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self.sign_of_life()

    def sign_of_life(self) -> Json:
        """Repeats `in_progress` to keep the stream alive.

        Codex's timer sees no comment, and strict clients refuse an unknown event.
        """
        return self._event("in_progress", response=self._response | {"output": []})

    def whole(self) -> bytes:
        return self._whole

    def events(self, part: Choice) -> Iterator[Json]:
        reason = part.finish_reason
        self._tokens += part.tokens
        self._num_reasoning = part.reasoning_tokens
        # Where a call may follow, a message's tokens are known only at its end.
        num_known = 0 if part.prompt.reply_format.calls else len(self._tokens)
        for piece in part.parts:
            if type(piece) is not type(self._open) or (
                isinstance(piece, CallPart) and piece.is_first
            ):
                yield from self._close("completed", is_last=False)
                yield from self._begin(piece)
            yield from self._delta(piece.text, num_known)
        if reason is None:
            return
        status = "incomplete" if reason == "length" else "completed"
        if self._open is None or (isinstance(self._open, ReasoningPart) and status == "completed"):
            yield from self._close(status, is_last=False)
            yield from self._begin(TextPart(""))
        yield from self._close(status, is_last=True)
        self._response |= {"status": status, "usage": self._usage()}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._whole = orjson.dumps(self._response)
        if not self._keep(self._response["id"], self._output, self._whole):
            warnings = [*self._response.get("warnings", ()), NOT_STORED]
            self._whole = orjson.dumps(self._response | {"store": False, "warnings": warnings})
        yield self._event(status, response=orjson.Fragment(self._whole))

    def failure(self, error: Exception) -> Iterator[Json]:
        fault = error_body(error)["error"]
        yield error_event(error, next(self._sequence))
        code = "invalid_prompt" if fault["type"] == "invalid_request_error" else "server_error"
        code = fault["code"] if isinstance(error, ContextLengthError) else code
        self._response |= {"status": "failed", "error": {"code": code, "message": fault["message"]}}
        yield self._event("failed", response=self._response)

    def _begin(self, first: ReplyPart) -> Iterator[Json]:
        item: Json = {"type": "message", "role": "assistant", "content": []}
        if isinstance(first, ReasoningPart):
            item = {"type": "reasoning", "summary": []}
        elif isinstance(first, CallPart):
            item = _call_item(self._origins.get(first.name) or Origin(first.name), first.id)
        number = len(self._output)
        item |= {
            "id": f"{_ID_PREFIXES.get(item['type'], 'tc')}_{self.call_id}_{number}",
            "status": "in_progress",
        }
        self._output.append(item)
        self._open, self._pieces = first, []
        yield self._event("output_item.added", output_index=number, item=item)
        if isinstance(first, TextPart):
            yield self._inner("content_part.added", part=_output_text("", []))
        elif isinstance(first, ReasoningPart):
            yield self._inner("reasoning_summary_part.added", part=_summary(""))

    def _delta(self, text: str, num_tokens: int) -> Iterator[Json]:
        self._pieces.append(text)
        match self._output[-1]["type"]:
            case "message":
                if (logprobs := self._new_logprobs(num_tokens)) or text:
                    yield self._inner("output_text.delta", delta=text, logprobs=logprobs)
            # Clients disagree on the name of raw reasoning's event, and all know a summary's.
            case "reasoning":
                yield self._inner("reasoning_summary_text.delta", delta=text)
            case "function_call" if text:
                yield self._inner("function_call_arguments.delta", delta=text)

    def _close(self, status: str, *, is_last: bool) -> Iterator[Json]:
        if self._open is None:
            return
        item, text = self._output[-1], "".join(self._pieces)
        match item["type"]:
            case "message":
                logprobs: list[Json] = []
                # Which tokens wrote a text behind a call is not known.
                if not any("call_id" in earlier for earlier in self._output):
                    yield from self._delta("", len(self._tokens) if is_last else self._end_of(text))
                    logprobs = self._logprobs
                item["content"] = [_output_text(text, logprobs)]
                yield self._inner("output_text.done", text=text, logprobs=logprobs)
                yield self._inner("content_part.done", part=item["content"][0])
            case "reasoning":
                item["summary"] = [_summary(text)]
                item["content"] = [{"type": "reasoning_text", "text": text}]
                yield self._inner("reasoning_summary_text.done", text=text)
                yield self._inner("reasoning_summary_part.done", part=_summary(text))
            case "function_call":
                item["arguments"] = text
                yield self._inner("function_call_arguments.done", name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = custom_input(text)
                yield self._inner("custom_tool_call_input.delta", delta=item["input"])
                yield self._inner("custom_tool_call_input.done", input=item["input"])
            case kind:
                tool = CLIENT_TOOLS[kind.removesuffix("_call")]
                # The client must not run half of a command or of a patch.
                if (arguments := _whole_arguments(text)) is None:
                    status = "in_progress" if kind == "apply_patch_call" else "incomplete"
                item[tool.key] = tool.write(arguments or {})
        item["status"], self._open = status, None
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _end_of(self, text: str) -> int:
        """The number of tokens up to the end of the text that follows the reasoning."""
        end, written, wanted = self._num_reasoning, b"", len(text.lstrip("\n").encode())
        while len(written) < wanted and end < len(self._tokens):
            written, end = (written + self._tokens[end].bytes).lstrip(b"\n"), end + 1
        return end

    def _new_logprobs(self, num_tokens: int) -> list[Json]:
        if self._num_alternatives is None:
            return []
        tokens = self._tokens[self._num_reasoning + len(self._logprobs) : num_tokens]
        texts, token_bytes = self._service.chat_token_texts, self._service.tokenizer.token_bytes
        new: list[Json] = chat_logprobs(tokens, self._num_alternatives, texts, token_bytes)[
            "content"
        ]
        self._logprobs += new
        return new

    def _usage(self) -> Json:
        usage = self._call.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _inner(self, name: str, /, **fields: object) -> Json:
        """An event of the open item."""
        if not isinstance(self._open, CallPart):
            fields["content_index" if isinstance(self._open, TextPart) else "summary_index"] = 0
        number = len(self._output) - 1
        return self._event(name, item_id=self._output[number]["id"], output_index=number, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence), **fields}


def _call_item(origin: Origin, call_id: str) -> Json:
    """The item of a call that has just begun."""
    name, namespace, kind = origin
    if tool := CLIENT_TOOLS.get(kind):
        fields = {tool.key: tool.write({}), **tool.more_fields}
        return {"type": f"{kind}_call", "call_id": call_id, **fields}
    kind, key = (
        ("custom_tool_call", "input") if kind == "custom" else ("function_call", "arguments")
    )
    item = {"type": kind, "call_id": call_id, "name": name, key: ""}
    return item | ({"namespace": namespace} if namespace else {})


def _whole_arguments(text: str) -> Json | None:
    try:
        arguments = orjson.loads(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def error_event(error: Exception, sequence_number: int) -> Json:
    # OpenAI's clients read the fields at the top, and Open Responses' under `error`.
    fault: Json = error_body(error)["error"]
    return fault | {"type": "error", "error": fault, "sequence_number": sequence_number}

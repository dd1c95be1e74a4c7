"""What completions and chat share on the way out: the envelope, usage and the event stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

import orjson
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.choices.fields import GenerationFields
from truetoken.api.errors import error_body, log_unexpected
from truetoken.api.replies import EventStream, event, json_response, warnings_of, whole_choices
from truetoken.service import Call, Choice, Service, Usage, field_names

_INLINE_ENTRIES = 10_000  # more tokens and alternatives than this are rendered off the event loop


class ChoiceWriter(Protocol):
    """How one route writes the choices of one call."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: Choice) -> dict[str, Any]:
        """An item of a whole reply's `choices`."""

    def chunk(self, part: Choice) -> dict[str, Any] | None:
        """The item of a chunk's `choices`, or None if the part holds nothing to send."""

    def top_level(self, choice: Choice) -> dict[str, Any]:
        """More fields for the reply, or for a stream's first chunk."""

    def more_usage(self) -> dict[str, Any]:
        """More fields for `usage`, about the choices written so far."""


def finish_fields(choice: Choice) -> dict[str, Any]:
    if choice.finish is None:
        return {"finish_reason": None, "finish_cause": None, "stop_reason": None}
    return {
        "finish_reason": choice.finish_reason,
        "finish_cause": choice.finish.name,
        "stop_reason": choice.stop_reason,
    }


async def respond(
    request: Request, service: Service, body: GenerationFields, call: Call, writer: ChoiceWriter
) -> Response:
    head = {
        "id": f"{writer.id_prefix}-{body.request_id or call.prepared.requests[0].call_id}",
        "object": writer.chunk_object if body.stream else writer.whole_object,
        "created": int(time.time()),
        "model": service.model_names[0],
        "system_fingerprint": service.card.fingerprint,
    }
    warnings = warnings_of(body, call.prepared)
    if body.stream:
        return EventStream(call, _events(call, writer, head, warnings, body))
    with field_names(body.field_names()):  # a grammar may fail in the middle of a reply
        choices = await whole_choices(request, call)

    def render() -> Response:
        # Choice by choice, so that no single call holds the GIL, or all the dicts, for long.
        items = [orjson.Fragment(orjson.dumps(writer.whole(choice))) for choice in choices]
        usage = _usage(call.usage, writer)
        return json_response(
            {**head, "choices": items, "usage": usage, **writer.top_level(choices[0]), **warnings}
        )

    if _num_entries(call, choices) <= _INLINE_ENTRIES:
        return render()
    return await asyncio.to_thread(render)


async def _events(
    call: Call,
    writer: ChoiceWriter,
    head: dict[str, Any],
    warnings: dict[str, Any],
    body: GenerationFields,
) -> AsyncGenerator[bytes, None]:
    options = body.stream_options
    ends_with_usage = options is not None and options.include_usage
    always_has_usage = options is not None and options.continuous_usage_stats
    tail: dict[str, Any] = {"usage": None} if ends_with_usage else {}
    is_first_chunk = True

    def render(part: Choice) -> bytes:
        nonlocal is_first_chunk
        if (item := writer.chunk(part)) is None:
            return b""
        if always_has_usage:
            tail["usage"] = _usage(call.usage, writer)
        more = writer.top_level(part) | warnings if is_first_chunk else {}
        is_first_chunk = False
        return event({**head, "choices": [item], **tail, **more})

    try:
        with field_names(body.field_names()):
            async for parts in call:
                if _num_entries(call, parts) > _INLINE_ENTRIES:
                    for part in parts:
                        yield await asyncio.to_thread(render, part)
                elif data := b"".join(map(render, parts)):
                    yield data
        if ends_with_usage:
            yield event({**head, "choices": [], "usage": _usage(call.usage, writer)})
    except Exception as error:
        yield event(error_body(log_unexpected(error)))
    yield b"data: [DONE]\n\n"


def _num_entries(call: Call, choices: Sequence[Choice]) -> int:
    asked = call.prepared.requests[0].logprobs
    output_width = 1 + (asked.output or 0) + len(asked.token_ids)
    prompt_width = 1 + (asked.prompt or 0)
    return sum(len(c.tokens) * output_width + len(c.prompt_scores) * prompt_width for c in choices)


def _usage(usage: Usage, writer: ChoiceWriter) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        **writer.more_usage(),
    }

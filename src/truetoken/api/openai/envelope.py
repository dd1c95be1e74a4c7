"""What completions and chat share on the way out: the envelope, usage and the event stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, Protocol

import orjson
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.errors import error_body, log_unexpected
from truetoken.api.common.fields import GenerationFields, StreamOptions
from truetoken.api.common.replies import (
    count_entries,
    is_large_reply,
    json_response,
    render_reply,
    warnings_of,
    whole_choices,
)
from truetoken.api.common.streams import COMMENT, EventStream, PendingCall, Starting, event
from truetoken.api.common.waiting import StreamFormat
from truetoken.service import Call, Choice, Options, Service, Usage, field_names

_DONE = b"data: [DONE]\n\n"
CHUNK_STREAM = StreamFormat(lambda: COMMENT, lambda error: event(error_body(error)) + _DONE)


class ChoiceWriter(Protocol):
    """How one route writes the choices of one call."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    # A chunk with nothing in it may open the stream, and fill its silences. Otherwise a comment
    # does, since the first chunk must hold the prompt's scores, or is timed as the first token.
    has_empty_chunks: bool

    def whole(self, choice: Choice) -> dict[str, Any]:
        """An item of a whole reply's `choices`."""

    def chunk(self, part: Choice) -> dict[str, Any]:
        """The item of a chunk's `choices`."""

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


async def respond_with_choices(
    request: Request,
    service: Service,
    body: GenerationFields,
    starting: Starting,
    make_writer: Callable[[Options], ChoiceWriter],
) -> Response:
    """Runs the call and sends its choices, as a stream or whole.

    `make_writer` gets the call's options, with the server's defaults filled in.
    """
    if body.stream:
        pending, chunks = PendingCall(starting), _Chunks(service, body, make_writer)
        with field_names(body.field_names()):
            await pending.refuse_if_quick()
        return EventStream(pending.cancel, chunks.events(pending), chunks.sign_of_life)
    with field_names(body.field_names()):  # a grammar may fail in the middle of a reply
        call = await starting
        choices = await whole_choices(request, call)
    writer = make_writer(call.prepared.options)
    head, warnings = _head(service, body, call, writer), warnings_of(body, call.prepared)

    def render() -> Response:
        # Choice by choice, so that no single call holds the GIL, or all the dicts, for long.
        items = [orjson.Fragment(orjson.dumps(writer.whole(choice))) for choice in choices]
        usage = _usage(call.usage, writer)
        return json_response(
            {**head, "choices": items, "usage": usage, **writer.top_level(choices[0]), **warnings}
        )

    return await render_reply(count_entries(call, choices), render)


def _head(
    service: Service, body: GenerationFields, call: Call, writer: ChoiceWriter
) -> dict[str, Any]:
    return {
        "id": f"{writer.id_prefix}-{body.request_id or call.prepared.requests[0].call_id}",
        "object": writer.chunk_object if body.stream else writer.whole_object,
        "created": int(time.time()),
        "model": service.model_names[0],
        "system_fingerprint": service.card.fingerprint,
    }


class _Chunks:
    """Writes the chunks of one stream."""

    def __init__(
        self,
        service: Service,
        body: GenerationFields,
        make_writer: Callable[[Options], ChoiceWriter],
    ) -> None:
        self._service, self._body, self._make_writer = service, body, make_writer
        self._options = body.stream_options or StreamOptions.model_construct()
        self._unfinished: dict[int, Choice] = {}  # an empty part of each choice that is open
        self._has_first_chunk = self._is_rendering = False

    async def events(self, pending: PendingCall) -> AsyncGenerator[bytes, None]:
        try:
            with field_names(self._body.field_names()):
                call = self._call = await pending.accepted()
                writer = self._writer = self._make_writer(call.prepared.options)
                self._head = _head(self._service, self._body, call, writer)
                if writer.has_empty_chunks:
                    opening = call.empty_choices()
                    self._unfinished = {c.number: c._replace(is_first=False) for c in opening}
                    yield b"".join(map(self._chunk, opening))
                async for parts in call:
                    if writer.has_empty_chunks:
                        parts = [part._replace(is_first=False) for part in parts]
                    parts = [
                        p for p in parts if p.is_first or p.text or p.parts or p.tokens or p.finish
                    ]
                    if is_large_reply(count_entries(call, parts)):
                        for part in parts:
                            yield await self._chunk_in_thread(part)
                    elif parts:
                        yield b"".join(map(self._chunk, parts))
            if self._options.include_usage:
                yield event({**self._head, "choices": [], "usage": _usage(call.usage, writer)})
        except Exception as error:
            yield event(error_body(log_unexpected(error)))
        yield _DONE

    def sign_of_life(self) -> bytes | None:
        if self._is_rendering:
            return None
        idle = next(iter(self._unfinished.values()), None)
        return self._chunk(idle) if idle else COMMENT

    async def _chunk_in_thread(self, part: Choice) -> bytes:
        self._is_rendering = True
        data = await asyncio.to_thread(self._chunk, part)
        self._is_rendering = False
        return data

    def _chunk(self, part: Choice) -> bytes:
        chunk = {**self._head, "choices": [self._writer.chunk(part)]}
        if part.finish:
            self._unfinished.pop(part.number, None)
        elif (idle := self._unfinished.get(part.number)) and part.reasoning_tokens:
            self._unfinished[part.number] = idle._replace(reasoning_tokens=part.reasoning_tokens)
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage(self._call.usage, self._writer)
        elif self._options.include_usage:
            chunk["usage"] = None
        if not self._has_first_chunk:
            self._has_first_chunk = True
            chunk |= self._writer.top_level(part) | warnings_of(self._body, self._call.prepared)
        return event(chunk)


def _usage(usage: Usage, writer: ChoiceWriter) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        **writer.more_usage(),
    }

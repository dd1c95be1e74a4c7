"""Answers /api/chat and /api/generate."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.responses import Response

from truetoken.api.common.errors import log_unexpected
from truetoken.api.common.replies import json_response, render_reply, warnings_of
from truetoken.api.common.streams import EventStream, PendingCall
from truetoken.api.common.waiting import StreamFormat, answer_once_loaded
from truetoken.api.ollama.request import (
    OLLAMA_DEFAULTS,
    OLLAMA_FIELDS,
    OllamaChatRequest,
    OllamaGenerateRequest,
    ReplyBody,
)
from truetoken.api.ollama.writer import LINES, ReplyWriter, error_body, line, reply_line
from truetoken.errors import OverloadedError
from truetoken.service import Call, ServedModels, Service, can_chat, can_generate, field_names

_DROPPED = "The {} oldest messages were left out, to fit the context."


@contextmanager
def in_ollamas_terms() -> Iterator[None]:
    try:
        with field_names(OLLAMA_FIELDS):
            yield
    except OverloadedError as error:
        raise HTTPException(503, str(error), {"Retry-After": "1"}) from None


async def answer_reply(models: ServedModels, body: ReplyBody) -> Response:
    arrived_ns, is_chat = time.monotonic_ns(), isinstance(body, OllamaChatRequest)

    def ending(name: str, reason: str) -> Response:
        """The reply to a request that only loads or unloads its model."""
        done = reply_line(name, is_chat) | {"done": True, "done_reason": reason}
        return Response(line(done | warnings_of(body)), media_type="application/json")

    if body.is_empty and body.keep_alive == 0:
        if not await models.unload(body.model):
            body.warn("The model stays loaded, since this server does not run with --on-demand.")
        return ending(body.model or "", "unload")

    async def answer(service: Service) -> Response:
        name = body.model or service.model_names[0]
        if body.is_empty:
            return ending(name, "load")
        reply = _Reply(service, body, ReplyWriter(service, name, is_chat, arrived_ns))
        with in_ollamas_terms():
            if not body.stream:
                return await reply.whole()
            await (pending := PendingCall(reply.start())).refuse_if_quick()
        return EventStream(pending.cancel, reply.lines(pending), stream.sign_of_life, LINES)

    stream = StreamFormat(
        lambda: line(reply_line(body.model or "", is_chat)), lambda e: line(error_body(e)), LINES
    )
    model = models.resolve(body.model, can_chat, can_generate, keep_alive_s=body.keep_alive)
    return await answer_once_loaded(model, answer, stream if body.stream else None)


class _Reply:
    def __init__(self, service: Service, body: ReplyBody, writer: ReplyWriter) -> None:
        self._service, self._body, self._writer = service, body, writer
        # Token ids cannot carry an image to the next request.
        self._with_context = isinstance(body, OllamaGenerateRequest) and not (
            body.raw or body.images
        )

    async def start(self) -> Call:
        service, body = self._service, self._body
        call = await service.start(
            [await body.source(service)], body.call_options(service), OLLAMA_DEFAULTS
        )
        (prompt,) = call.prepared.prompts
        if body.truncate and prompt.dropped_messages:
            body.warn(_DROPPED.format(prompt.dropped_messages))
        self._writer.warnings += warnings_of(body, call.prepared).get("warnings", ())
        return call

    async def whole(self) -> Response:
        async for (part,) in (call := await self.start()):  # part by part, to time the first
            self._writer.add(part)
        size = call.usage.completion_tokens * (1 + (call.prepared.options.logprobs or 0))
        return await render_reply(
            size, lambda: json_response(self._writer.line(call, with_context=self._with_context))
        )

    async def lines(self, pending: PendingCall) -> AsyncGenerator[bytes, None]:
        try:
            with in_ollamas_terms():
                async for (part,) in (call := await pending.accepted()):
                    # As in Ollama, the last line has no text, and some clients do not look for any.
                    pieces = [part._replace(finish=None)]
                    pieces += [part._replace(parts=(), tokens=())] if part.finish else []
                    for piece in pieces:
                        self._writer.add(piece)
                        if fields := self._writer.line(call, with_context=self._with_context):
                            yield line(fields)
        except Exception as error:
            yield line(error_body(log_unexpected(error)))

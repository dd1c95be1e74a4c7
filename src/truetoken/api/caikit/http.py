"""caikit's tasks over HTTP."""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.caikit.bodies import (
    GenerationBody,
    TaskReader,
    TokenizationBody,
    error_body,
    task_schema,
)
from truetoken.api.caikit.parameters import Parameters
from truetoken.api.caikit.tasks import NO_RESULT, Tasks, TextGeneration
from truetoken.api.common.body import BodyReader
from truetoken.api.common.errors import headers_of, log_unexpected, status_of
from truetoken.api.common.replies import json_response, whole_choices
from truetoken.api.common.router import Router
from truetoken.api.common.streams import EventStream, PendingCall, event
from truetoken.errors import TruetokenError
from truetoken.service import Call, ServedModels


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("caikit", prefix="/api/v1/task", error_body=error_body)
    tasks = Tasks(models, model_field="model_id", text_field="inputs")
    read = TaskReader(models.limits).read

    async def start(body: GenerationBody) -> TextGeneration:
        parameters = body.parameters or Parameters()
        return await tasks.generate(body.model_id, body.text(), parameters, body.cache_salt)

    @routes.post("/text-generation", task_schema(GenerationBody))
    async def text_generation(request: Request) -> Response:
        """Continues `inputs`, with no chat template."""
        generation = await start(await read(request, GenerationBody))
        (choice,) = await whole_choices(request, generation.call)
        return json_response(generation.result(choice))

    @routes.post("/server-streaming-text-generation", task_schema(GenerationBody))
    async def server_streaming_text_generation(request: Request) -> Response:
        """The same as events. As in caikit, a wrong model or value is an event with status 200."""
        body = None
        try:
            body = await read(request, GenerationBody)
            stream = _Stream(start(body))
            await stream.call.refuse_if_quick()
        except (TruetokenError, HTTPException) as error:
            is_complete = body is not None and body.model_id and body.inputs is not None
            if is_complete and status_of(error) in (400, 404):
                return Response(event(error_body(error)), media_type="text/event-stream")
            return _refusal_of_stream(error)
        return EventStream(stream.call.cancel, stream.events(), stream.sign_of_life)

    @routes.post("/tokenization", task_schema(TokenizationBody))
    async def tokenization(request: Request) -> Response:
        """Counts the tokens that `inputs` has as a prompt."""
        body = await read(request, TokenizationBody)
        return json_response(await tasks.tokenize(body.model_id, body.text()))

    return routes


class _Stream:
    """A stream of `data:` lines: caikit-nlp-client fails on `event:`, comments and `[DONE]`."""

    def __init__(self, starting: Awaitable[TextGeneration]) -> None:
        self._generation: TextGeneration | None = None
        self.call = PendingCall(self._start(starting))

    async def _start(self, starting: Awaitable[TextGeneration]) -> Call:
        self._generation = await starting
        return self._generation.call

    async def events(self) -> AsyncGenerator[bytes, None]:
        try:
            await self.call.accepted()
            assert self._generation is not None
            async with aclosing(self._generation.stream()) as results:
                async for result in results:
                    yield event(result)
        except Exception as error:
            yield event(error_body(log_unexpected(error)))

    def sign_of_life(self) -> bytes:
        return event(self._generation.empty_result() if self._generation else NO_RESULT)


def _refusal_of_stream(error: Exception) -> Response:
    """An error for a stream's request, as JSON after six spaces.

    caikit-nlp-client ignores the status, and skips as many characters as `data: ` has.
    """
    content = b" " * len("data: ") + orjson.dumps(error_body(error))
    return Response(content, status_of(error), headers_of(error), "application/json")

"""Keeps a stream alive while its model is being loaded."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from truetoken.api.common import streams
from truetoken.api.common.errors import REFUSAL, log_unexpected, reason_for_log
from truetoken.api.common.keep_alive import SignOfLife, kept_alive
from truetoken.api.common.replies import cancel_on_disconnect
from truetoken.service import Service

Resolving = Coroutine[Any, Any, Service]
_Answering = Callable[[Service], Awaitable[Response]]


class StreamFormat(NamedTuple):
    """What a protocol's stream can say before anything is known of its reply."""

    sign_of_life: SignOfLife
    failure: Callable[[Exception], bytes]
    media_type: str = streams.EVENTS


async def answer_once_loaded(
    resolving: Resolving, answer: _Answering, stream: StreamFormat | None
) -> Response:
    """Answers with the model. A stream begins without it if that takes long."""
    if stream is None:
        return await answer(await resolving)
    loading = asyncio.create_task(resolving)
    try:
        await asyncio.wait([loading], timeout=streams.PATIENCE_S)
    except asyncio.CancelledError:
        loading.cancel()
        raise
    return (
        await answer(loading.result()) if loading.done() else _EarlyStream(loading, answer, stream)
    )


class _EarlyStream(StreamingResponse):
    """Sends signs of life, and then the body of the answer's own stream."""

    def __init__(
        self, loading: asyncio.Task[Service], answer: _Answering, form: StreamFormat
    ) -> None:
        super().__init__((), headers=streams.STREAM_HEADERS, media_type=form.media_type)
        self._loading, self._answer, self._form = loading, answer, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_data(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def send_body(message: Message) -> None:
            if message["type"] != "http.response.start":
                await send(message)

        with cancel_on_disconnect(receive, self._loading.cancel):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with kept_alive(send_data, self._form.sign_of_life):
                await asyncio.wait([self._loading])
                if self._loading.cancelled():
                    return
                try:
                    response = await self._answer(self._loading.result())
                except Exception as error:
                    scope[REFUSAL] = reason_for_log(error)
                    response = Response(self._form.failure(log_unexpected(error)))
        await response(scope, receive, send_body)

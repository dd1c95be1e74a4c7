"""Sends a reply as server-sent events, from before its call is accepted if that takes long."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

import orjson
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from truetoken.api.common.keep_alive import SignOfLife, kept_alive
from truetoken.api.common.replies import cancel_on_disconnect
from truetoken.errors import GenerationError
from truetoken.service import Call

# A stream is held back this long for its call to be accepted, so that a refusal can be a status.
PATIENCE_S = 5.0
EVENTS, COMMENT = "text/event-stream", b": waiting\n\n"
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Starting = Coroutine[Any, Any, Call]


def event(value: object) -> bytes:
    return b"data: " + orjson.dumps(value) + b"\n\n"


class PendingCall:
    """A call that may still be waiting to be tokenised, or to have its grammar compiled."""

    def __init__(self, starting: Starting) -> None:
        self._task = asyncio.create_task(starting)
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def refuse_if_quick(self) -> None:
        """Waits up to PATIENCE_S for the call to start, and raises its error if it is refused."""
        try:
            await asyncio.wait([self._task], timeout=PATIENCE_S)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._task.done():
            self._task.result()

    async def accepted(self) -> Call:
        if not self._task.done():
            await asyncio.wait([self._task])
        if self._task.cancelled():
            raise GenerationError("the request was cancelled")
        return self._task.result()

    def cancel(self) -> None:
        if not (self._task.cancel() or self._task.cancelled() or self._task.exception()):
            self._task.result().cancel()


class EventStream(StreamingResponse):
    """Streams a call's events. A slow reader holds up only this task, never the engine."""

    def __init__(
        self,
        cancel: Callable[[], object],
        events: AsyncGenerator[bytes, None],
        sign_of_life: SignOfLife,
        media_type: str = EVENTS,
    ) -> None:
        """`cancel` stops the call, when the stream ends or its client leaves."""
        super().__init__(events, headers=STREAM_HEADERS, media_type=media_type)
        self._cancel, self._events, self._sign_of_life = cancel, events, sign_of_life

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_data(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        with cancel_on_disconnect(receive, self._cancel) as watcher:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with (
                kept_alive(send_data, self._sign_of_life) as send_events,
                aclosing(self._events) as events,
            ):
                async for data in events:
                    if watcher.done():
                        return
                    await send_events(data)
            await send({"type": "http.response.body", "body": b""})

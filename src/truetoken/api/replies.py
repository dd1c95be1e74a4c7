"""Sends replies, whole or as server-sent events. A client that leaves cancels its call."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from truetoken.api.body import Body
from truetoken.service import Call, Choice, PreparedCall


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(value), status, headers, "application/json")


def warnings_of(body: Body, call: PreparedCall | None = None) -> dict[str, list[str]]:
    """The field for a reply, or for a stream's first event. It is left out if it has no item."""
    warnings = [*body.warnings, *(call.warnings if call else ())]
    return {"warnings": warnings} if warnings else {}


def event(value: object) -> bytes:
    return b"data: " + orjson.dumps(value) + b"\n\n"


async def whole_choices(request: Request, call: Call) -> list[Choice]:
    """Waits for the call to end. Raises ClientDisconnect if the client leaves first."""
    with _cancel_on_disconnect(request.receive, call) as watcher:
        choices = await call.whole()
        if watcher.done():
            raise ClientDisconnect
    return choices


class EventStream(StreamingResponse):
    """Streams a call's events. A slow reader holds up only this task, never the engine."""

    def __init__(self, call: Call, events: AsyncGenerator[bytes, None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._call, self._events = call, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _cancel_on_disconnect(receive, self._call) as watcher:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._events) as events:
                async for data in events:
                    if watcher.done():
                        return
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


@contextmanager
def _cancel_on_disconnect(receive: Receive, call: Call) -> Iterator[asyncio.Task[None]]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield watcher
    finally:
        watcher.cancel()
        call.cancel()

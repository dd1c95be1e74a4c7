"""Sends whole replies. A client that leaves cancels its call."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from truetoken.api.common.body import Body
from truetoken.service import Call, Choice, PreparedCall, Prompt


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(value), status, headers, "application/json")


def warnings_of(body: Body, read: PreparedCall | Prompt | None = None) -> dict[str, list[str]]:
    """The field for a reply, or for a stream's first event. It is left out if it has no item."""
    warnings = [*body.warnings, *(read.warnings if read else ())]
    return {"warnings": warnings} if warnings else {}


async def whole_choices(request: Request, call: Call) -> list[Choice]:
    """Waits for the call to end. Raises ClientDisconnect if the client leaves first."""
    with cancel_on_disconnect(request.receive, call.cancel) as watcher:
        choices = await call.whole()
        if watcher.done():
            raise ClientDisconnect
    return choices


@contextmanager
def cancel_on_disconnect(
    receive: Receive, cancel: Callable[[], None]
) -> Iterator[asyncio.Task[None]]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield watcher
    finally:
        watcher.cancel()
        cancel()

"""Sends whole replies. A client that leaves cancels its call."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from truetoken.api.common.body import Body
from truetoken.service import Call, Choice, PreparedCall, Prompt

T = TypeVar("T")

_INLINE_ENTRIES = 4096  # writing up to this many costs less than a hop to a thread and back


def is_large_reply(num_entries: int) -> bool:
    """Whether rendering would hold up other requests. An entry is a token or an alternative."""
    return num_entries > _INLINE_ENTRIES


async def render_reply(num_entries: int, render: Callable[[], T]) -> T:
    """Calls `render`: in a thread if the reply is large, or else on the event loop."""
    return await asyncio.to_thread(render) if is_large_reply(num_entries) else render()


def count_entries(call: Call, choices: Sequence[Choice]) -> int:
    """The choices' tokens and scored prompt tokens, each with its alternatives."""
    asked = call.prepared.requests[0].logprobs
    output_width = 1 + (asked.output or 0) + len(asked.token_ids)
    prompt_width = 1 + (asked.prompt or 0)
    return sum(len(c.tokens) * output_width + len(c.prompt_scores) * prompt_width for c in choices)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(value), status, headers, "application/json")


def warnings_of(body: Body, read: PreparedCall | Prompt | None = None) -> dict[str, list[str]]:
    """The `warnings` field of a reply or of a stream's first event. Empty if there are none."""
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
    receive: Receive, cancel: Callable[[], object]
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

"""Stops a request's work when its client leaves before the reply has begun."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetoken.api.common.errors import ErrorReplies
from truetoken.service.leases import request_scope


class CancelOnDisconnect:
    """Cancels the route's task, wherever it waits: parsing, tokenising or compiling a grammar.

    Once a reply has begun, the route hears of the disconnection from `receive`, as usual.
    """

    def __init__(self, app: ASGIApp, replies: ErrorReplies) -> None:
        self._app, self._replies = app, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cutoff = asyncio.timeout(None)
        watcher: asyncio.Task[Message] | None = None
        has_begun = False

        async def watch() -> Message:
            while (message := await receive())["type"] != "http.disconnect":
                pass
            if not has_begun:
                cutoff.reschedule(0)
            return message

        async def receive_then_watch() -> Message:
            nonlocal watcher
            if watcher is not None:
                return await asyncio.shield(watcher)
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                watcher = asyncio.create_task(watch())
            return message

        async def note_and_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            async with cutoff:
                with request_scope():
                    await self._app(scope, receive_then_watch, note_and_send)
        except TimeoutError:
            if not cutoff.expired():
                raise
            if not has_begun:  # nobody reads it, but the log and the metrics get their 499
                await self._replies.to(scope, ClientDisconnect())(scope, receive, send)
        finally:
            if watcher is not None:
                watcher.cancel()

"""Bounds what request bodies may cost: one's size and time, and the memory of all together."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetoken.api.common.body import SMALL_BODY_BYTES
from truetoken.api.common.errors import BodyTooLargeError, UploadTimeoutError
from truetoken.errors import OverloadedError

_FULL_BODIES_AT_ONCE = 8
_MIN_BYTES_PER_S = 16 * 1024


class BodyBudget:
    """The memory for large bodies. Each counts until its request ends, as what is parsed does."""

    def __init__(self, max_body_bytes: int) -> None:
        self._free_bytes = _FULL_BODIES_AT_ONCE * max_body_bytes

    @contextmanager
    def reservation(self) -> Iterator[Callable[[int], None]]:
        """Gives the function to call with a body's size so far. It raises OverloadedError."""
        held_bytes = 0

        def grow_to(num_bytes: int) -> None:
            nonlocal held_bytes
            if num_bytes > max(SMALL_BODY_BYTES, held_bytes):
                if num_bytes - held_bytes > self._free_bytes:
                    raise OverloadedError("too many large requests are in progress")
                self._free_bytes -= num_bytes - held_bytes
                held_bytes = num_bytes

        try:
            yield grow_to
        finally:
            self._free_bytes += held_bytes


class LimitUploads:
    """Enforces the limits on bodies. It raises from `receive`, so each route words the error."""

    def __init__(self, app: ASGIApp, *, max_body_bytes: int, timeout_s: float) -> None:
        self._app, self._max_body_bytes, self._timeout_s = app, max_body_bytes, timeout_s
        self._budget = BodyBudget(max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._timeout_s
        num_bytes = 0
        is_uploading = True

        async def receive_within_limits() -> Message:
            nonlocal deadline, num_bytes, is_uploading
            if not is_uploading:
                return await receive()
            if num_bytes == 0 and _declared_bytes(scope) > self._max_body_bytes:
                raise BodyTooLargeError(self._max_body_bytes)
            message = await _receive_by(deadline, receive)
            is_uploading = message.get("more_body", False)
            num_new = len(message.get("body", b""))
            num_bytes += num_new
            # Each byte extends the deadline, so a slow link succeeds and a trickle times out.
            deadline = min(deadline + num_new / _MIN_BYTES_PER_S, clock() + self._timeout_s)
            if num_bytes > self._max_body_bytes:
                raise BodyTooLargeError(self._max_body_bytes)
            reserve(num_bytes)
            return message

        with self._budget.reservation() as reserve:
            await self._app(scope, receive_within_limits, send)


def _declared_bytes(scope: Scope) -> int:
    return int(Headers(scope=scope).get("content-length", "").lstrip("0") or 0)


async def _receive_by(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        raise UploadTimeoutError from None

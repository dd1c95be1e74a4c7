"""Keeps a stream from falling silent, which clients and proxies take for a dead server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic

Send = Callable[[bytes], Awaitable[object]]
SignOfLife = Callable[[], bytes | None]
"""Gives what a protocol sends when it has nothing to say, or None to let this turn pass."""

FIRST_SILENCE_S = 0.5  # before a stream's first bytes
SILENCE_S = 3.0


@asynccontextmanager
async def kept_alive(send: Send, sign_of_life: SignOfLife) -> AsyncIterator[Send]:
    """Gives the `send` to use, and sends a sign of life whenever that has been idle for a while."""
    due, sending = monotonic() + FIRST_SILENCE_S, asyncio.Lock()

    async def send_in_turn(data: bytes) -> None:
        nonlocal due
        async with sending:
            await send(data)
            due = monotonic() + SILENCE_S

    async def fill_silences() -> None:
        while True:
            await asyncio.sleep(max(due - monotonic(), FIRST_SILENCE_S))
            is_silent = monotonic() >= due and not sending.locked()
            if is_silent and (data := sign_of_life()) is not None:
                await send_in_turn(data)

    filler = asyncio.create_task(fill_silences())
    # If its send fails, so will the stream's own, which reports it.
    filler.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        yield send_in_turn
    finally:
        filler.cancel()

"""Runs the application on a socket until a signal stops it."""

import asyncio
import gc
import signal
import socket
from collections.abc import Awaitable, Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

_DRAIN_S = 30.0  # how long running requests may go on after SIGTERM
_FLUSH_S = 2.0  # how long clients then have to read their last bytes
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so that they close first


def run_server(
    app: ASGIApp,
    listener: socket.socket,
    stop_engine: Callable[[], None],
    start: Callable[[], Awaitable[Callable[[float], Awaitable[None]] | None]],
) -> None:
    """Ctrl-C ends running requests at once, with an error; SIGTERM first lets them finish."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    gc.freeze()  # what start-up made lives for ever, and need not be walked by every collection
    _Server(config, stop_engine, start).run([listener])


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        stop_engine: Callable[[], None],
        start: Callable[[], Awaitable[Callable[[float], Awaitable[None]] | None]],
    ) -> None:
        super().__init__(config)
        self._start = start
        self._stop_engine = stop_engine
        self._drain_s = _DRAIN_S

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_grpc = await self._start()
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this leads to an ordinary return and never abandons a request."""
        if sig == signal.SIGINT:
            self._drain_s = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_requests_after_draining())
        stopping = [self._stop_grpc(self._drain_s + _FLUSH_S)] if self._stop_grpc else []
        await asyncio.gather(super().shutdown(sockets), *stopping)
        deadline.cancel()

    async def _end_requests_after_draining(self) -> None:
        clock = asyncio.get_running_loop().time
        start = clock()
        while clock() - start < self._drain_s:  # Ctrl-C may shorten it meanwhile
            await asyncio.sleep(0.1)
        self._stop_engine()
        await asyncio.sleep(_FLUSH_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

"""Runs the HTTP and gRPC servers until a signal, or the engine's death, stops them."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import uvicorn

from truetoken.errors import EngineDeadError
from truetoken.logs import hide_exception_text
from truetoken.server.access import ApiKeys, is_loopback
from truetoken.server.app import build_app
from truetoken.server.config import ServerConfig
from truetoken.server.connection import Connection
from truetoken.server.listener import authority
from truetoken.server.monitoring import request_log
from truetoken.server.monitoring.metrics import Metrics
from truetoken.service import ServedModels

if TYPE_CHECKING:
    from truetoken.server.grpc.server import GrpcServer

logger = logging.getLogger(__name__)

_FLUSH_S = 2.0  # how long clients have to read their last bytes once the engine is stopped
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so that they close first
_TICKS_PER_S = 10  # uvicorn's
_DEAD_TICKS = 3 * _TICKS_PER_S  # how long /health says 503 before the process exits
_SPARE_FILES = 256


def run_server(
    models: ServedModels,
    listener: socket.socket,
    config: ServerConfig,
    metrics: Metrics,
    stop_engine: Callable[[], None],
) -> None:
    """Ctrl-C ends running requests at once, with an error; SIGTERM first lets them finish.

    Raises EngineDeadError if the engine stopped unasked.
    """
    on_loopback = is_loopback(listener.getsockname()[0])
    if config.api_keys:
        logger.info("API keys: %d", len(config.api_keys))
    elif not on_loopback:
        logger.warning("There is no --api-key: anyone who can reach this port may use the model")
    if not config.log_requests:
        request_log.logger.setLevel(logging.WARNING)
    hide_exception_text()
    protocol = partial(
        Connection,
        timeout_s=config.client_timeout_s,
        max_connections=_make_room_for(config.max_connections),
    )
    http = uvicorn.Config(
        build_app(models, config, metrics, on_loopback=on_loopback),
        http=cast(type[asyncio.Protocol], protocol),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_keyfile=config.tls.keyfile if config.tls else None,
        ssl_certfile=config.tls.certfile if config.tls else None,
    )
    gc.freeze()  # what start-up made lives for ever, and need not be walked by every collection
    server = _Server(http, models, config, stop_engine)
    server.run([listener])
    if server.engine_died:
        raise EngineDeadError("the engine has died, so the server stops")


def _make_room_for(max_connections: int) -> int:
    """Raises the limit on open files, often 1,024, and returns how many connections fit."""
    wanted = max_connections + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max_connections
    with suppress(ValueError, OSError):
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
        soft = most
    fitting = max(soft - _SPARE_FILES, soft // 2)
    if fitting < max_connections:
        logger.warning("The limit on open files leaves room for only %d connections", fitting)
    return min(fitting, max_connections)


def _log_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio's own handler would print the arguments and results of the task."""
    logger.error("A background task failed", exc_info=context.get("exception"))


class _Server(uvicorn.Server):
    def __init__(
        self,
        http: uvicorn.Config,
        models: ServedModels,
        config: ServerConfig,
        stop_engine: Callable[[], None],
    ) -> None:
        super().__init__(http)
        self.engine_died = False
        self._models, self._settings, self._stop_engine = models, config, stop_engine
        self._drain_s = config.shutdown_timeout_s
        self._grpc: GrpcServer | None = None
        self._num_dead_ticks = 0
        self._was_told_to_stop = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        asyncio.get_running_loop().set_exception_handler(_log_stray_error)
        config, (host, port) = self._settings, sockets[0].getsockname()[:2]
        if config.grpc_port is not None:
            from truetoken.server.grpc.server import start_grpc

            self._grpc = await start_grpc(
                self._models,
                host=host,
                port=config.grpc_port,
                authorize=ApiKeys(config.api_keys).identify if config.api_keys else None,
                tls=config.tls,
            )
            logger.info("gRPC at %s", authority(host, self._grpc.port))
        await super().startup(sockets)
        url = f"{'https' if config.tls else 'http'}://{authority(host, port)}"
        logger.info("Serving %s at %s", self._models.default.model_names[0], url)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_S == 0:
            for connection in list(self.server_state.connections):
                cast(Connection, connection).drop_if_stalled()
        self._num_dead_ticks = 0 if self._models.healthy else self._num_dead_ticks + 1
        if self._num_dead_ticks > _DEAD_TICKS:
            self.should_exit, self._drain_s = True, 0.0
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this leads to an ordinary return and never abandons a request."""
        if sig == signal.SIGINT:
            self._drain_s = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain_s:
            logger.info("Stopping; running requests have %g s to finish", self._drain_s)
        deadline = asyncio.create_task(self._end_requests_after_draining())
        await asyncio.gather(super().shutdown(sockets), self._stop_grpc(self._drain_s + _FLUSH_S))
        deadline.cancel()
        self._note_death()

    async def _end_requests_after_draining(self) -> None:
        clock = asyncio.get_running_loop().time
        start = clock()
        while clock() - start < self._drain_s:  # Ctrl-C may shorten it meanwhile
            await asyncio.sleep(0.1)
        self._note_death()
        self._was_told_to_stop = True
        await asyncio.to_thread(self._stop_engine)
        await asyncio.sleep(_FLUSH_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._stop_grpc(0)

    async def _stop_grpc(self, grace_s: float) -> None:
        if self._grpc is not None:
            await self._grpc.stop(grace_s)

    def _note_death(self) -> None:
        self.engine_died |= not (self._was_told_to_stop or self._models.healthy)

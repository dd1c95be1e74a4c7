"""Runs the HTTP and gRPC servers until a signal, or an engine's death, stops them."""

import asyncio
import gc
import logging
import resource
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from signal import SIGTERM
from time import monotonic
from typing import Any

from starlette.types import ASGIApp

from truetoken.errors import EngineDeadError
from truetoken.logs import hide_exception_text
from truetoken.server.access import ApiKeys
from truetoken.server.app import build_app
from truetoken.server.config import ServerConfig
from truetoken.server.grpc.server import GrpcServer, start_grpc
from truetoken.server.http_server import HttpServer
from truetoken.server.listener import authority, is_loopback
from truetoken.server.monitoring import request_log
from truetoken.server.monitoring.metrics import Metrics
from truetoken.server.starting import UntilLoaded
from truetoken.server.watchdog import Watchdog, on_stop_signals
from truetoken.service import ServedModels

logger = logging.getLogger(__name__)

_FLUSH_S = 2.0  # how long clients have to read their last bytes once the engines are stopped
_EXIT_S = 2.0  # how long the process may then take to end by itself
_UNHEALTHY_S = 3.0  # how long /health says 503 before the process exits
_POLL_S = 0.1
_SPARE_FILES = 256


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
    """Logs a task's error without its arguments and results, which asyncio's handler prints."""
    logger.error("A background task failed", exc_info=context.get("exception"))


class Server:
    """Serves on a thread of its own, so that /health answers while the caller loads the models."""

    def __init__(self, listener: socket.socket, config: ServerConfig) -> None:
        """Takes over the listener and starts serving. The server must be closed."""
        self.metrics = Metrics()
        self._listener, self._on_loopback = listener, is_loopback(listener.getsockname()[0])
        if config.keys:
            logger.info("API keys of: %s", ", ".join(ApiKeys(config).names))
        elif not self._on_loopback:
            logger.warning(
                "There is no --api-key: anyone who can reach this port may use the model"
            )
        if not config.log_requests:
            request_log.logger.setLevel(logging.WARNING)
        hide_exception_text()
        num_ports = 1 if config.grpc_port is None else 2
        fitting = _make_room_for(num_ports * config.max_connections) // num_ports
        self._config = replace(config, max_connections=fitting)
        self._gate = UntilLoaded(config.root_path)
        self._http = HttpServer(self._gate, self._config)
        self._loaded: Future[_Serving | None] = Future()  # None if loading failed
        thread = ThreadPoolExecutor(1, "truetoken-server")
        self._ended = thread.submit(self._run_loop)
        thread.shutdown(wait=False)

    def serve(
        self, models: ServedModels, stop_engines: Callable[[], None], *, cleanup_s: float = 0.0
    ) -> None:
        """Returns once a signal has stopped the server. Call it from the main thread.

        Ctrl-C ends running requests at once, with an error; SIGTERM first lets them finish. The
        process ends by force at its deadline; `cleanup_s` is extra time for `stop_engines`.
        Raises EngineDeadError if an engine stopped unasked.
        """
        app = build_app(models, self._config, self.metrics, on_loopback=self._on_loopback)
        serving = _Serving(self._http, app, models, self._config, stop_engines, cleanup_s)
        gc.freeze()  # what start-up made lives for ever, and need not be walked by every collection
        drain_s = self._config.shutdown_timeout_s
        on_stop_signals(lambda number: serving.stop_within(drain_s if number == SIGTERM else 0.0))
        self._loaded.set_result(serving)
        self._ended.result()
        if serving.engine_died:
            raise EngineDeadError("the engine has died, so the server stops")

    def close(self) -> None:
        if not self._loaded.done():
            self._loaded.set_result(None)
        wait([self._ended])

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=self._http.loop_factory) as runner:
            runner.get_loop().set_exception_handler(_log_stray_error)
            runner.run(self._run())

    async def _run(self) -> None:
        address, loaded = self._listener.getsockname()[:2], asyncio.wrap_future(self._loaded)
        await self._http.start(self._listener)
        while not loaded.done():
            await self._http.tick()
            await asyncio.wait([loaded], timeout=_POLL_S)
        try:
            if serving := loaded.result():
                await serving.run(self._gate, *address)
        finally:
            if self._gate.give_up():
                await asyncio.wait([asyncio.ensure_future(self._http.stop())], timeout=_FLUSH_S)


class _Serving:
    """The time from the models' loading to the server's end."""

    def __init__(
        self,
        http: HttpServer,
        app: ASGIApp,
        models: ServedModels,
        config: ServerConfig,
        stop_engines: Callable[[], None],
        cleanup_s: float,
    ) -> None:
        self.engine_died = False
        self._http, self._app, self._models, self._config = http, app, models, config
        self._stop_engines, self._exit_s = stop_engines, _EXIT_S + cleanup_s
        self._watchdog = Watchdog()
        self._grpc: GrpcServer | None = None
        self._drain_deadlines: list[float] = []  # one for each request to stop

    def stop_within(self, drain_s: float) -> None:
        """Starts a shutdown that gives requests `drain_s` to finish. The earliest deadline holds.

        Safe in a signal handler and in any thread.
        """
        self._drain_deadlines.append(monotonic() + drain_s)
        self._watchdog.exit_within(drain_s + _FLUSH_S + self._exit_s)

    async def run(self, gate: UntilLoaded, host: str, port: int) -> None:
        config = self._config
        if config.grpc_port is not None:
            self._grpc = await start_grpc(self._models, replace(config, host=host))
            logger.info("gRPC at %s", authority(host, self._grpc.port))
        gate.open(self._app)
        url = f"{'https' if config.tls else 'http'}://{authority(host, port)}"
        names = ", ".join(service.model_names[0] for service in self._models)
        logger.info("Serving %s at %s", names or "models on demand", url)
        last_healthy = monotonic()
        while not self._drain_deadlines:
            await self._http.tick()
            await asyncio.sleep(_POLL_S)
            if self._models.healthy:
                last_healthy = monotonic()
            elif monotonic() - last_healthy > _UNHEALTHY_S:
                self.stop_within(0.0)
        await self._shut_down()

    async def _shut_down(self) -> None:
        if (drain_s := self._drain_left_s()) > 0:
            logger.info("Stopping; running requests have %.0f s to finish", drain_s)
        drained = asyncio.gather(self._http.stop(), self._stop_grpc(drain_s + _FLUSH_S))
        while not drained.done() and self._drain_left_s():  # Ctrl-C may shorten it meanwhile
            await asyncio.wait([drained], timeout=_POLL_S)
        self.engine_died = not self._models.healthy
        self._watchdog.exit_status = int(self.engine_died)
        if not drained.done():
            # Each running request then gets an error. The engine may first have a step to end.
            asyncio.get_running_loop().run_in_executor(None, self._stop_engines)
            await asyncio.wait([drained], timeout=_FLUSH_S)
            self._http.abort_connections()
            await self._stop_grpc(0)
        self._watchdog.exit_within(self._exit_s)
        await drained

    def _drain_left_s(self) -> float:
        return max(min(self._drain_deadlines) - monotonic(), 0.0)

    async def _stop_grpc(self, grace_s: float) -> None:
        if self._grpc is not None:
            await self._grpc.stop(grace_s)

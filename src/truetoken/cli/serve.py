"""`truetoken serve`."""

import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from typer import Option

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import engine_flags, flag_groups, service_flags
from truetoken.config import EngineConfig
from truetoken.errors import LoadError
from truetoken.service import Service, ServiceConfig

if TYPE_CHECKING:
    from truetoken.loading import LoadedModel

logger = logging.getLogger(__name__)


@flag_groups(engine=engine_flags, config=service_flags)
def serve(
    engine: EngineConfig,
    config: ServiceConfig,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[
        int | None, Option(help="Also serve caikit's gRPC; 0 picks a free port.", min=0, max=65535)
    ] = None,
    replicas: Annotated[int | None, Option(help="Run this many engines on Ray.", min=1)] = None,
    ray_address: Annotated[str | None, Option(help="The Ray cluster for the replicas.")] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    with _listen(host, port) as listener:
        try:
            # Reading and packing weights releases the GIL, so it overlaps with these imports.
            if replicas or ray_address:
                from truetoken.cluster import load_replicas

                loading = Future()
                loading.set_result(
                    load_replicas(engine, replicas=replicas or 1, ray_address=ray_address)
                )
            else:
                loading = _load_in_background(engine)
            from truetoken.api.app import build_app
            from truetoken.api.server import run_server

            model = loading.result()
        except KeyboardInterrupt:
            os._exit(INTERRUPTED)  # a download or a native call cannot be interrupted otherwise
        with closing(model):
            service = Service(model.card, model.tokenizer, model.generator, config)
            app = build_app(service)

            async def start() -> Callable[[float], Awaitable[None]] | None:
                stop = None
                if grpc_port is not None:
                    from truetoken.api.caikit.grpc_server import start_grpc

                    grpc = await start_grpc(
                        service, host=host, port=grpc_port, authorize=None, tls=None
                    )
                    logger.info("gRPC at %s:%d", host, grpc.port)
                    stop = grpc.stop
                logger.info("Serving %s at %s", service.model_names[0], _url_of(listener))
                return stop

            run_server(app, listener, model.close, start)


def _listen(host: str, port: int) -> socket.socket:
    """Connections wait in the backlog until the model is ready."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise LoadError(f"cannot listen on {host}: no such host; choose another --host") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        message = f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        raise LoadError(message) from None


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _load_in_background(engine: EngineConfig) -> "Future[LoadedModel]":
    result: Future[LoadedModel] = Future()

    def work() -> None:
        try:
            from truetoken.loading import load

            result.set_result(load(engine))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="truetoken-load", daemon=True).start()
    return result

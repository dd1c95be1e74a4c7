"""`truetoken serve`."""

import gc
import importlib
import os
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import engine_flags, flag_groups, service_flags
from truetoken.cli.server_flags import limit_flags, server_flags
from truetoken.config import EngineConfig, Limits, ServiceConfig
from truetoken.server.config import ServerConfig
from truetoken.server.listener import listen

if TYPE_CHECKING:
    from truetoken.cluster.launch import LoadedReplicas
    from truetoken.loading import LoadedModel


_SWITCH_INTERVAL_S = 0.0005
_RAY_CLEANUP_S = 25.0


@flag_groups(engine=engine_flags, config=service_flags, server=server_flags, limits=limit_flags)
def serve(
    engine: EngineConfig,
    config: ServiceConfig,
    server: ServerConfig,
    limits: Limits,
    replicas: Annotated[int | None, Option(help="Run this many engines on Ray.", min=1)] = None,
    ray_address: Annotated[str | None, Option(help="The Ray cluster for the replicas.")] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    config = replace(config, limits=replace(limits, max_logprobs=config.limits.max_logprobs))
    # A thread that returns from the kernels waits this long for the GIL, if another is busy.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Until the server takes over. As a container's first process, we would not hear it otherwise.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen(server.host, server.port) as listener:
        model: LoadedModel | LoadedReplicas
        if replicas is None and ray_address is None:
            model = _load_while_importing(engine)
        else:
            from truetoken.cluster import load_replicas

            model = load_replicas(engine, replicas=replicas or 1, ray_address=ray_address)
        with closing(model):
            from truetoken.server.lifecycle import run_server
            from truetoken.server.monitoring.meter import MeteredClient
            from truetoken.server.monitoring.metrics import Metrics, ModelMetrics
            from truetoken.service import ServedModels, Service

            metrics = Metrics()
            name = (*config.served_model_names, model.card.name)[0]
            client = MeteredClient(model.generator, ModelMetrics(metrics, name))
            service = Service(model.card, model.tokenizer, client, config)
            cleanup_s = _RAY_CLEANUP_S if replicas or ray_address else 0.0
            models = ServedModels([service])
            run_server(models, listener, server, metrics, model.close, cleanup_s=cleanup_s)


def _load_while_importing(engine: EngineConfig) -> "LoadedModel":
    """Reading and packing weights releases the GIL, so it overlaps with the server's imports."""
    result: Future[LoadedModel] = Future()

    def work() -> None:
        try:
            from truetoken.loading import load

            result.set_result(load(engine))
        except BaseException as error:
            result.set_exception(error)

    gc.disable()  # start-up makes many objects and little garbage
    try:
        threading.Thread(target=work, name="truetoken-load", daemon=True).start()
        importlib.import_module("truetoken.server.lifecycle")
        return result.result()
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # a download or a native call cannot be interrupted otherwise
    finally:
        gc.enable()

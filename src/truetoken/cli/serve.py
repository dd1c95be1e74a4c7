"""`truetoken serve`."""

import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import flag_groups, service_flags
from truetoken.cli.lora_flags import LoraFlags, UpdatingOption, lora_flags
from truetoken.cli.model_flags import ModelFlags, model_flags, other_engine_flags
from truetoken.cli.server_flags import limit_flags, server_flags
from truetoken.cli.vllm_flags import vllm_flags
from truetoken.config import EngineConfig, Limits, ServiceConfig
from truetoken.server.config import ServerConfig
from truetoken.server.listener import listen

if TYPE_CHECKING:
    from truetoken.cluster.launch import LoadedReplicas
    from truetoken.loading import LoadedModel


_SWITCH_INTERVAL_S = 0.0005
_RAY_CLEANUP_S = 25.0


@flag_groups(
    chosen=model_flags,
    engine=other_engine_flags,
    config=service_flags,
    lora=lora_flags,
    server=server_flags,
    limits=limit_flags,
    _vllm=vllm_flags,
)
def serve(
    chosen: ModelFlags,
    engine: EngineConfig,
    config: ServiceConfig,
    lora: LoraFlags,
    server: ServerConfig,
    limits: Limits,
    replicas: Annotated[int | None, Option(help="Run this many engines on Ray.", min=1)] = None,
    ray_address: Annotated[str | None, Option(help="The Ray cluster for the replicas.")] = None,
    allow_runtime_lora_updating: UpdatingOption = False,
    _vllm: None = None,
) -> None:
    """Serve one or more models over the OpenAI API. The first is the default."""
    config = replace(config, limits=replace(limits, max_logprobs=config.limits.max_logprobs))
    engines, configs = chosen.configs(engine, config)
    engines, has_replicas = lora.added_to(engines, configs), (replicas, ray_address) != (None, None)
    updates_adapters = lora.check_updating(allow_runtime_lora_updating, has_replicas=has_replicas)
    # A thread that returns from the kernels waits this long for the GIL, if another is busy.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Until the server takes over. As a container's first process, we would not hear it otherwise.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen(server.host, server.port) as listener:
        loaded: Sequence[LoadedModel | LoadedReplicas]
        local: list[LoadedModel] = []
        if not has_replicas:
            loaded = local = _load_while_importing(engines)
            cleanup_s = 0.0
        else:
            from truetoken.cluster import load_replicas

            loaded = load_replicas(engines, replicas=replicas or 1, ray_address=ray_address)
            cleanup_s = _RAY_CLEANUP_S

        def close_all() -> None:
            for model in loaded:
                model.close()

        try:
            from truetoken.cli.services import served_models
            from truetoken.server.lifecycle import run_server
            from truetoken.server.monitoring.metrics import Metrics

            metrics = Metrics()
            models = served_models(loaded, configs, metrics)
            if updates_adapters:  # the base models are listed first
                loaders = (model.adapters.load for model in local)
                models.adapter_loaders.update(zip(models, loaders, strict=False))
            run_server(models, listener, server, metrics, close_all, cleanup_s=cleanup_s)
        finally:
            close_all()


def _load_while_importing(engines: list[EngineConfig]) -> "list[LoadedModel]":
    """Reading and packing weights releases the GIL, so it overlaps with the server's imports."""
    result: Future[list[LoadedModel]] = Future()

    def work() -> None:
        try:
            result.set_result(load_all(engines))
        except BaseException as error:
            result.set_exception(error)

    gc.disable()  # start-up makes many objects and little garbage
    try:
        # First and alone, so that the packing starts while there are imports left to overlap.
        from truetoken.loading import load_all

        threading.Thread(target=work, name="truetoken-load", daemon=True).start()
        importlib.import_module("truetoken.server.lifecycle")
        return result.result()
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # a download or a native call cannot be interrupted otherwise
    finally:
        gc.freeze()  # or the first collection would walk it all
        gc.enable()

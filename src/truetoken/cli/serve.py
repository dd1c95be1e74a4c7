"""`truetoken serve`."""

import gc
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from truetoken import __version__
from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import changed_flag
from truetoken.cli.model_flags import ModelFlags, SharedEngineConfig, shared_configs
from truetoken.config import ClusterConfig, EngineConfig, OnDemandConfig, ServiceConfig
from truetoken.errors import LoadError
from truetoken.server.config import ServerConfig
from truetoken.server.listener import listen
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken.server.lifecycle import Server

logger = logging.getLogger(__name__)

_SWITCH_INTERVAL_S = 0.0005
_RAY_CLEANUP_S = 25.0
_SAVING_S = 30.0  # for what is left to write of the cache on disk


@dataclass(frozen=True, kw_only=True)
class ServeFlags:
    allow_runtime_lora_updating: bool = flag(
        False,
        Topic.ADAPTERS,
        "Let any client load adapters from this machine or the Hub, and unload them.",
        variable="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    )

    def updates_adapters(self, chosen: ModelFlags, cluster: ClusterConfig) -> bool:
        """Whether clients may load adapters. Raises LoadError if that cannot work."""
        is_enabled = chosen.enable_lora or bool(chosen.lora_modules)
        if self.allow_runtime_lora_updating and not is_enabled:
            logger.warning("--allow-runtime-lora-updating has no effect without --enable-lora")
        elif self.allow_runtime_lora_updating and cluster.has_replicas:
            raise LoadError(
                "--allow-runtime-lora-updating does not work with --replicas; "
                "name the adapters in --lora-modules"
            )
        return self.allow_runtime_lora_updating and is_enabled


def serve(
    chosen: ModelFlags,
    engine: SharedEngineConfig,
    service: ServiceConfig,
    server: ServerConfig,
    cluster: ClusterConfig,
    flags: ServeFlags,
    demand: OnDemandConfig,
) -> None:
    """Serve one or more models over the OpenAI API. The first is the default."""
    named = chosen.configs(engine, service, may_be_empty=demand.on_demand)
    _check_on_demand(demand, chosen, engine, cluster)
    updates_adapters, server = flags.updates_adapters(chosen, cluster), server.checked()
    for _, own in named:
        if own.tool_call_parser or own.reasoning_parser:
            from truetoken.chat.parsers import Parsers

            # This refuses an unknown name before the models load.
            Parsers(own.tool_call_parser, own.reasoning_parser)
    # A thread that returns from the kernels waits this long for the GIL, if another is busy.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with listen(server.host, server.port) as listener, ExitStack() as stack:
        _stop_on_signals(is_orderly=cluster.has_replicas)
        names = ", ".join(own.model for own, _ in named)
        logger.info(
            "truetoken %s is %s",
            __version__,
            "starting" if demand.on_demand else f"loading {names}",
        )
        gc.disable()  # start-up makes many objects and little garbage
        # Imported first and alone, so that packing weights, which releases the GIL, overlaps with
        # the server's imports.
        from truetoken.cluster import load_models

        importer = stack.enter_context(ThreadPoolExecutor(1, "truetoken-import"))
        starting = importer.submit(_start_server, listener, server)
        stack.callback(lambda: starting.result().close())
        cleanup_s = _RAY_CLEANUP_S * cluster.has_replicas + _SAVING_S * bool(engine.kv_cache_dir)
        if demand.on_demand:
            running = starting.result()
            from truetoken.cli.services import serving
            from truetoken.on_demand.served import OnDemandModels

            metered = partial(serving, metrics=running.metrics)
            offered = OnDemandModels(named, shared_configs(engine, service), demand, metered)
            stack.callback(offered.close)
            return running.serve(offered, offered.close, cleanup_s=cleanup_s)
        loaded = load_models([own for own, _ in named], cluster)

        def close_all() -> None:
            for model in loaded:
                model.close()

        stack.callback(close_all)
        running = starting.result()
        from truetoken.cli.services import served_models

        models = served_models(loaded, [own for _, own in named], running.metrics)
        if updates_adapters:  # the base models are listed first
            loaders = (model.adapters.load for model in loaded if model.adapters)
            models.adapter_loaders.update(zip(models, loaders, strict=False))
        return running.serve(models, close_all, cleanup_s=cleanup_s)


def _check_on_demand(
    demand: OnDemandConfig, chosen: ModelFlags, engine: EngineConfig, cluster: ClusterConfig
) -> None:
    if not demand.on_demand:
        if stray := changed_flag(demand, OnDemandConfig()):
            raise LoadError(f"{stray} needs --on-demand")
    elif cluster.has_replicas:
        raise LoadError("--on-demand does not work with --replicas")
    elif chosen.lora_modules or chosen.enable_lora:
        raise LoadError("with --on-demand, name an adapter as a model, not in --lora-modules")
    elif engine.kv_cache_memory:
        raise LoadError("with --on-demand, --memory-budget takes the place of --kv-cache-memory")


def _stop_on_signals(*, is_orderly: bool) -> None:
    """Holds until the server takes over. A container's first process must ask for SIGTERM.

    A download cannot be interrupted, so the process just ends. Only Ray needs an orderly stop.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            number, signal.default_int_handler if is_orderly else lambda *_: os._exit(INTERRUPTED)
        )


def _start_server(listener: socket.socket, config: ServerConfig) -> "Server":
    try:
        from truetoken.server.lifecycle import Server

        return Server(listener, config)
    finally:
        gc.freeze()  # or the first collection would walk it all
        gc.enable()

"""From a configuration to running replicas."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from truetoken.backends.selection import open_tokenizer
from truetoken.cards import ModelCard
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.cluster.client import ClusterClient
from truetoken.cluster.runtime import joined_ray, local_ray, require_ray
from truetoken.config import EngineConfig
from truetoken.errors import LoadError
from truetoken.machine import available_memory
from truetoken.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedReplicas:
    card: ModelCard
    tokenizer: Tokenizer
    engine: ClusterClient
    _resources: ExitStack
    _closing: threading.Lock
    adapters: None = None  # replicas load no adapters but those of their configuration

    def close(self) -> None:
        """Ends a Ray that we started, and on any other removes our applications alone."""
        with self._closing:
            self._resources.close()


def load_replicas(
    configs: Sequence[EngineConfig], *, replicas: int, ray_address: str | None
) -> list[LoadedReplicas]:
    """Starts Ray on this machine, or joins it at `ray_address`. Raises LoadError.

    Every replica holds all the models, so closing one of them closes all.
    """
    require_ray()
    _check(configs[0], replicas, is_local=ray_address is None)
    checkpoints = [
        open_checkpoint(c.model, c.revision, c.download_dir, mmproj=c.mmproj) for c in configs
    ]
    tokenizers = list(map(open_tokenizer, checkpoints, configs))
    configs = list(map(_anchored, configs))
    with ExitStack() as stack:
        if ray_address is None:
            stack.enter_context(local_ray(replicas, use_gpus=configs[0].device == "cuda"))
        else:
            stack.enter_context(joined_ray(ray_address))
        from truetoken.cluster.deployment import deploy  # imports Ray, which is now configured

        links = stack.enter_context(deploy(configs, replicas, is_private=ray_address is None))
        clients = [
            stack.enter_context(closing(ClusterClient(*parts)))
            for parts in zip(links, configs, tokenizers, strict=True)
        ]
        resources, lock = stack.pop_all(), threading.Lock()
    return [
        LoadedReplicas(replace(client.card, name=source.name), tokenizer, client, resources, lock)
        for client, source, tokenizer in zip(clients, checkpoints, tokenizers, strict=True)
    ]


def _check(config: EngineConfig, replicas: int, *, is_local: bool) -> None:
    if replicas < 1:
        raise LoadError(f"--replicas must be at least 1, and is {replicas}")
    if config.device.startswith("cuda:"):
        raise LoadError("Ray gives each replica a GPU of its own, so use --device cuda")
    if is_local and config.device == "cpu" and config.kv_cache_memory:
        wanted, free = replicas * config.kv_cache_memory, available_memory()
        if wanted > free:
            raise LoadError(
                f"too little memory: --kv-cache-memory asks for {wanted >> 20:,} MiB over "
                f"{replicas} replicas, and {free >> 20:,} MiB are available"
            )


def _anchored(config: EngineConfig) -> EngineConfig:
    """The config with absolute paths, since a replica has a working directory of its own."""

    def absolute(name: str) -> str:
        before = name.rpartition(":")[0]  # the name may be FOLDER:Q4_K_M
        is_local = Path(name).exists() or (before and Path(before).exists())
        return str(Path(name).absolute()) if is_local else name

    def folder(path: str | None) -> str | None:
        return path and str(Path(path).expanduser().absolute())

    return replace(
        config,
        model=absolute(config.model),
        tokenizer=config.tokenizer and absolute(config.tokenizer),
        mmproj=folder(config.mmproj),
        draft_model=config.draft_model and absolute(config.draft_model),
        lora_modules=tuple((name, absolute(path)) for name, path in config.lora_modules),
        download_dir=folder(config.download_dir),
        kv_cache_dir=folder(config.kv_cache_dir),
    )

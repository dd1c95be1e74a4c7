"""From a configuration to running replicas."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from truetoken.backends.selection import open_tokenizer
from truetoken.checkpoints.checkpoint import open_checkpoint
from truetoken.cluster.client import ClusterClient
from truetoken.cluster.runtime import joined_ray, local_ray, require_ray
from truetoken.config import EngineConfig
from truetoken.errors import LoadError
from truetoken.machine import available_memory
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import ModelCard


@dataclass(frozen=True)
class LoadedReplicas:
    card: ModelCard
    tokenizer: Tokenizer
    generator: ClusterClient
    _resources: ExitStack
    _closing: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        """Ends a Ray that we started, and on any other removes our applications alone."""
        with self._closing:
            self._resources.close()


def load_replicas(
    config: EngineConfig, *, replicas: int, ray_address: str | None
) -> LoadedReplicas:
    """Starts Ray on this machine, or joins it at `ray_address`. Raises LoadError."""
    require_ray()
    _check(config, replicas, is_local=ray_address is None)
    checkpoint = open_checkpoint(config.model, config.revision)
    tokenizer = open_tokenizer(checkpoint, config)
    draft = config.draft_model and _anchored(config.draft_model)
    config = replace(config, model=_anchored(config.model), draft_model=draft)
    with ExitStack() as stack:
        if ray_address is None:
            stack.enter_context(local_ray(replicas, use_gpus=config.device == "cuda"))
        else:
            stack.enter_context(joined_ray(ray_address))
        from truetoken.cluster.deployment import deploy  # imports Ray, which is now configured

        links = stack.enter_context(deploy(config, replicas, is_private=ray_address is None))
        cluster = ClusterClient(links, config, tokenizer)
        stack.callback(cluster.close)
        card = replace(cluster.card, name=checkpoint.name)
        return LoadedReplicas(card, tokenizer, cluster, stack.pop_all())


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


def _anchored(model: str) -> str:
    """A replica has a working directory of its own."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model

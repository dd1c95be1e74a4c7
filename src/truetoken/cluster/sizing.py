"""How many of a cluster's CPUs each replica reserves, and what it may use of its machine."""

from collections.abc import Sequence
from dataclasses import replace

from truetoken.config import EngineConfig
from truetoken.errors import LoadError


def cpus_per_replica(free_cpus: Sequence[float], replicas: int, threads: int | None) -> int:
    """The CPUs to reserve: `threads`, or the most that lets all fit. `free_cpus` is by node."""
    for cpus in [threads] if threads else range(int(max(free_cpus, default=0)), 0, -1):
        if sum(free // cpus for free in free_cpus) >= replicas:
            return cpus
    free = ", ".join(f"{cpus:g}" for cpus in sorted(free_cpus, reverse=True)[:16])
    raise LoadError(
        f"the Ray cluster has no room for {replicas} replicas of {threads or 1} CPUs "
        f"(free by node: {free}); lower --replicas or --threads"
    )


def with_share_of_cores(config: EngineConfig, share: float, cores: int) -> EngineConfig:
    """The config with threads for the `share` of a machine's `cores` that the replica reserved."""
    return replace(config, threads=config.threads or max(1, int(cores * share + 1e-9)))

"""Engine replicas on Ray Serve, behind the same `EngineClient` as an engine in this process.

    Service -> ClusterClient -> Dispatcher -> ReplicaClient -> Ray Serve -> ReplicaServer -> engine

The caller's own process is the ingress. `routing` picks a replica, and `replay` continues a reply
that a lost replica began. Only `runtime`, `deployment` and `ray_internals` know of Ray.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from truetoken.config import ClusterConfig, EngineConfig
from truetoken.loading import LoadedModel, load_all

if TYPE_CHECKING:
    from truetoken.cluster.launch import LoadedReplicas


def load_models(
    configs: Sequence[EngineConfig], cluster: ClusterConfig
) -> "Sequence[LoadedModel | LoadedReplicas]":
    """Loads the models on replicas if `cluster` asks for that, and otherwise in this process."""
    if not cluster.has_replicas:
        return load_all(configs)
    from truetoken.cluster.launch import load_replicas

    return load_replicas(configs, replicas=cluster.replicas or 1, ray_address=cluster.ray_address)

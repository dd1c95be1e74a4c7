"""Engine replicas on Ray Serve, behind the same `EngineClient` as an engine in this process.

    Service -> ClusterClient -> Dispatcher -> ReplicaClient -> Ray Serve -> ReplicaServer -> engine

The server's own process is the ingress. `routing` picks a replica, and `replay` continues a reply
that a lost replica began. Only `runtime`, `deployment` and `ray_internals` know of Ray.
"""

from truetoken.cluster.launch import load_replicas

__all__ = ["load_replicas"]

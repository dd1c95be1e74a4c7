"""Engine replicas on Ray Serve, behind the same `EngineClient` as an engine in this process.

    service -> Fleet -> Dispatcher -> Member -> Link -> (Ray Serve) -> Host -> Runner

`routing` picks a replica and `replay` joins a reply that a lost replica began. Only `runtime` and
`deployment` know of Ray.
"""

from truetoken.cluster.launch import load_replicas

__all__ = ["load_replicas"]

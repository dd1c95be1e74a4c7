"""Everything of Ray's that we use or override although it is not public.

Most of it keeps a private Ray on loopback and away from the clouds' metadata addresses, for which
Ray has no setting. Ray is imported late, since it reads its environment on import.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any


def stay_on_loopback() -> None:
    """Stops Ray from swapping a loopback address for the one that reaches a public DNS server."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, on Linux too


def node_address_option(ip: str) -> dict[str, str]:
    """The argument of `ray.init` that sets the node's address."""
    return {"_node_ip_address": ip}


@contextlib.contextmanager
def without_dashboard_processes() -> Iterator[None]:
    """Keeps Ray from starting the dashboard processes that `include_dashboard=False` leaves."""
    node, utils = import_module("ray._private.node"), import_module("ray._private.utils")
    with (
        # The API server asks three clouds' metadata addresses, even with usage statistics off.
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
        # Believing its packages missing, the node's agent opens no ports. It also starts at once,
        # where the full one can miss Ray's fixed deadline of 15 s on a busy machine.
        _replaced(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def cluster_messages_to(log: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Redirects what Ray reports of its cluster, such as a dead node.

    Even with `log_to_driver=False`, Ray prints that to standard output, where a job's rows go.
    """

    def report(data: dict[str, Any], ignore_prefix: bool) -> None:
        log(" ".join(" ".join(data["lines"]).split()))

    return _replaced(import_module("ray._private.worker"), "print_to_stdstream", report)


def keep_serve_on_the_node_address() -> None:
    """Binds a replica's gRPC port to the node's address. Serve would use every interface."""
    replica: Any = import_module("ray.serve._private.replica")
    add_port, ip = replica.add_port_to_grpc_server, import_module("ray.util").get_node_ip_address()
    address = f"[{ip}]:0" if ":" in ip else f"{ip}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def free_resources_by_node() -> list[dict[str, float]]:
    return list(import_module("ray._private.state").available_resources_per_node().values())


def start_deleting(application: str) -> None:
    """Deletes a Serve application without waiting, so that a replica can delete its own."""
    import_module("ray.serve").delete(application, _blocking=False)


@contextlib.contextmanager
def _replaced(owner: object, name: str, stand_in: Callable[..., object]) -> Iterator[None]:
    original = getattr(owner, name)  # fails if Ray has moved it
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, original)

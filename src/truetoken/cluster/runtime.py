"""Starts a private Ray on this machine, or joins a cluster, and leaves again."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import psutil

from truetoken.cluster import ray_internals
from truetoken.errors import LoadError, MissingExtraError

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5.0
_START_TIMEOUT_S = 120.0
_EXIT_TIMEOUT_S = 5.0
_OBJECT_STORE_BYTES = 256 << 20  # only messages pass through it; Ray would take 30% of the memory


def require_ray() -> None:
    # `ray` without its own extra `serve` lacks the second.
    if not (find_spec("ray") and find_spec("aiohttp")):
        raise MissingExtraError.naming("ray", "--replicas and --ray-address need Ray Serve")


def ray_error_cause(error: BaseException) -> str:
    """The last line of a Ray error, which names the cause. The rest is a traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:300] if lines else type(error).__name__


@contextlib.contextmanager
def local_ray(num_cpus: int, *, use_gpus: bool) -> Iterator[None]:
    """A Ray that listens on loopback, contacts nothing else and dies with this process."""
    _configure(on_loopback=True)
    # Without a token, any user of this machine could run code through Ray's ports.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    options = {
        "address": "local",
        "num_cpus": num_cpus,
        "num_gpus": None if use_gpus else 0,
        "resources": {"TPU": 0},  # describing a TPU would ask the cloud's metadata service
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        **ray_internals.node_address_option(_LOOPBACK),
    }
    before = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        started: list[psutil.Process] = []
        stack.callback(_reap, started)
        with ray_internals.without_dashboard_processes():
            stack.enter_context(_connection(options, "cannot start Ray"))
        roots = set(psutil.Process().children()) - before
        stack.callback(lambda: started.extend(_with_descendants(roots)))
        yield


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    own_ip = _own_ip_towards(address)
    _configure(on_loopback=ipaddress.ip_address(own_ip).is_loopback)
    options = {"address": address, **ray_internals.node_address_option(own_ip)}
    with _connection(options, f"cannot join the Ray cluster at {address}"):
        yield


def _configure(*, on_loopback: bool) -> None:
    """Sets the environment that Ray reads when it is imported, and that its processes inherit."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would copy the working directory and build an environment per worker.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if on_loopback:
        ray_internals.stay_on_loopback()


def _own_ip_towards(address: str) -> str:
    """This machine's address on the way to the head node. Fails at once if nobody listens there."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise LoadError(f"--ray-address must be the head node's HOST:PORT, and is {address!r:.80}")
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as connection:
            return str(connection.getsockname()[0])
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).lower()
        raise LoadError(f"cannot reach a Ray cluster at {address}: {reason}") from None


@contextlib.contextmanager
def _connection(options: dict[str, Any], failure: str) -> Iterator[None]:
    """Connects to Ray from a thread that stays alive for the whole block.

    Linux kills Ray's processes when the thread that started them ends.
    """
    import ray

    connected: Future[None] = Future()
    leaving = threading.Event()

    def stay() -> None:
        with ray_internals.cluster_messages_to(lambda text: logger.info("Ray: %s", text)):
            try:
                ray.init(**options, logging_level=logging.CRITICAL, log_to_driver=False)
            except Exception as error:
                connected.set_exception(error)
            else:
                connected.set_result(None)
                leaving.wait()
                ray.shutdown()

    thread = threading.Thread(target=stay, name="truetoken-ray", daemon=True)
    thread.start()
    try:
        try:
            connected.result(_START_TIMEOUT_S)
        except Exception as error:
            reason = ray_error_cause(error) if connected.done() else "it does not answer"
            raise LoadError(f"{failure}: {reason}") from None
        yield
    finally:
        leaving.set()
        if connected.done():
            thread.join()


def _with_descendants(roots: set[psutil.Process]) -> Iterator[psutil.Process]:
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield root
            yield from root.children(recursive=True)


def _reap(processes: list[psutil.Process]) -> None:
    """Kills Ray's workers and agents, which would outlive its shutdown until they noticed it."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_TIMEOUT_S)

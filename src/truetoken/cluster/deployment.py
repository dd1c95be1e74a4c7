"""The replicas on Ray Serve.

Serve picks among a deployment's replicas by itself, and sees no prompts. So each of ours is an
application with a single replica, which Serve places, checks and restarts.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle

from truetoken.cluster import ray_internals
from truetoken.cluster.protocol import Hello, Link, ReplicaCommand, ReplicaReport
from truetoken.cluster.replica_server import LogBuffer, ReplicaServer
from truetoken.cluster.runtime import ray_error_cause
from truetoken.cluster.sizing import cpus_per_replica, with_share_of_cores
from truetoken.config import EngineConfig
from truetoken.errors import EngineDeadError, LoadError, TruetokenError
from truetoken.loading import LoadedModel, load_all
from truetoken.machine import usable_cores

logger = logging.getLogger(__name__)

_LEASE_S = 300.0  # a replica that has not heard from its server for this long removes itself
_FIRST_LEASE_S = 3600.0  # the server first calls when the slowest replica has loaded
_CLOSE_S = 20.0
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


class Replica:
    """One replica, in a Ray worker. A failure to load is kept for the ingress to report."""

    def __init__(self, configs: Sequence[EngineConfig], cpus: int) -> None:
        ray_internals.keep_serve_on_the_node_address()
        logs = LogBuffer()
        logging.getLogger("truetoken").addHandler(logs)
        logging.getLogger("truetoken").setLevel(logging.INFO)
        logger.info("Process %d on %s", os.getpid(), socket.gethostname())
        share = cpus / _cpus_of_this_node()
        configs = [with_share_of_cores(config, share, usable_cores()) for config in configs]
        self._servers: list[ReplicaServer] = []  # one for each model
        self._models: list[LoadedModel] = []
        self._failure: str | None = None
        try:
            self._models = load_all(
                [replace(config, max_queued_seqs=sys.maxsize) for config in configs],
                memory_share=1.0 if configs[0].device == "cuda" else share,
            )
            self._servers = [ReplicaServer(m.card, m.engine, logs) for m in self._models]
        except LoadError as error:
            self._failure = str(error)
        self._was_called = False
        self._lease_end = time.monotonic() + _FIRST_LEASE_S

    async def call(self, model: int, method: str, *arguments: object) -> object:
        self._was_called, self._lease_end = True, time.monotonic() + _LEASE_S
        if self._failure is not None:
            raise LoadError(self._failure)
        return await getattr(self._servers[model], method)(*arguments)

    async def close(self) -> None:
        """Stops the engines, which then write what is left of their caches to the disk."""
        self._servers = []  # or the health check would have Serve replace the replica meanwhile
        for model in self._models:
            await asyncio.to_thread(model.close)

    async def check_health(self) -> None:
        """Serve's health check. Serve replaces a replica for which this raises."""
        if self._was_called and self._failure is not None:
            raise LoadError(self._failure)
        if time.monotonic() > self._lease_end:
            # Applications outlive whoever deployed them, and a killed server cannot clean up.
            name = serve.get_replica_context().app_name
            await asyncio.to_thread(ray_internals.start_deleting, name)
        else:
            for server in self._servers:
                server.check_engine()


def _cpus_of_this_node() -> float:
    own = ray.get_runtime_context().get_node_id()
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return float(next(node for node in nodes if node["NodeID"] == own)["Resources"]["CPU"])


class ServeLink:
    def __init__(self, handle: DeploymentHandle[Any], model: int) -> None:
        self._handle, self._model = handle, model

    async def open(self) -> Hello:
        return cast(Hello, await self._call("open"))

    async def send(self, session: str, commands: Sequence[ReplicaCommand]) -> None:
        await self._call("send", session, commands)

    async def poll(self, session: str) -> ReplicaReport:
        return cast(ReplicaReport, await self._call("poll", session))

    async def watch(self, session: str) -> None:
        await self._call("watch", session)

    async def _call(self, method: str, *arguments: object) -> object:
        response: Any = self._handle.call.remote(self._model, method, *arguments)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()  # or Serve would deliver it to the replica's successor
            raise
        except RayActorError:
            raise EngineDeadError("its process has ended or cannot be reached") from None
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, TruetokenError) else error from None


@contextlib.contextmanager
def deploy(
    configs: Sequence[EngineConfig], replicas: int, *, is_private: bool
) -> Iterator[list[list[Link]]]:
    """Gives each model its links to the replicas.

    A private Ray has one CPU for each replica, and takes the replicas with it when it ends.
    """
    config = configs[0]
    nodes = ray_internals.free_resources_by_node()
    free_cpus = [node.get("CPU", 0) for node in nodes]
    cpus = 1 if is_private else cpus_per_replica(free_cpus, replicas, config.threads)
    gpus = int(config.device == "cuda")
    if (free := sum(node.get("GPU", 0) for node in nodes)) < gpus * replicas:
        raise LoadError(f"{replicas} replicas need a GPU each, and Ray has {free:g} free")
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        max_ongoing_requests=64 * len(configs),  # messages, each with any number of sequences
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=0.5,  # the ingress drains, and replays what is cut off
        logging_config=_QUIET,
    )
    prefix = f"truetoken-{secrets.token_hex(4)}"
    targets = [
        serve.RunTarget(deployment.bind(configs, cpus), f"{prefix}-{number}", None)
        for number in range(replicas)
    ]
    logger.info("Starting %d replicas as the Ray Serve applications %s-*", replicas, prefix)
    try:
        handles = _run(targets)
        yield [[ServeLink(handle, model) for handle in handles] for model in range(len(configs))]
        if config.kv_cache_dir:
            _close_engines(handles)
    finally:
        if not is_private:
            _delete([target.name for target in targets])


def _run(targets: list[serve.RunTarget]) -> list[DeploymentHandle[Any]]:
    # Serve resets its logger's level, and would report here every replica that it cannot reach.
    logging.getLogger("ray.serve").disabled = True
    try:
        serve.start(proxy_location="Disabled")
        return serve.run_many(targets)
    except Exception as error:
        raise LoadError(f"a replica cannot start: {ray_error_cause(error)}") from None


def _close_engines(handles: list[DeploymentHandle[Any]]) -> None:
    deadline = time.monotonic() + _CLOSE_S
    responses: list[Any] = [handle.close.remote() for handle in handles]
    for response in responses:
        try:
            response.result(timeout_s=max(0.0, deadline - time.monotonic()))
        except Exception as error:
            logger.warning("A replica may not have saved all of its cache: %r", error)


def _delete(names: list[str]) -> None:
    for name in names:
        try:
            serve.delete(name)
        except Exception as error:
            logger.warning("The application %s was not removed: %s", name, ray_error_cause(error))

"""Starts and stops the gRPC server. Importing this module needs no extra."""

import asyncio
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from truetoken.errors import LoadError, MissingExtraError
from truetoken.server.config import ServerConfig
from truetoken.service import ServedModels

if TYPE_CHECKING:
    import grpc

_MAX_OPTION = 2**31 - 1
_KEEPALIVE_MS = 300_000
_MAX_PENDING_S = 600


@dataclass(frozen=True)
class GrpcServer:
    port: int
    _server: "grpc.aio.Server"
    _stopping: asyncio.Event

    async def stop(self, grace_s: float) -> None:
        """Takes no new calls, and cancels those that still run after `grace_s`."""
        self._stopping.set()
        await self._server.stop(grace_s)


async def start_grpc(models: ServedModels, config: ServerConfig) -> GrpcServer:
    """Serves on the running loop, at `config.grpc_port`. Raises LoadError."""
    # gRPC's core would write lines of its own about faults that we report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        import grpc

        from truetoken.api.caikit.descriptors import load_pool
        from truetoken.api.caikit.grpc_nlp import nlp_methods
        from truetoken.server.grpc.calls import Calls
        from truetoken.server.grpc.standard import health_methods, reflection_methods
    except ModuleNotFoundError as error:
        raise MissingExtraError.naming("grpc", f"--grpc-port needs {error.name}") from None

    address, tls = _free_address(config.host, config.grpc_port or 0), config.tls
    credentials = grpc.ssl_server_credentials([_key_and_certificate(*tls)]) if tls else None
    max_body_bytes, timeout_ms = models.limits.max_body_bytes, int(config.client_timeout_s * 1000)
    limits = {
        "grpc.max_receive_message_length": max_body_bytes,
        "grpc.max_allowed_incoming_connections": config.max_connections,
        # By default gRPC cancels calls that wait for a busy loop: past 1,000 of them, or 30 s.
        "grpc.server.max_pending_requests": config.max_connections + 1,
        "grpc.server.max_pending_requests_hard_limit": 2 * config.max_connections + 1,
        "grpc.server_max_unrequested_time_in_server": _MAX_PENDING_S,
        "grpc.server_handshake_timeout_ms": timeout_ms,
        "grpc.max_connection_idle_ms": timeout_ms,
        "grpc.keepalive_time_ms": _KEEPALIVE_MS,  # finds the peers that are gone
    }
    pool, stopping = load_pool(), asyncio.Event()
    methods = nlp_methods(models, pool) | health_methods(models, stopping)
    server = grpc.aio.server(
        handlers=[Calls(methods | reflection_methods(pool), config, max_body_bytes)],
        options=[
            ("grpc.so_reuseport", 0),  # or two servers would share a port and split its calls
            *((name, min(value, _MAX_OPTION)) for name, value in limits.items()),
        ],
    )
    try:
        if credentials:
            bound = server.add_secure_port(address, credentials)
        else:
            bound = server.add_insecure_port(address)
    except RuntimeError:
        raise LoadError(f"cannot listen for gRPC on {address}") from None
    await server.start()
    return GrpcServer(bound, server, stopping)


def _free_address(host: str, port: int) -> str:
    """One numeric address that can be bound.

    gRPC gives no reason for a failure, and is content if it gets any one of a name's addresses.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            numeric = probe.getsockname()[0]
    except (OSError, OverflowError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else error
        raise LoadError(f"cannot listen for gRPC on {host}:{port}: {reason}") from None
    return f"[{numeric}]:{port}" if family == socket.AF_INET6 else f"{numeric}:{port}"


def _key_and_certificate(key: Path, certificate: Path) -> tuple[bytes, bytes]:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return key.read_bytes(), certificate.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot use {key} and {certificate} for gRPC: {error}") from None

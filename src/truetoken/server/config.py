"""What an operator decides about the server: where it listens, who may call, and how it stops."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Tls(NamedTuple):
    keyfile: Path
    certfile: Path


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    root_path: str = ""  # empty, or with a slash in front and none behind
    tls: Tls | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # empty: anyone may call
    allowed_hosts: tuple[str, ...] = ()  # in lower case, without ports
    allowed_origins: tuple[str, ...] = ()  # as browsers spell them
    max_connections: int = 8192
    client_timeout_s: float = 60.0
    shutdown_timeout_s: float = 30.0
    log_requests: bool = True

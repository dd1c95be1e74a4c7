"""What an operator decides about the server: where it listens, who may call, and how it stops."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from truetoken.errors import LoadError
from truetoken.server.key_sources import NamedKey, keys_in_environment, parse_key, read_key_file
from truetoken.server.listener import is_loopback
from truetoken.server.tls import Tls, check_tls
from truetoken.settings import Topic, flag


def _parse_root_path(text: str) -> str:
    if not re.fullmatch(r"[\w./~-]*", text, re.ASCII):
        raise ValueError(f"it must be a path such as /llm, not {text!r}")
    return f"/{text.strip('/')}".removesuffix("/")


def _items(value: str) -> list[str]:
    """Splits a flag's value: one item, several with commas, or (as in vLLM) a JSON list."""
    if not re.match(r"""\s*\[\s*["'\]]""", value):
        return value.replace(",", " ").split()
    try:
        return list(map(str, json.loads(value)))
    except (ValueError, RecursionError):
        raise ValueError(f"{value} is not a valid JSON list") from None


def _parse_hosts(value: str) -> list[str]:
    hosts = []
    for text in _items(value):
        match = re.fullmatch(r"\*|([\w.-]+?)\.?(?::\d+)?|\[([\da-f:]+)\](?::\d+)?", text.lower())
        if match is None:
            raise ValueError(f"it takes names such as llm.example.com or *, not {text!r}")
        hosts.append(match[1] or match[2] or "*")
    return hosts


def _parse_origins(value: str) -> list[str]:
    origins = []
    for text in _items(value):
        origin = text.lower().removesuffix("/")
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", origin):
            raise ValueError(f"it takes the likes of https://example.com, not {text!r}")
        default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
        origins.append(origin.removesuffix(default_port))
    return origins


@dataclass(frozen=True, kw_only=True, repr=False)  # it holds the keys
class ServerConfig:
    host: str = flag("127.0.0.1", Topic.NETWORK, "The address to listen on.")
    port: int = flag(8000, Topic.NETWORK, "0 picks a free port.", low=0, high=65535)
    grpc_port: int | None = flag(
        None, Topic.NETWORK, "Also serve caikit's gRPC; 0 picks a free port.", low=0, high=65535
    )
    # Empty, or with a slash in front and none behind.
    root_path: str = flag(
        "", Topic.NETWORK, "The prefix under which a proxy serves it.", parse=_parse_root_path
    )
    ssl_certfile: Path | None = flag(
        None, Topic.NETWORK, "The TLS certificate chain, as PEM.", metavar="FILE"
    )
    ssl_keyfile: Path | None = flag(
        None, Topic.NETWORK, "The TLS private key, as PEM.", metavar="FILE"
    )
    shutdown_timeout_s: float = flag(
        30,
        Topic.NETWORK,
        "The time that running requests get after SIGTERM.",
        "--shutdown-timeout",
        metavar="SECONDS",
        low=0,
        high=10**6,
    )
    log_requests: bool = flag(
        True,
        Topic.NETWORK,
        "Log no line per request.",
        *("--no-request-log", "--disable-uvicorn-access-log"),
    )
    api_keys: tuple[str, ...] = flag(
        (),
        Topic.ACCESS,
        "Keys, of which a client must send one; by default from TRUETOKEN_API_KEY.",
        "--api-key",
        parse=parse_key,
        metavar="KEY",
        takes_many=True,
    )
    file_keys: tuple[NamedKey, ...] = flag(
        (),
        Topic.ACCESS,
        "A file with a key on each line, which may follow a name for logs and metrics.",
        "--api-key-file",
        parse=read_key_file,
        metavar="FILE",
    )
    share_prefix_cache: bool = flag(
        False, Topic.ACCESS, "Let all keys share cached prompts, and so guess at each other's."
    )
    public_metrics: bool = flag(False, Topic.ACCESS, "Serve /metrics without a key.")
    # In lower case, without ports.
    allowed_hosts: tuple[str, ...] = flag(
        (),
        Topic.ACCESS,
        "Names by which clients reach the server, or *.",
        parse=_parse_hosts,
        metavar="NAME",
        takes_many=True,
    )
    # As browsers spell them.
    allowed_origins: tuple[str, ...] = flag(
        (),
        Topic.ACCESS,
        "Web origins that may call the server (CORS), or *.",
        parse=_parse_origins,
        metavar="ORIGIN",
        takes_many=True,
    )
    max_connections: int = flag(
        8192, Topic.LIMITS, "The most HTTP connections; also of gRPC's, and of its calls.", low=1
    )
    client_timeout_s: float = flag(
        60,
        Topic.LIMITS,
        "The time for which a client may stall a request or its reply.",
        "--client-timeout",
        metavar="SECONDS",
        low=1,
        high=10**6,
    )

    @property
    def keys(self) -> tuple[NamedKey, ...]:
        """Every key. Where there is none, anyone may call."""
        return (*(NamedKey(None, key) for key in self.api_keys), *self.file_keys)

    @property
    def tls(self) -> Tls | None:
        if self.ssl_certfile is None:
            return None
        keyfile = self.ssl_keyfile or self.ssl_certfile  # one file may hold both
        return Tls(keyfile.expanduser(), self.ssl_certfile.expanduser())

    def checked(self) -> "ServerConfig":
        """This configuration with the environment's keys, if it has none. Raises LoadError."""
        if self.ssl_keyfile is not None and self.ssl_certfile is None:
            raise LoadError("--ssl-keyfile needs --ssl-certfile")
        if self.tls:
            check_tls(self.tls)
        owners: dict[str, str | None] = {}
        for name, key in self.keys:
            if owners.setdefault(key, name) != name:
                raise LoadError(f"the key of {name or owners[key]} is given for another caller too")
        if self.keys:
            return self
        return replace(self, api_keys=keys_in_environment(is_exposed=not is_loopback(self.host)))

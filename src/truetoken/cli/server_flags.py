"""The flags that only `truetoken serve` has."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from truetoken.cli.flags import parse_size
from truetoken.config import Limits
from truetoken.errors import LoadError
from truetoken.server.config import ServerConfig, Tls

_KEY_VARIABLES = ("TRUETOKEN_API_KEY", "VLLM_API_KEY")
_SIZE: dict[str, Any] = {"parser": parse_size, "metavar": "SIZE"}
_PORT: dict[str, Any] = {"min": 0, "max": 65535}


def server_flags(
    host: Annotated[str, Option(help="The address to listen on.")] = ServerConfig.host,
    port: Annotated[int, Option(help="0 picks a free port.", **_PORT)] = ServerConfig.port,
    grpc_port: Annotated[
        int | None, Option(help="Also serve caikit's gRPC; 0 picks a free port.", **_PORT)
    ] = None,
    api_key: Annotated[
        list[str] | None, Option(help="One or more keys; by default from TRUETOKEN_API_KEY.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, Option(help="The TLS private key, as PEM.")] = None,
    ssl_certfile: Annotated[Path | None, Option(help="The TLS certificate chain, as PEM.")] = None,
    allowed_hosts: Annotated[
        list[str] | None, Option(help="Names by which a proxy's clients reach the server.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Web origins that may call the server (CORS), or *.")
    ] = None,
    root_path: Annotated[str, Option(help="The prefix under which a proxy serves it.")] = "",
    max_connections: Annotated[
        int, Option(help="The most HTTP connections; also of gRPC's, and of its calls.", min=1)
    ] = ServerConfig.max_connections,
    client_timeout: Annotated[
        int, Option(help="Seconds that a client may stall a request or its reply.", min=1)
    ] = int(ServerConfig.client_timeout_s),
    shutdown_timeout: Annotated[
        int, Option(help="Seconds that running requests get after SIGTERM.", min=0)
    ] = int(ServerConfig.shutdown_timeout_s),
    no_request_log: Annotated[
        bool,
        Option("--no-request-log", "--disable-uvicorn-access-log", help="Log no line per request."),
    ] = False,
) -> ServerConfig:
    return ServerConfig(
        host=host,
        port=port,
        grpc_port=grpc_port,
        root_path=_read_root_path(root_path),
        tls=_read_tls(ssl_keyfile, ssl_certfile),
        api_keys=_read_keys(api_key),
        allowed_hosts=tuple(map(_read_host, _items("--allowed-hosts", allowed_hosts))),
        allowed_origins=tuple(map(_read_origin, _items("--allowed-origins", allowed_origins))),
        max_connections=max_connections,
        client_timeout_s=client_timeout,
        shutdown_timeout_s=shutdown_timeout,
        log_requests=not no_request_log,
    )


def limit_flags(
    max_body_size: Annotated[
        int, Option(help="The largest request body, such as 16MiB.", **_SIZE)
    ] = Limits.max_body_bytes,
    max_prompts: Annotated[
        int, Option(help="The most prompts in a request.", min=1)
    ] = Limits.max_prompts,
    max_prompt_chars: Annotated[
        int, Option(help="The most characters in a prompt or a chat.", **_SIZE)
    ] = Limits.max_prompt_chars,
    max_choices: Annotated[
        int, Option(help="The largest n or best_of.", min=1)
    ] = Limits.max_choices,
    max_request_seqs: Annotated[
        int, Option(help="The most prompts times choices in a request.", min=1)
    ] = Limits.max_sequences,
    max_reply_entries: Annotated[
        int, Option(help="The most tokens and alternatives in a reply.", **_SIZE)
    ] = Limits.max_reply_entries,
) -> Limits:
    return Limits(
        max_body_bytes=max_body_size,
        max_prompts=max_prompts,
        max_prompt_chars=max_prompt_chars,
        max_choices=max_choices,
        max_sequences=max_request_seqs,
        max_reply_entries=max_reply_entries,
    )


def _read_keys(given: list[str] | None) -> tuple[str, ...]:
    source, keys = "--api-key", given or []
    for variable in _KEY_VARIABLES:
        if not keys:
            source, keys = variable, os.environ.get(variable, "").split()
    # An empty one is most likely a shell variable that was not set.
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise LoadError(f"{source}: a key must be printable ASCII without spaces, and not empty")
    return tuple(keys)


def _read_tls(keyfile: Path | None, certfile: Path | None) -> Tls | None:
    if certfile is None:
        if keyfile is not None:
            raise LoadError("--ssl-keyfile needs --ssl-certfile")
        return None
    import ssl

    tls = Tls((keyfile or certfile).expanduser(), certfile.expanduser())  # one file may hold both
    for flag, path in (("--ssl-certfile", tls.certfile), ("--ssl-keyfile", tls.keyfile)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise LoadError(f"{flag}: cannot read {path}: {error.strerror}") from None

    def refuse_password() -> str:
        raise LoadError(f"--ssl-keyfile: {tls.keyfile} is encrypted; give the plain key")

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.certfile, tls.keyfile, refuse_password)
    except ssl.SSLError as error:
        reason = (error.reason or "").lower().replace("_", " ") or "one is missing or damaged"
        raise LoadError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {reason}"
        ) from None
    return tls


def _read_root_path(text: str) -> str:
    if not re.fullmatch(r"[\w./~-]*", text, re.ASCII):
        raise LoadError(f"--root-path must be a path such as /llm, not {text!r}")
    return f"/{text.strip('/')}".removesuffix("/")


def _items(flag: str, values: list[str] | None) -> list[str]:
    """Each value is one item, several with commas, or (as in vLLM) a JSON list."""
    items: list[str] = []
    for value in values or ():
        if re.match(r"""\s*\[\s*["'\]]""", value):
            try:
                items += map(str, json.loads(value))
            except (ValueError, RecursionError):
                raise LoadError(f"{flag}: {value} is not a valid JSON list") from None
        else:
            items += value.replace(",", " ").split()
    return items


def _read_host(text: str) -> str:
    match = re.fullmatch(r"\*|([\w.-]+?)\.?(?::\d+)?|\[([\da-f:]+)\](?::\d+)?", text.lower())
    if match is None:
        raise LoadError(f"--allowed-hosts takes names such as llm.example.com or *, not {text!r}")
    return match[1] or match[2] or "*"


def _read_origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", origin):
        raise LoadError(f"--allowed-origins takes the likes of https://example.com, not {text!r}")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)

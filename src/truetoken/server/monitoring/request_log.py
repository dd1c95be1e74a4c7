"""Gives each request an id and one line in the log. The line holds nothing of the body."""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetoken.api.common.errors import REFUSAL
from truetoken.server.monitoring.metrics import Metrics

logger = logging.getLogger(__name__)

REQUEST_ID_HEADER = "x-request-id"
_SANE_ID = re.compile(r"[\w.:/+=@;-]{1,128}", re.ASCII)


@dataclass(kw_only=True, slots=True)
class LogEntry:
    """One request's line, filled in while it runs."""

    id: str = ""
    status: str = "-"
    key_name: str = ""
    refusal: str = ""  # why it failed, in words that quote nothing of it
    call_id: str | None = None  # by which the engine's own lines name it
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_tokens: int = 0  # those of the cached ones that came from the disk
    generated_tokens: int = 0
    first_token_s: float | None = None  # from when the call was accepted
    tokens_per_s: float | None = None  # of the sequence that ended last, after its first token
    finishes: set[str] = field(default_factory=set)


_entry: ContextVar[LogEntry] = ContextVar("entry")


def current_entry() -> LogEntry:
    """The log entry of the request being served. Outside a request, a throwaway one."""
    return _entry.get(None) or LogEntry()


@contextmanager
def logged_request(
    method: str, path: str, client: str, offered_id: str | None
) -> Iterator[LogEntry]:
    """Makes a request's log entry, and logs it on exit. Each request needs a task of its own."""
    is_sane = offered_id is not None and _SANE_ID.fullmatch(offered_id)
    entry = LogEntry(id=offered_id if offered_id and is_sane else secrets.token_hex(16))
    _entry.set(entry)
    started_at = monotonic()
    try:
        yield entry
    finally:
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "%s %s %s id=%s client=%s ms=%.0f%s",
                *(method, _one_word(path), entry.status, entry.id, _one_word(client)),
                *((monotonic() - started_at) * 1000, _details(entry)),
            )


def _one_word(text: str) -> str:
    return quote(text[:200], safe="/:[]", errors="replace")


def _details(entry: LogEntry) -> str:
    fields: dict[str, object] = {"key": entry.key_name or None, "error": entry.refusal or None}
    if entry.call_id is not None:
        fields |= {
            "prompt_tokens": entry.prompt_tokens,
            "cached_tokens": entry.cached_tokens,
            "disk_tokens": entry.disk_tokens or None,
            "generated_tokens": entry.generated_tokens,
            "first_token_ms": entry.first_token_s and round(entry.first_token_s * 1000),
            "tokens_per_s": entry.tokens_per_s and round(entry.tokens_per_s, 1),
            "finish": ",".join(sorted(entry.finishes)) or "-",
            "call": entry.call_id,
            "model": _one_word(entry.model),
        }
    return "".join(f" {name}={value}" for name, value in fields.items() if value is not None)


class LogRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, client = scope["method"], (scope.get("client") or "-")[0]
        offered_id = Headers(scope=scope).get(REQUEST_ID_HEADER)
        with logged_request(method, scope["path"], client, offered_id) as entry:

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    entry.status, entry.refusal = str(message["status"]), scope.get(REFUSAL, "")
                    id_header = (REQUEST_ID_HEADER.encode(), entry.id.encode())
                    message = {**message, "headers": [*message.get("headers", ()), id_header]}
                await send(message)

            try:
                await self._app(scope, receive, send_with_id)
            except Exception:  # the application has answered 500, if it still could
                logger.exception("Request %s failed", entry.id)
            # The route's pattern, so that clients cannot make up labels.
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.http_requests.labels(route, method, f"{entry.status[0]}xx").inc()

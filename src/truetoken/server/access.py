"""Lets in only the callers who have an API key."""

import hashlib
import hmac
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from truetoken.api.common.errors import ErrorReplies, UnauthorizedError
from truetoken.api.common.paths import route_path
from truetoken.api.vllm.health import HEALTH_CHECKS
from truetoken.server.config import ServerConfig
from truetoken.server.key_sources import NamedKey
from truetoken.server.monitoring.request_log import current_entry
from truetoken.service.callers import ANYONE, CALLER, Caller

# Every other path needs a key, so a new route is guarded by default.
_OPEN_PAGES = frozenset({"/version", "/docs", "/openapi.json", "/"})
_OPEN_FOLDER = "/playground/"


class ApiKeys:
    """The keys of one server, for HTTP and gRPC alike."""

    def __init__(self, config: ServerConfig) -> None:
        keys = dict.fromkeys(config.keys)
        names = [name or f"key-{number}" for number, (name, _) in enumerate(keys, 1)]
        self.names = list(dict.fromkeys(names))
        self._callers = [
            (_digest(key.secret), Caller(name, _cache_owner(key, config), len(self.names)))
            for key, name in zip(keys, names, strict=True)
        ]
        self._open_pages = _OPEN_PAGES | ({"/metrics"} if config.public_metrics else set())

    def is_open(self, method: str, path: str) -> bool:
        """Whether a route needs no key."""
        is_page = path in self._open_pages or path.startswith(_OPEN_FOLDER)
        return path in HEALTH_CHECKS or (is_page and method in ("GET", "HEAD"))

    def sign_in(self, headers: Mapping[str, str]) -> bool:
        """Makes the owner of the key in `authorization` or `x-api-key` the current caller."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        offered = [_digest(key.strip()) for key in (bearer, headers.get("x-api-key", ""))]
        # Every pair is compared, so that the time taken tells nothing about any key.
        matches = [
            caller
            for one in offered
            for digest, caller in self._callers
            if hmac.compare_digest(one, digest)
        ]
        CALLER.set(caller := matches[0] if matches else ANYONE)
        current_entry().key_name = caller.name
        return bool(matches)


def _cache_owner(key: NamedKey, config: ServerConfig) -> str:
    """A key with no name stands for itself, since after a restart another may have its number."""
    if config.share_prefix_cache:
        return ""
    return key.name or _digest(f"cache {key.secret}").hex()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class RequireKey:
    """Refuses a request without a valid key before any of its body is read."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, replies: ErrorReplies) -> None:
        self._app, self._keys, self._replies = app, keys, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_key = self._keys.sign_in(Headers(scope=scope))
        is_allowed = has_key or self._keys.is_open(scope["method"], route_path(scope))
        app = self._app if is_allowed else self._replies.to(scope, UnauthorizedError())
        await app(scope, receive, send)

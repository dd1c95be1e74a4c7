"""Who may call: API keys, and the checks that keep foreign web pages away from a local server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from truetoken.api.callers import CALLER
from truetoken.api.errors import ErrorReplies, ForbiddenError, UnauthorizedError
from truetoken.api.paths import route_path
from truetoken.server.config import ServerConfig

_HEALTH_CHECKS = frozenset({"/health", "/ping"})
# Every other path needs a key, so a new route is guarded by default.
_OPEN_PAGES = frozenset({"/version", "/metrics", "/docs", "/openapi.json", "/"})
_OPEN_FOLDER = "/playground/"


def is_open(method: str, path: str) -> bool:
    if path in _HEALTH_CHECKS:
        return True
    return method in ("GET", "HEAD") and (path in _OPEN_PAGES or path.startswith(_OPEN_FOLDER))


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def identify(self, headers: Mapping[str, str]) -> str | None:
        """The id of the key in `authorization` or `x-api-key`, or None if neither holds one."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        offered = [_digest(key.strip()) for key in (bearer, headers.get("x-api-key", ""))]
        # Every pair is compared, so that the time taken tells nothing about any key.
        matches = [
            number
            for one in offered
            for number, digest in enumerate(self._digests, 1)
            if hmac.compare_digest(one, digest)
        ]
        return f"key-{matches[0]}" if matches else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class RequireKey:
    """Refuses a request without a valid key before any of its body is read."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, replies: ErrorReplies) -> None:
        self._app, self._keys, self._replies = app, keys, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CALLER] = self._keys.identify(Headers(scope=scope)) or ""
        is_allowed = scope[CALLER] or is_open(scope["method"], route_path(scope))
        app = self._app if is_allowed else self._replies.to(scope, UnauthorizedError())
        await app(scope, receive, send)


class RefuseForeignSites:
    """Any web page can reach loopback: by a form (Origin), or by rebinding its own name (Host)."""

    def __init__(
        self, app: ASGIApp, config: ServerConfig, replies: ErrorReplies, *, on_loopback: bool
    ) -> None:
        self._app, self._replies = app, replies
        self._hosts = frozenset(config.allowed_hosts)
        self._own_name = host_name(config.host)
        self._origins = frozenset(config.allowed_origins)
        # Orchestrators probe by whichever address reaches the machine.
        self._unchecked_paths = frozenset() if on_loopback else _HEALTH_CHECKS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope))
        if error is None or route_path(scope) in self._unchecked_paths:
            await self._app(scope, receive, send)
        else:
            await self._replies.to(scope, error)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ForbiddenError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows_host(host_name(host)):
            return ForbiddenError(f"the Host {host[:200]!r} is not in the server's --allowed-hosts")
        if origin is not None and not self._knows_origin(origin.lower(), (host or "").lower()):
            return ForbiddenError(
                f"the Origin {origin[:200]!r} is not in the server's --allowed-origins"
            )
        return None

    def _knows_host(self, name: str) -> bool:
        if name in self._hosts or "*" in self._hosts or name == self._own_name:
            return True
        return is_loopback(name)

    def _knows_origin(self, origin: str, host: str) -> bool:
        if origin in self._origins or "*" in self._origins:
            return True
        _, is_url, authority = origin.partition("://")
        # A proxy may put its own Host in place of the one that the browser sent.
        return bool(is_url) and (authority == host or host_name(authority) in self._hosts - {"*"})


def host_name(authority: str) -> str:
    """`example.com` of `Example.com.:8000`, and `::1` of `[::1]:8000` or of itself."""
    if authority.startswith("["):
        authority = authority[1:].partition("]")[0]
    elif authority.count(":") == 1:
        authority = authority.partition(":")[0]
    return authority.lower().removesuffix(".")


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False

"""Keeps web pages from calling a server that their visitor's browser can reach.

A page can send a form to any address, which its `Origin` gives away. It can also point its own
name at that address (DNS rebinding), which its `Host` gives away.
"""

import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from truetoken.api.common.errors import ErrorReplies, ForbiddenError
from truetoken.api.common.paths import route_path
from truetoken.api.vllm.health import HEALTH_CHECKS
from truetoken.server.config import ServerConfig
from truetoken.server.listener import is_loopback

# The public DNS has none of these, so no stranger can own a name under one.
_LOCAL_DOMAINS = (
    *(".local", ".internal", ".home.arpa", ".localdomain"),
    *(".lan", ".home", ".corp", ".intranet", ".private", ".svc"),
)


class RefuseForeignSites:
    def __init__(
        self, app: ASGIApp, config: ServerConfig, replies: ErrorReplies, *, on_loopback: bool
    ) -> None:
        self._app, self._replies = app, replies
        self._hosts = frozenset(config.allowed_hosts)
        self._own_name = host_name(config.host)
        self._origins = frozenset(config.allowed_origins)
        # Off loopback, the server cannot know its names unless the operator lists them.
        self._takes_local_names = not (on_loopback or self._hosts)
        # A page that rebinds its name has no key to send.
        self._takes_any_name = "*" in self._hosts or (self._takes_local_names and bool(config.keys))
        # Orchestrators probe by whichever name reaches the machine.
        self._unchecked_paths = frozenset() if on_loopback else HEALTH_CHECKS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope))
        if error is None or route_path(scope) in self._unchecked_paths:
            await self._app(scope, receive, send)
        else:
            await self._replies.to(scope, error)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ForbiddenError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows_host(host_name(host)):
            message = f"the Host {host[:200]!r} is not in the server's --allowed-hosts"
            return ForbiddenError(message, code="host_not_allowed")
        if origin is not None and not self._knows_origin(origin.lower(), (host or "").lower()):
            message = f"the Origin {origin[:200]!r} is not in the server's --allowed-origins"
            return ForbiddenError(message, code="origin_not_allowed")
        return None

    def _knows_host(self, name: str) -> bool:
        if self._takes_any_name or name in self._hosts or name == self._own_name:
            return True
        return is_loopback(name) or (self._takes_local_names and _is_local(name))

    def _knows_origin(self, origin: str, host: str) -> bool:
        if origin in self._origins or "*" in self._origins:
            return True
        _, is_url, authority = origin.partition("://")
        # A proxy may put its own Host in place of the one that the browser sent.
        return bool(is_url) and (authority == host or host_name(authority) in self._hosts - {"*"})


def host_name(authority: str) -> str:
    """The bare host: `example.com` for `Example.com.:8000`, and `::1` for `[::1]:8000`."""
    if authority.startswith("["):
        authority = authority[1:].partition("]")[0]
    elif authority.count(":") == 1:
        authority = authority.partition(":")[0]
    return authority.lower().removesuffix(".")


def _is_local(name: str) -> bool:
    """Whether this is an address, or a name that the public DNS does not answer for."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_LOCAL_DOMAINS)
    return True

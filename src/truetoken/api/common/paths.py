"""A request's path, with and without the prefix under which a proxy offers the server."""

from collections.abc import Sequence

from fastapi import APIRouter
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send


def route_path(scope: Scope) -> str:
    """The path that routes match."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def has_route(router: APIRouter, path: str) -> bool:
    return any(isinstance(route, Route) and route.path_regex.match(path) for route in router.routes)


class UnderRootPath:
    """Makes every path start with the root, whether or not the proxy has cut it off."""

    def __init__(self, app: ASGIApp, root: str, routers: Sequence[APIRouter]) -> None:
        self._app, self._root, self._routers = app, root, routers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root, path = self._root, scope["path"]
        # Some routes start with /api or /v1 themselves, and those are likely roots.
        if f"{path}/".startswith(f"{root}/") and not any(has_route(r, path) for r in self._routers):
            path = path.removeprefix(root)
        scope["root_path"], scope["path"] = root, root + path
        await self._app(scope, receive, send)

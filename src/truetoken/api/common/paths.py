"""A request's path, with and without the prefix under which a proxy offers the server."""

from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from truetoken.api.common.router import Router


def route_path(scope: Scope) -> str:
    """The path that routes match."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class UnderRootPath:
    """Makes every path start with the root, whether or not the proxy has cut it off."""

    def __init__(self, app: ASGIApp, root: str, routers: Sequence[Router]) -> None:
        self._app, self._root, self._routers = app, root, routers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root, path = self._root, scope["path"]
        # Some routes start with /api or /v1 themselves, and those are likely roots.
        if f"{path}/".startswith(f"{root}/") and not any(r.has(path) for r in self._routers):
            path = path.removeprefix(root)
        scope["root_path"], scope["path"] = root, root + path
        await self._app(scope, receive, send)

"""Assembles the HTTP application: the routes, and the layers that a request passes first."""

from difflib import get_close_matches
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from truetoken.api import docs_page
from truetoken.api.common import errors
from truetoken.api.common.body import BodyReader
from truetoken.api.common.openapi import describe_routes
from truetoken.api.common.paths import UnderRootPath, route_path
from truetoken.server.access import ApiKeys, RequireKey
from truetoken.server.config import ServerConfig
from truetoken.server.disconnects import CancelOnDisconnect
from truetoken.server.foreign_sites import RefuseForeignSites
from truetoken.server.monitoring import routes as monitoring
from truetoken.server.monitoring.metrics import Metrics
from truetoken.server.monitoring.request_log import REQUEST_ID_HEADER, LogRequests
from truetoken.server.routes import ROUTERS
from truetoken.server.uploads import LimitUploads
from truetoken.service import ServedModels


def build_app(
    models: ServedModels,
    config: ServerConfig | None = None,
    metrics: Metrics | None = None,
    *,
    on_loopback: bool = True,
) -> ASGIApp:
    """Builds the ASGI application. `metrics` must be the one that the engine clients count in."""
    config, metrics = config or ServerConfig(), metrics or Metrics()
    reader = BodyReader(models.limits)
    routers = [
        *(router(models, reader) for router in ROUTERS),
        monitoring.router(metrics),
    ]
    replies = errors.ErrorReplies(routers)
    paths = [route.path for router in routers for route in router.routes]

    async def no_such_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return replies.to(request.scope, _naming_the_route(request, error, paths))

    keys = ApiKeys(config) if config.keys else None
    describe = partial(describe_routes, routers, keys.is_open if keys else None, config.root_path)
    api = Starlette(
        routes=[route for one in (*routers, docs_page.router(describe)) for route in one.routes],
        exception_handlers={
            **dict.fromkeys(errors.HANDLED, replies.handle),
            **dict.fromkeys((404, 405), no_such_route),
        },
    )

    # From the inside out. CORS lies outside the key, since a browser's preflight has none.
    app: ASGIApp = LimitUploads(
        api, max_body_bytes=models.limits.max_body_bytes, timeout_s=config.client_timeout_s
    )
    app = CancelOnDisconnect(app, replies)
    if keys:
        app = RequireKey(app, keys, replies)
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER, "retry-after"],
        )
    app = RefuseForeignSites(app, config, replies, on_loopback=on_loopback)
    if config.root_path:
        app = UnderRootPath(app, config.root_path, routers)
    return LogRequests(app, metrics)


def _naming_the_route(request: Request, error: HTTPException, paths: list[str]) -> HTTPException:
    """Adds the path and a hint to a bare 404 or 405, which clients report as a missing model."""
    if error.detail != HTTPException(error.status_code).detail:
        return error
    path = route_path(request.scope)[:200]
    message = f"There is no route {request.method} {path}."
    if allowed := (error.headers or {}).get("Allow"):
        message += f" This path takes {allowed}."
    elif similar := get_close_matches(path, paths, 1, cutoff=0.75):
        message += f" Did you mean {similar[0]}?"
    return HTTPException(error.status_code, f"{message} /docs lists the routes.", error.headers)

"""Routes that say whether the server is up, and what it is."""

from starlette.requests import Request
from starlette.responses import Response

from truetoken import __version__
from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.errors import EngineDeadError
from truetoken.service import ServedModels

HEALTH_CHECKS = frozenset({"/health", "/ping"})


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Server")

    @routes.get("/health")
    @routes.get("/ping")
    async def health(_: Request) -> Response:
        """200 with an empty body while the engine runs, and 503 before and after."""
        if not models.healthy:
            raise EngineDeadError("the engine has stopped")
        return Response()

    @routes.get("/version")
    async def version(_: Request) -> Response:
        return json_response({"version": __version__})

    routes.add_unlisted(["POST"], "/ping", health)
    return routes

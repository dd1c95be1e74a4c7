"""Routes that say whether the server is up, and what it is."""

from fastapi import APIRouter, Response

from truetoken import __version__
from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.errors import EngineDeadError
from truetoken.service import ServedModels

HEALTH_CHECKS = frozenset({"/health", "/ping"})


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["Server"])

    @routes.get("/health")
    @routes.get("/ping")
    @routes.head("/health", include_in_schema=False)
    @routes.post("/ping", include_in_schema=False)
    async def health() -> Response:
        """200 with an empty body while the engine runs, and 503 before and after."""
        if not models.healthy:
            raise EngineDeadError("the engine has stopped")
        return Response()

    @routes.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    return routes

"""The route that Prometheus scrapes."""

import asyncio

from fastapi import APIRouter, Response

from truetoken.errors import TruetokenError
from truetoken.server.monitoring.metrics import Metrics
from truetoken.service import ServedModels

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATS_TIMEOUT_S = 5.0


def router(models: ServedModels, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["Server"])

    @routes.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        """Prometheus metrics, under vLLM's names."""
        from truetoken.server.monitoring.exposition import exposition  # slow to import

        service = models.default
        try:
            stats = await asyncio.wait_for(service.stats(), _STATS_TIMEOUT_S)
        except (TruetokenError, TimeoutError):  # the other series matter most when this fails
            stats = None
        return Response(exposition(service.model_names[0], metrics, stats), media_type=_MEDIA_TYPE)

    return routes

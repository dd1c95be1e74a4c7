"""The route that Prometheus scrapes."""

import asyncio
from contextlib import suppress

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.router import Router
from truetoken.errors import TruetokenError
from truetoken.server.monitoring.metrics import Metrics

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATS_TIMEOUT_S = 5.0


def router(metrics: Metrics) -> Router:
    routes = Router("Server")

    @routes.get("/metrics")
    async def scrape(_: Request) -> Response:
        """Prometheus metrics, under vLLM's names."""
        stats = {}
        for name, engine in list(metrics.engines.items()):  # models may come and go meanwhile
            with suppress(TruetokenError, TimeoutError):  # the other series matter most then
                stats[name] = await asyncio.wait_for(engine.stats(), _STATS_TIMEOUT_S)
        metrics.engine_stats = stats
        return Response(generate_latest(metrics.registry), media_type=_MEDIA_TYPE)

    return routes

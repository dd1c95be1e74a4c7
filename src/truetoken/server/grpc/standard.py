"""The services that every gRPC server is expected to have: health and reflection."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from starlette.exceptions import HTTPException

from truetoken.api.caikit.descriptors import HEALTH_SERVICE, NLP_SERVICE, REFLECTION_SERVICES
from truetoken.api.caikit.grpc_nlp import Method, parse_message
from truetoken.service import ServedModels

_WATCH_INTERVAL_S = 0.2


def health_methods(models: ServedModels, stopping: asyncio.Event) -> dict[str, Method]:
    """The health service's methods, for the server as a whole ("") and for NlpService."""

    def state_of(request: bytes) -> HealthCheckResponse:
        if parse_message(HealthCheckRequest, request).service not in ("", NLP_SERVICE):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serves = models.healthy and not stopping.is_set()
        return HealthCheckResponse(status="SERVING" if serves else "NOT_SERVING")

    async def check(request: bytes, metadata: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        if (state := state_of(request)).status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise HTTPException(404, f"the service here is {NLP_SERVICE}")
        yield state.SerializeToString()

    async def watch(request: bytes, metadata: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        """Streams the health status until the server stops, so as not to hold up the shutdown."""
        sent = None
        while True:
            is_last = stopping.is_set()
            if (state := state_of(request)) != sent:
                yield (sent := state).SerializeToString()
            if is_last:
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    return {f"/{HEALTH_SERVICE}/Check": check, f"/{HEALTH_SERVICE}/Watch": watch}


def reflection_methods(pool: DescriptorPool) -> dict[str, Method]:
    servicer: Any = ReflectionServicer((NLP_SERVICE, HEALTH_SERVICE, *REFLECTION_SERVICES), pool)

    async def describe(request: bytes, metadata: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        question = parse_message(ServerReflectionRequest, request)
        for answer in servicer.ServerReflectionInfo([question], None):
            yield answer.SerializeToString()

    return {f"/{name}/ServerReflectionInfo": describe for name in REFLECTION_SERVICES}

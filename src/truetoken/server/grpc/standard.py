"""What every gRPC server is expected to have: health, reflection and a check of the key."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from truetoken.api.caikit.descriptors import HEALTH_SERVICE, NLP_SERVICE, REFLECTION_SERVICES
from truetoken.service import ServedModels

_WATCH_INTERVAL_S = 0.2


class Health:
    """Reports the engine's own state, for the server as a whole ("") and for NlpService."""

    def __init__(self, models: ServedModels, stopping: asyncio.Event) -> None:
        self._models, self._stopping = models, stopping

    def handler(self) -> grpc.GenericRpcHandler:
        codecs = (HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString)
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)

    def _state(self, name: str) -> HealthCheckResponse:
        if name not in ("", NLP_SERVICE):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serves = self._models.healthy and not self._stopping.is_set()
        return HealthCheckResponse(status="SERVING" if serves else "NOT_SERVING")

    async def _check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        state = self._state(request.service)
        if state.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the service here is {NLP_SERVICE}")
        return state

    async def _watch(
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        """Ends when the server stops, so that a watcher does not hold up the shutdown."""
        sent = None
        while True:
            is_last = self._stopping.is_set()
            if (state := self._state(request.service)) != sent:
                yield (sent := state)
            if is_last:
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)


def reflection_handlers(pool: DescriptorPool) -> list[grpc.GenericRpcHandler]:
    names = (NLP_SERVICE, HEALTH_SERVICE, *REFLECTION_SERVICES)
    method = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer(names, pool).ServerReflectionInfo,
        ServerReflectionRequest.FromString,
        ServerReflectionResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": method})
        for name in REFLECTION_SERVICES
    ]


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call from its metadata alone. Probes of health carry no key."""

    def __init__(self, authorize: Callable[[dict[str, str]], object]) -> None:
        self._authorize = authorize

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        details: Any = handler_call_details
        is_open = details.method.startswith(f"/{HEALTH_SERVICE}/")
        if is_open or self._authorize(dict(details.invocation_metadata)):
            return await continuation(details)
        # A streaming handler is called before any message is read, whatever the method's kind.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    message = "the API key is missing or wrong; send the metadata 'authorization: Bearer KEY'"
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

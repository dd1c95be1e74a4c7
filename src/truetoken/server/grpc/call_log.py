"""Gives each gRPC call an id and a line in the log, as HTTP requests have. Needs the extra."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import unquote

import grpc

from truetoken.server.monitoring.request_log import REQUEST_ID_HEADER, logged_request

_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class LogCalls(grpc.aio.ServerInterceptor):
    """Goes before the other interceptors, so that their refusals are logged too."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if (handler := await continuation(handler_call_details)) is None:
            with logged_request("gRPC", method, "-", None) as entry:
                entry.status = grpc.StatusCode.UNIMPLEMENTED.name
            return None
        kind = next(kind for kind in _KINDS if getattr(handler, kind))
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            _with_log(method, getattr(handler, kind)),
            handler.request_deserializer,
            handler.response_serializer,
        )


def _with_log(method: str, answer: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """gRPC tells a generator from a coroutine by the kind of function."""

    async def call(request: Any, context: Any) -> Any:
        async with _logged(method, context):
            return await answer(request, context)

    async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
        async with _logged(method, context), aclosing(answer(request, context)) as replies:
            async for reply in replies:
                yield reply

    return stream if inspect.isasyncgenfunction(answer) else call


@asynccontextmanager
async def _logged(method: str, context: Any) -> AsyncIterator[None]:
    offered_id = dict(context.invocation_metadata() or ()).get(REQUEST_ID_HEADER)
    client = unquote(context.peer()).partition(":")[2].rpartition(":")[0]  # of ipv4:HOST:PORT
    with logged_request("gRPC", method, client, offered_id) as entry:
        context.set_trailing_metadata(((REQUEST_ID_HEADER, entry.id),))
        try:
            yield
            entry.status = "CANCELLED" if "abort" in entry.finishes else "OK"
        except (asyncio.CancelledError, GeneratorExit):
            entry.status = "CANCELLED"
            raise
        except BaseException:
            entry.status = getattr(context.code(), "name", "UNKNOWN")
            raise

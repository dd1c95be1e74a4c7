"""Answers every gRPC call: its id and line in the log, the key, the limits and the status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from starlette.exceptions import HTTPException

from truetoken.api.caikit.descriptors import HEALTH_SERVICE, REFLECTION_SERVICES
from truetoken.api.caikit.grpc_nlp import STREAMING_PATH, Method
from truetoken.api.common.errors import message_of, reason_for_log, status_of
from truetoken.api.common.keep_alive import kept_alive
from truetoken.errors import OverloadedError, TruetokenError
from truetoken.server.access import ApiKeys
from truetoken.server.config import ServerConfig
from truetoken.server.monitoring.request_log import REQUEST_ID_HEADER, logged_request
from truetoken.server.uploads import BodyBudget
from truetoken.service.leases import request_scope

logger = logging.getLogger(__name__)

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_NO_KEY = "the API key is missing or wrong; send the metadata 'authorization: Bearer KEY'"


class Calls(grpc.GenericRpcHandler):
    """Handles each gRPC call as a stream both ways, as it is on the wire, to control its reads.

    A deadline or a client that leaves cancels the handler, and so the call's work.
    """

    def __init__(
        self, methods: Mapping[str, Method], config: ServerConfig, max_body_bytes: int
    ) -> None:
        self._methods, self._config = methods, config
        self._budget = BodyBudget(max_body_bytes)
        self._num_calls = 0
        self._keys = ApiKeys(config) if config.keys else None

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return grpc.stream_stream_rpc_method_handler(
            partial(self._handle, handler_call_details.method)
        )

    async def _handle(self, path: str, requests: object, context: Any) -> None:
        metadata = dict(context.invocation_metadata() or ())
        client = unquote(context.peer()).partition(":")[2].rpartition(":")[0]  # of ipv4:HOST:PORT
        with logged_request("gRPC", path, client, metadata.get(REQUEST_ID_HEADER)) as entry:
            context.set_trailing_metadata(((REQUEST_ID_HEADER, entry.id),))
            # A call counts until its status has left, which waits for a client that does not read.
            self._num_calls += 1
            try:
                with self._budget.reservation() as reserve, request_scope():
                    await self._answer(path, metadata, context, reserve)
                entry.status = "OK"
            except asyncio.CancelledError:
                entry.status = "CANCELLED"
                raise
            except grpc.aio.BaseError:  # a write may notice first that the client has left
                entry.status = "CANCELLED"
            except Exception as error:
                if not isinstance(error, TruetokenError | HTTPException):
                    logger.exception("A gRPC call failed")
                code = _CODES.get(status_of(error), grpc.StatusCode.INTERNAL)
                entry.status, entry.refusal = code.name, reason_for_log(error)
                await context.abort(code, message_of(error))
            finally:
                self._num_calls -= 1

    async def _answer(
        self, path: str, metadata: dict[str, str], context: Any, reserve: Callable[[int], None]
    ) -> None:
        service = path.rpartition("/")[0].removeprefix("/")
        if self._keys and service != HEALTH_SERVICE and not self._keys.sign_in(metadata):
            raise HTTPException(401, _NO_KEY)
        if path not in self._methods:
            raise HTTPException(501, f"there is no method {path[:200]}")
        if self._num_calls > self._config.max_connections:
            raise OverloadedError("the server has too many gRPC calls")

        async def write(reply: bytes) -> None:
            await self._in_time(context.write(reply), "read")

        while isinstance(request := await self._in_time(context.read(), "sent"), bytes):
            reserve(len(request))
            # No bytes at all are a result that adds nothing.
            writer = kept_alive(write, bytes) if path == STREAMING_PATH else nullcontext(write)
            async with writer as send, aclosing(self._methods[path](request, metadata)) as replies:
                async for reply in replies:
                    await send(reply)
            if service not in REFLECTION_SERVICES:  # the others take one request
                return
        if service not in REFLECTION_SERVICES:
            raise HTTPException(400, "the call has no request")

    async def _in_time(self, transfer: Awaitable[object], verb: str) -> object:
        try:
            async with asyncio.timeout(seconds := self._config.client_timeout_s):
                return await transfer
        except TimeoutError:
            raise HTTPException(
                408, f"the client has {verb} no message for {seconds:g} s"
            ) from None

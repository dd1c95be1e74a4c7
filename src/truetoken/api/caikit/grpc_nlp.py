"""caikit's NlpService. A deadline or a client that leaves cancels the handler, and so the call."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from truetoken.api.caikit.descriptors import NLP_SERVICE
from truetoken.api.caikit.parameters import Parameters
from truetoken.api.caikit.tasks import Result, Tasks, TextGeneration
from truetoken.api.errors import message_of, status_of
from truetoken.errors import InvalidRequestError, TruetokenError
from truetoken.service import ServedModels

logger = logging.getLogger(__name__)

_MODEL_KEY = "mm-model-id"
_GENERATE = "TextGenerationTaskPredict"
_STREAM = "ServerStreamingTextGenerationTaskPredict"
_TOKENIZE = "TokenizationTaskPredict"
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class NlpService:
    """Handlers take bytes, so that a message that does not parse is the caller's mistake."""

    def __init__(self, models: ServedModels, pool: DescriptorPool) -> None:
        self._tasks = Tasks(models, model_field=_MODEL_KEY, text_field="text")
        methods = pool.FindServiceByName(NLP_SERVICE).methods
        self._requests = {method.name: GetMessageClass(method.input_type) for method in methods}
        self._replies = {method.name: GetMessageClass(method.output_type) for method in methods}

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            _GENERATE: grpc.unary_unary_rpc_method_handler(self._generate),
            _STREAM: grpc.unary_stream_rpc_method_handler(self._stream),
            _TOKENIZE: grpc.unary_unary_rpc_method_handler(self._tokenize),
        }
        return grpc.method_handlers_generic_handler(NLP_SERVICE, methods)

    async def _generate(self, data: bytes, context: Any) -> bytes:
        async with _errors_as_statuses(context):
            generation = await self._start(_GENERATE, data, context)
            (choice,) = await generation.call.whole()
            return self._write(_GENERATE, generation.result(choice))

    async def _stream(self, data: bytes, context: Any) -> None:
        async with _errors_as_statuses(context):
            generation = await self._start(_STREAM, data, context)
            try:
                async with aclosing(generation.stream()) as results:
                    async for result in results:
                        if not await _send(context, self._write(_STREAM, result)):
                            return
            finally:
                generation.call.cancel()

    async def _tokenize(self, data: bytes, context: Any) -> bytes:
        async with _errors_as_statuses(context):
            text = self._read(_TOKENIZE, data).get("text", "")
            return self._write(_TOKENIZE, await self._tasks.tokenize(_model_id(context), text))

    async def _start(self, method: str, data: bytes, context: Any) -> TextGeneration:
        fields = self._read(method, data)
        text = fields.pop("text", "")
        return await self._tasks.generate(_model_id(context), text, Parameters(**fields))

    def _read(self, method: str, data: bytes) -> dict[str, Any]:
        kind = self._requests[method]
        try:
            return _fields_of(kind.FromString(data))
        except DecodeError:
            raise InvalidRequestError(f"the message is not a valid {kind.__name__}") from None

    def _write(self, method: str, result: Result) -> bytes:
        return self._replies[method](**result).SerializeToString()


def _fields_of(message: Message) -> dict[str, Any]:
    """Those that are set."""
    return {
        field.name: _fields_of(value) if field.message_type else value
        for field, value in message.ListFields()
    }


def _model_id(context: Any) -> str | None:
    return dict(context.invocation_metadata() or ()).get(_MODEL_KEY)


async def _send(context: Any, data: bytes) -> bool:
    """False if the client has gone, which a write may notice before the handler is cancelled."""
    try:
        await context.write(data)
    except grpc.aio.BaseError:
        return False
    return True


@asynccontextmanager
async def _errors_as_statuses(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, TruetokenError):
            logger.exception("A gRPC call failed")
        code = _CODES.get(status_of(error), grpc.StatusCode.INTERNAL)
        await context.abort(code, message_of(error))

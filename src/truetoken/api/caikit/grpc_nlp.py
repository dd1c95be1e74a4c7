"""The methods of caikit's NlpService."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from truetoken.api.caikit.descriptors import NLP_SERVICE
from truetoken.api.caikit.parameters import Parameters
from truetoken.api.caikit.tasks import TaskResult, Tasks, TextGeneration
from truetoken.errors import InvalidRequestError
from truetoken.service import ServedModels

M = TypeVar("M", bound=Message)
Method = Callable[[bytes, Mapping[str, str]], AsyncGenerator[bytes, None]]
"""From a request and the call's metadata to the replies."""

_STREAMING = "ServerStreamingTextGenerationTaskPredict"
STREAMING_PATH = f"/{NLP_SERVICE}/{_STREAMING}"
_MODEL_KEY, _SALT_KEY = "mm-model-id", "cache-salt"


def nlp_methods(models: ServedModels, pool: DescriptorPool) -> dict[str, Method]:
    """The NlpService's methods, by their gRPC path."""
    tasks = Tasks(models, model_field=_MODEL_KEY, text_field="text")
    descriptors = pool.FindServiceByName(NLP_SERVICE).methods_by_name

    async def start(metadata: Mapping[str, str], text: str, fields: TaskResult) -> TextGeneration:
        model, salt = metadata.get(_MODEL_KEY), metadata.get(_SALT_KEY)
        return await tasks.generate(model, text, Parameters(**fields), salt)

    async def generate(
        metadata: Mapping[str, str], text: str, **fields: Any
    ) -> AsyncGenerator[TaskResult, None]:
        generation = await start(metadata, text, fields)
        (choice,) = await generation.call.whole()
        yield generation.result(choice)

    async def stream(
        metadata: Mapping[str, str], text: str, **fields: Any
    ) -> AsyncGenerator[TaskResult, None]:
        generation = await start(metadata, text, fields)
        try:
            async with aclosing(generation.stream()) as results:
                async for result in results:
                    yield result
        finally:
            generation.call.cancel()

    async def tokenize(metadata: Mapping[str, str], text: str) -> AsyncGenerator[TaskResult, None]:
        yield await tasks.tokenize(metadata.get(_MODEL_KEY), text)

    def on_the_wire(name: str, task: Callable[..., AsyncGenerator[TaskResult, None]]) -> Method:
        request_type = GetMessageClass(descriptors[name].input_type)
        reply_type = GetMessageClass(descriptors[name].output_type)

        async def method(data: bytes, metadata: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
            fields = {"text": "", **_fields_of(parse_message(request_type, data))}
            async with aclosing(task(metadata, **fields)) as results:
                async for result in results:
                    yield reply_type(**result).SerializeToString()

        return method

    by_name: dict[str, Callable[..., AsyncGenerator[TaskResult, None]]] = {
        "TextGenerationTaskPredict": generate,
        _STREAMING: stream,
        "TokenizationTaskPredict": tokenize,
    }
    return {f"/{NLP_SERVICE}/{name}": on_the_wire(name, task) for name, task in by_name.items()}


def parse_message(kind: type[M], data: bytes) -> M:
    """Parses a protobuf message. One that does not parse is the caller's mistake."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a valid {kind.__name__}") from None


def _fields_of(message: Message) -> dict[str, Any]:
    """The message's fields that are set, by name."""
    return {
        field.name: _fields_of(value) if field.message_type else value
        for field, value in message.ListFields()
    }

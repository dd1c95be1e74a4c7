"""The methods of caikit's NlpService."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from truetoken.api.caikit.descriptors import NLP_SERVICE
from truetoken.api.caikit.parameters import Parameters
from truetoken.api.caikit.tasks import Result, Tasks
from truetoken.errors import InvalidRequestError
from truetoken.service import ServedModels

M = TypeVar("M", bound=Message)
Method = Callable[[bytes, Mapping[str, str]], AsyncGenerator[bytes, None]]
"""From a request and the call's metadata to the replies."""

_MODEL_KEY = "mm-model-id"


def nlp_methods(models: ServedModels, pool: DescriptorPool) -> dict[str, Method]:
    """By path."""
    tasks = Tasks(models, model_field=_MODEL_KEY, text_field="text")
    descriptors = pool.FindServiceByName(NLP_SERVICE).methods_by_name

    async def generate(model: str | None, text: str, **fields: Any) -> AsyncGenerator[Result, None]:
        generation = await tasks.generate(model, text, Parameters(**fields))
        (choice,) = await generation.call.whole()
        yield generation.result(choice)

    async def stream(model: str | None, text: str, **fields: Any) -> AsyncGenerator[Result, None]:
        generation = await tasks.generate(model, text, Parameters(**fields))
        try:
            async with aclosing(generation.stream()) as results:
                async for result in results:
                    yield result
        finally:
            generation.call.cancel()

    async def tokenize(model: str | None, text: str) -> AsyncGenerator[Result, None]:
        yield await tasks.tokenize(model, text)

    def on_the_wire(name: str, task: Callable[..., AsyncGenerator[Result, None]]) -> Method:
        request_type = GetMessageClass(descriptors[name].input_type)
        reply_type = GetMessageClass(descriptors[name].output_type)

        async def method(data: bytes, metadata: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
            fields = {"text": "", **_fields_of(parse_message(request_type, data))}
            async with aclosing(task(metadata.get(_MODEL_KEY), **fields)) as results:
                async for result in results:
                    yield reply_type(**result).SerializeToString()

        return method

    by_name: dict[str, Callable[..., AsyncGenerator[Result, None]]] = {
        "TextGenerationTaskPredict": generate,
        "ServerStreamingTextGenerationTaskPredict": stream,
        "TokenizationTaskPredict": tokenize,
    }
    return {f"/{NLP_SERVICE}/{name}": on_the_wire(name, task) for name, task in by_name.items()}


def parse_message(kind: type[M], data: bytes) -> M:
    """A message that does not parse is the caller's mistake."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a valid {kind.__name__}") from None


def _fields_of(message: Message) -> dict[str, Any]:
    """Those that are set."""
    return {
        field.name: _fields_of(value) if field.message_type else value
        for field, value in message.ListFields()
    }

"""What Responses and Messages share: each gives one chat reply, as named events or whole."""

import reprlib
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pydantic import create_model
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.body import Body
from truetoken.api.choices.fields import option_fields
from truetoken.api.errors import log_unexpected
from truetoken.api.replies import EventStream, event, whole_choices
from truetoken.errors import InvalidRequestError
from truetoken.service import Call, Chat, Choice, Service, field_names
from truetoken.service.prompts import input_size
from truetoken.service.workers import LARGE_SIZE
from truetoken.types import Sampling

Json = dict[str, Any]

_OPTIONS = {field.name for field in fields(Sampling)} - {"logit_bias"}
_OPTIONS |= {"seed", "min_tokens", "ignore_eos", "cache_salt"}
_MAX_WARNINGS = 32

if TYPE_CHECKING:
    _SamplingFields = Body
else:
    _SamplingFields = create_model(
        "SamplingFields", __base__=Body, **{k: v for k, v in option_fields() if k in _OPTIONS}
    )


class TurnFields(_SamplingFields):
    """Beyond its own protocol's fields, a request may have the chat route's for sampling."""

    # The protocol's names of the service's options, for errors.
    field_names: ClassVar[Mapping[str, str | None]] = {}

    model: str | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set & _OPTIONS}

    def warn(self, text: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS and text not in self.warnings:
            self.warnings.append(text)


class TurnWriter(Protocol):
    """Folds a reply's parts. An event is serialized before the next is asked for."""

    def events(self, part: Choice) -> Iterator[Json]: ...

    def failure(self, error: Exception) -> Iterator[Json]: ...

    def whole(self) -> bytes:
        """The reply, once its last part has been through `events`."""


async def respond(
    request: Request, service: Service, call: Call, writer: TurnWriter, body: TurnFields
) -> Response:
    def size_at(part: Choice) -> int:
        """The last part has the whole reply written, and the conversation stored."""
        usage, width = call.usage, 1 + (call.prepared.requests[0].logprobs.output or 0)
        return width * usage.completion_tokens + usage.prompt_tokens if part.finish else 0

    async def stream() -> AsyncGenerator[bytes, None]:
        def render(part: Choice) -> bytes:
            return _serialized(writer.events(part))

        try:
            with field_names(body.field_names):
                async for (part,) in call:
                    if data := await service.workers.run(size_at(part), partial(render, part)):
                        yield data
        except Exception as error:
            yield _serialized(writer.failure(log_unexpected(error)))

    if body.stream:
        return EventStream(call, stream())
    (choice,) = await whole_choices(request, call)
    await service.workers.run(size_at(choice), lambda: list(writer.events(choice)))
    return Response(writer.whole(), media_type="application/json")


def size_of(*data: Any) -> int:
    """Of a request's JSON, as far as the service's workers care."""
    return input_size(Chat(messages=data), LARGE_SIZE)


def function_tool(name: object, description: object, parameters: object, strict: object) -> Json:
    """In the chat route's shape, which is the one that templates show."""
    given = {"name": name, "description": description, "parameters": parameters}
    function = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def text_field(item: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(text := item.get(key), str):
        raise fault(f"{where}.{key}", f"must be text, not {reprlib.repr(text)}")
    return text


def objects(value: object, where: str) -> Iterator[tuple[Json, str]]:
    """The items of a list of objects, each with its place."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise fault(where, "must be a list of objects")
    return ((item, f"{where}[{number}]") for number, item in enumerate(value))


def fault(where: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {reason}", where.partition("[")[0].partition(".")[0])


def _serialized(events: Iterable[Json]) -> bytes:
    return b"".join(f"event: {each['type']}\n".encode() + event(each) for each in events)

"""What Responses and Messages share: each gives one chat reply, as named events or whole."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from pydantic import create_model
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body
from truetoken.api.common.errors import log_unexpected
from truetoken.api.common.fields import Day, option_fields
from truetoken.api.common.replies import render_reply, whole_choices
from truetoken.api.common.streams import EventStream, PendingCall, Starting, event
from truetoken.api.common.tool_set import Json
from truetoken.service import Call, Chat, Choice, field_names
from truetoken.service.input_size import input_size
from truetoken.service.workers import LARGE_SIZE
from truetoken.types import Sampling

T = TypeVar("T")

_OPTIONS = {field.name for field in fields(Sampling)} - {"logit_bias"}
_OPTIONS |= {"seed", "min_tokens", "ignore_eos", "cache_salt"}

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
    chat_template_date: Day | None = None

    def sampling(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set & _OPTIONS}


class TurnWriter(Protocol):
    """Turns a reply's parts into events. Each event is serialized before the next is asked for."""

    def opening(self) -> Iterator[Json]:
        """A stream's first events. Its call may not have been accepted yet."""

    def sign_of_life(self) -> Json: ...

    def events(self, part: Choice) -> Iterator[Json]: ...

    def failure(self, error: Exception) -> Iterator[Json]: ...

    def whole(self) -> bytes:
        """The reply, once its last part has been through `events`."""


async def respond_with_turn(
    request: Request,
    body: TurnFields,
    starting: Starting,
    writer: TurnWriter,
    *,
    refused_in_stream: tuple[type[Exception], ...] = (),
) -> Response:
    """Runs the call and sends its reply, as events or whole.

    `starting` must tell the writer of its call. In a stream, the errors in `refused_in_stream` are
    sent as events instead of statuses.
    """
    is_rendering = False

    async def render(call: Call, part: Choice, fold: Callable[[Iterator[Json]], T]) -> T:
        """Renders a part's events. The last part writes and stores the whole reply."""
        nonlocal is_rendering
        size, is_rendering = 0, True
        if part.finish:
            usage, width = call.usage, 1 + (call.prepared.requests[0].logprobs.output or 0)
            size = width * usage.completion_tokens + usage.prompt_tokens
        result = await render_reply(size, lambda: fold(writer.events(part)))
        is_rendering = False
        return result

    async def stream(pending: PendingCall) -> AsyncGenerator[bytes, None]:
        yield named_events(writer.opening())
        try:
            with field_names(body.field_names):
                async for (part,) in (call := await pending.accepted()):
                    if data := await render(call, part, named_events):
                        yield data
        except Exception as error:
            yield named_events(writer.failure(log_unexpected(error)))

    def sign_of_life() -> bytes | None:
        return None if is_rendering else named_events([writer.sign_of_life()])

    with field_names(body.field_names):
        if body.stream:
            pending = PendingCall(starting)
            with suppress(*refused_in_stream):
                await pending.refuse_if_quick()
            return EventStream(pending.cancel, stream(pending), sign_of_life)
        (choice,) = await whole_choices(request, call := await starting)
        await render(call, choice, list)
        return Response(writer.whole(), media_type="application/json")


def size_of(*data: Any) -> int:
    """Estimates the work of reading this JSON, for `Workers.run`. Stops counting at LARGE_SIZE."""
    return input_size(Chat(messages=data), LARGE_SIZE, of_image=LARGE_SIZE)


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(f"event: {each['type']}\n".encode() + event(each) for each in events)

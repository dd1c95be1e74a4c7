"""POST /v1/messages and /v1/messages/count_tokens."""

import orjson
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.anthropic.blocks import BlockReader
from truetoken.api.anthropic.request import CountTokensRequest, MessagesRequest
from truetoken.api.anthropic.writer import AnthropicWriter, error_body
from truetoken.api.common.body import BodyReader
from truetoken.api.common.errors import NotStoredError
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.router import Router
from truetoken.api.common.store import Turn, TurnStore
from truetoken.api.common.tool_set import Json
from truetoken.api.common.turns import named_events, respond_with_turn, size_of
from truetoken.api.common.waiting import StreamFormat, answer_once_loaded
from truetoken.chat.json_fields import fault
from truetoken.service import Call, Chat, ServedModels, Service, can_chat, field_names
from truetoken.service.callers import CALLER
from truetoken.service.workers import INLINE_SIZE

_STREAM = StreamFormat(
    lambda: named_events([{"type": "ping"}]), lambda error: named_events([error_body(error)])
)


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Anthropic", prefix="/v1/messages", error_body=error_body)
    store = TurnStore()

    @routes.post("", MessagesRequest)
    async def create_message(request: Request) -> Response:
        """Replies to a history of messages, in Anthropic's shapes."""
        body = await reader.read(request, MessagesRequest)

        async def answer(service: Service) -> Response:
            turn = _NewTurn(body, service, store)
            shows = not (body.thinking and body.thinking.display == "omitted")
            writer = AnthropicWriter(service, turn.keep, shows_thinking=shows)

            async def start() -> Call:
                chat = await turn.chat()
                prepared = await service.prepare([chat], body.options(), call_id=writer.call_id)
                call = await service.submit(prepared)
                writer.set_call(call, warnings_of(body, prepared))
                return call

            return await respond_with_turn(request, body, start(), writer)

        model = models.resolve(body.model, can_chat)
        return await answer_once_loaded(model, answer, _STREAM if body.stream else None)

    @routes.post("/count_tokens", CountTokensRequest)
    async def count_tokens(request: Request) -> Response:
        """The tokens that these messages would have as a prompt."""
        body = await reader.read(request, CountTokensRequest)
        service = await models.resolve(body.model, can_chat)
        with field_names(body.field_names):
            prompt = await service.tokenize(await _NewTurn(body, service, store).chat())
        return json_response({"input_tokens": len(prompt.ids), **warnings_of(body, prompt)})

    return routes


class _NewTurn:
    """One request's turn: reads its thread's history from the store, and stores the new turn."""

    def __init__(self, body: CountTokensRequest, service: Service, store: TurnStore) -> None:
        self._body, self._service, self._store, self._caller = body, service, store, CALLER.get()
        self._previous: Turn | None = None
        self._given = b""

    async def chat(self) -> Chat:
        body, size = self._body, 0
        if body.thread and body.thread.type == "continue":
            # Never inline: a few bytes may name a long stored conversation.
            self._previous, size = self._stored(body.thread.previous_message_id or ""), INLINE_SIZE
        size += size_of(body.messages, body.system, body.tools)
        return await self._service.workers.run(size, self._translate)

    def keep(self, name: str, content: list[Json]) -> bool:
        """Stores the request's input and the reply's content. False if they are too large."""
        if not self._body.thread:
            return True
        data = b"[%s,%s]" % (self._given, pydantic_core.to_json(content, inf_nan_mode="null"))
        return self._store.put(self._caller, name, self._previous, data)

    def _stored(self, name: str) -> Turn:
        if (entry := self._store.get(self._caller, name)) is None:
            raise NotStoredError(
                f"The message {name[:80]!r} is not stored for this key. Only recent threads "
                "are kept, in memory. Send the whole conversation.",
                "thread",
                "thread_not_found",
            )
        return entry.turn

    def _translate(self) -> Chat:
        body, previous = self._body, self._previous
        if previous and (body.system or body.tools):
            raise fault("thread", "keeps its system and tools; do not send them again")
        if not (body.messages or previous):
            raise fault("messages", "must hold at least one message")
        reader = BlockReader(body, self._service.limits.max_prompt_chars)
        reader.is_stored = True
        for data in previous.history() if previous else ():
            (system, tools, messages), content = pydantic_core.from_json(data)
            reader.read_head(system, tools)
            reader.read_turns(messages)
            reader.read_reply(content)
        reader.is_stored = False
        reader.read_head(body.system, body.tools)
        reader.read_turns(body.messages)
        reader.finish()
        if body.thread:
            self._given = orjson.dumps([body.system, body.tools, body.messages])
        return body.chat(reader)

"""POST /v1/responses, and GET and DELETE of the responses that are stored."""

from collections.abc import Iterator
from functools import cache

import orjson
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.errors import NotStoredError
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.router import Router
from truetoken.api.common.store import Turn, TurnStore
from truetoken.api.common.streams import COMMENT
from truetoken.api.common.tool_set import Json
from truetoken.api.common.turns import named_events, respond_with_turn, size_of
from truetoken.api.common.waiting import StreamFormat, answer_once_loaded
from truetoken.api.openai.responses.items import ItemReader
from truetoken.api.openai.responses.request import ResponsesRequest
from truetoken.api.openai.responses.writer import ResponseWriter, error_event, response_of
from truetoken.chat.json_fields import fault, objects, text_field
from truetoken.errors import ContextLengthError
from truetoken.service import Call, Chat, Options, ServedModels, Service, can_chat
from truetoken.service.callers import CALLER
from truetoken.service.workers import INLINE_SIZE, stop_if_abandoned

_STREAM = StreamFormat(lambda: COMMENT, lambda error: named_events([error_event(error, 0)]))


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("OpenAI")
    store = TurnStore()

    @routes.post("/v1/responses", ResponsesRequest)
    async def create_response(request: Request) -> Response:
        """Replies to a text or to items, which may continue a stored response."""
        body = await reader.read(request, ResponsesRequest)
        # Codex compacts its history after this failure in a stream, and never after a 400.
        is_codex = request.headers.get("originator", "").lower().startswith("codex")
        in_stream = (ContextLengthError,) if is_codex else ()

        async def answer(service: Service) -> Response:
            turn = _NewTurn(body, service, store)
            return await respond_with_turn(
                request, body, turn.start(), turn.writer, refused_in_stream=in_stream
            )

        model = models.resolve(body.model, can_chat)
        return await answer_once_loaded(model, answer, _STREAM if body.stream else None)

    async def compact(_: Request) -> Response:
        """Refuses compaction. Without this route, the path would match a response's id: a 405."""
        raise NotStoredError("This server does not compact conversations; see truncation.")

    routes.add_unlisted(["POST"], "/v1/responses/compact", compact)

    @routes.get("/v1/responses/{response_id}")
    async def get_response(request: Request) -> Response:
        """A stored response, if the same key made it."""
        response_id = request.path_params["response_id"]
        if request.query_params.get("stream", "false").lower() not in ("false", "0"):
            raise fault("stream", "is not supported for a stored response")
        if (stored := store.get(CALLER.get(), response_id)) is None:
            raise _not_stored("response", response_id, "response_id")
        return Response(stored.reply, media_type="application/json")

    @routes.route("DELETE", "/v1/responses/{response_id}")
    async def delete_response(request: Request) -> Response:
        """Forgets a stored response. Those that continued it keep their own history."""
        response_id = request.path_params["response_id"]
        if not store.delete(CALLER.get(), response_id):
            raise _not_stored("response", response_id, "response_id")
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return routes


class _NewTurn:
    """One request's turn: reads its history from the store, makes its call, and stores it."""

    def __init__(self, body: ResponsesRequest, service: Service, store: TurnStore) -> None:
        self.service, self._body, self._store, self._caller = service, body, store, CALLER.get()
        self.writer = ResponseWriter(service, ResponsesRequest.model_construct().echo(), self._keep)
        self._reader = ItemReader(body, service.limits.max_prompt_chars)
        self._previous: Turn | None = None
        self._input = b"[]"  # its items, with each reference filled in

    async def start(self) -> Call:
        body, service = self._body, self.service
        # Never inline: a few bytes may name a long stored conversation.
        size = INLINE_SIZE + size_of(body.input, body.tools, body.metadata, body.text.format)
        chat, options, echo = await service.workers.run(size, self._translate)
        prepared = await service.prepare([chat], options, call_id=self.writer.call_id)
        if body.truncation == "auto" and (count := prepared.prompts[0].dropped_messages):
            body.warn(f"The oldest {count} messages were left out, to fit the context.")
        call = await service.submit(prepared)
        self.writer.set_call(call, echo | warnings_of(body, prepared), self._reader.tools.origins)
        return call

    def _translate(self) -> tuple[Chat, Options, Json]:
        body, reader = self._body, self._reader
        reader.tools.declare(body.tools)
        echo = body.echo()
        if (name := body.previous_response_id) is not None:
            if (stored := self._store.get(self._caller, name)) is None:
                raise _not_stored("response", name, "previous_response_id")
            self._previous, reader.is_stored = stored.turn, True
            for data in stored.turn.history():
                stop_if_abandoned()
                for items in orjson.loads(data):
                    for item, where in objects(items, "input"):
                        reader.read(item, where)
            reader.is_stored = False
        items = []
        for item, where in self._given_items():
            stop_if_abandoned()
            reader.read(item, where)
            items.append(item)
        reader.finish()
        if not reader.messages and not body.instructions:
            raise fault("input", "must be a text, or hold at least one item")
        if body.store:
            self._input = orjson.dumps(items)
        return body.chat(reader), body.options(reader, self.service.card.context_len), echo

    def _given_items(self) -> Iterator[tuple[Json, str]]:
        @cache
        def output_of(name: str) -> dict[str, Json]:
            stored = self._store.get(self._caller, name)
            _, output = orjson.loads(stored.turn.data) if stored else ((), ())
            return {item["id"]: item for item in output}

        given, limit, num_bytes = self._body.input, self.service.limits.max_prompt_chars, 0
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        for item, where in objects(given, "input"):
            if (item.get("type") or item.get("role") or "item_reference") == "item_reference":
                name = text_field(item, "id", where)
                if (found := output_of(response_of(name)).get(name)) is None:
                    raise _not_stored("item", name, "input")
                if (num_bytes := num_bytes + len(orjson.dumps(item := found))) > limit:
                    raise fault("input", f"refers to more than {limit} bytes")
            yield item, where

    def _keep(self, name: str, output: list[Json], reply: bytes) -> bool:
        """Stores the turn's input items and output items. False if they are too large."""
        if not self._body.store:
            return True
        data = b"[%s,%s]" % (self._input, orjson.dumps(list(map(_without_logprobs, output))))
        return self._store.put(self._caller, name, self._previous, data, reply)


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": None} for part in item["content"]]}


def _not_stored(kind: str, name: str, param: str) -> NotStoredError:
    return NotStoredError(
        f"The {kind} {name[:80]!r} is not stored for this key. Only recent responses are kept, in "
        "memory, and none with store: false. Send the whole conversation in input.",
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
    )

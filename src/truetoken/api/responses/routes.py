"""POST /v1/responses, and GET and DELETE of the responses that are stored."""

import json
from functools import cache

from fastapi import APIRouter, Request, Response

from truetoken.api.body import BodyReader
from truetoken.api.errors import NotStoredError
from truetoken.api.openapi import takes
from truetoken.api.replies import json_response, warnings_of
from truetoken.api.responses.items import add_item
from truetoken.api.responses.request import ResponsesRequest
from truetoken.api.responses.tools import Tools
from truetoken.api.responses.writer import ResponseWriter, response_of
from truetoken.api.store import Conversation, Store
from truetoken.api.turns import Json, fault, objects, respond, size_of, text_field
from truetoken.service import Message, ServedModels, can_chat, field_names
from truetoken.service.callers import CALLER
from truetoken.service.workers import INLINE_SIZE, stop_if_abandoned


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    store = Store()

    @routes.post("/v1/responses", openapi_extra=takes(ResponsesRequest))
    async def create_response(request: Request) -> Response:
        """Replies to a text or to items, which may continue a stored response."""
        body = await reader.read(request, ResponsesRequest)
        service, caller = models.resolve(body.model, can_chat), CALLER.get().name

        def translate() -> tuple[list[Message], Tools, Json]:
            tools = Tools(body.tools, body.warn)
            messages = _messages(body, store, caller, service.limits.max_prompt_chars)
            return messages, tools, body.echo(tools)

        def keep(name: str, output: list[Json], reply: bytes) -> None:
            if body.store:
                for item in output:
                    add_item(messages, item, "output", body.warn)
                store.put(caller, name, Conversation(messages=messages, reply=reply))

        with field_names(body.field_names):
            # Never inline: a few bytes may name a long stored conversation.
            size = INLINE_SIZE + size_of(body.input, body.tools, body.metadata, body.text.format)
            messages, tools, echo = await service.workers.run(size, translate)
            options = body.options(service.card.context_len)
            prepared = await service.prepare([body.chat(messages, tools)], options)
            if num_dropped := prepared.prompts[0].dropped_messages:
                body.warn(f"The oldest {num_dropped} messages were left out, to fit the context.")
            call = await service.submit(prepared)
            fields = echo | warnings_of(body, prepared)
            writer = ResponseWriter(service, call, fields, tools.origins, keep)
            return await respond(request, service, call, writer, body)

    @routes.post("/v1/responses/compact", include_in_schema=False)
    async def compact() -> Response:
        """Otherwise its name would be taken for a response's id, and draw a 405."""
        raise NotStoredError("This server does not compact conversations; see truncation.")

    @routes.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
        """A stored response, if the same key made it."""
        if stream:
            raise fault("stream", "is not supported for a stored response")
        if (stored := store.get(CALLER.get().name, response_id)) is None:
            raise _not_stored("response", response_id, "response_id")
        return Response(stored.reply, media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        """Forgets a stored response. Those that continued it keep their own history."""
        if not store.delete(CALLER.get().name, response_id):
            raise _not_stored("response", response_id, "response_id")
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return routes


def _messages(body: ResponsesRequest, store: Store, caller: str, max_chars: int) -> list[Message]:
    @cache
    def output_of(name: str) -> dict[str, Json]:
        stored = store.get(caller, name)
        return {item["id"]: item for item in json.loads(stored.reply)["output"]} if stored else {}

    messages: list[Message] = []
    if (previous := body.previous_response_id) is not None:
        if (stored := store.get(caller, previous)) is None:
            raise _not_stored("response", previous, "previous_response_id")
        messages += stored.messages
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    num_chars = 0
    for item, where in objects(given, "input"):
        stop_if_abandoned()
        if (item.get("type") or item.get("role") or "item_reference") == "item_reference":
            name = text_field(item, "id", where)
            if (found := output_of(response_of(name)).get(name)) is None:
                raise _not_stored("item", name, "input")
            item = found
            num_chars += sum(len(part["text"]) for part in item.get("content", ()))
            num_chars += len(item.get("arguments") or item.get("input") or "")
            if num_chars > max_chars:
                raise fault("input", f"refers to more than {max_chars} characters")
        add_item(messages, item, where, body.warn)
    if not messages and not body.instructions:
        raise fault("input", "must be a text, or hold at least one item")
    return messages


def _not_stored(kind: str, name: str, param: str) -> NotStoredError:
    return NotStoredError(
        f"The {kind} {name[:80]!r} is not stored for this key. Only recent responses are kept, in "
        "memory, and none with store: false. Send the whole conversation in input.",
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
    )

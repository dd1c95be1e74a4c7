"""POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Request, Response

from truetoken.api.anthropic.request import CountTokensRequest, MessagesRequest, with_reply
from truetoken.api.anthropic.writer import MessageWriter, error_body
from truetoken.api.body import BodyReader
from truetoken.api.errors import NotStoredError, RouterWithErrors
from truetoken.api.openapi import takes
from truetoken.api.replies import json_response, warnings_of
from truetoken.api.store import Conversation, Store
from truetoken.api.turns import Json, respond, size_of
from truetoken.service import ServedModels, Service, can_chat, field_names
from truetoken.service.callers import CALLER


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = RouterWithErrors(error_body, prefix="/v1/messages", tags=["Anthropic"])
    store = Store()

    async def read(request: Request, service: Service, body: CountTokensRequest) -> Conversation:
        earlier = None
        if body.thread and body.thread.type == "continue":
            name = body.thread.previous_message_id or ""
            if (earlier := store.get(CALLER.get().name, name)) is None:
                raise NotStoredError(
                    f"The message {name[:80]!r} is not stored for this key. Only recent threads "
                    "are kept, in memory. Send the whole conversation.",
                    "thread",
                    "thread_not_found",
                )
        size = size_of(body.messages, body.system, body.tools)
        return await service.workers.run(size, lambda: body.conversation(earlier))

    @routes.post("", openapi_extra=takes(MessagesRequest))
    async def create_message(request: Request) -> Response:
        """Replies to a history of messages, in Anthropic's shapes."""
        body = await reader.read(request, MessagesRequest)
        service = models.resolve(body.model, can_chat)

        def keep(name: str, content: list[Json]) -> None:
            if body.thread:
                store.put(CALLER.get().name, name, with_reply(conversation, chat, content))

        with field_names(body.field_names):
            conversation = await read(request, service, body)
            chat = body.chat(conversation)
            call = await service.start([chat], body.options())
            shows = not (body.thinking and body.thinking.display == "omitted")
            warnings = warnings_of(body, call.prepared)
            writer = MessageWriter(service, call, warnings, keep, shows_thinking=shows)
            return await respond(request, service, call, writer, body)

    @routes.post("/count_tokens", openapi_extra=takes(CountTokensRequest))
    async def count_tokens(request: Request) -> Response:
        """The tokens that these messages would have as a prompt."""
        body = await reader.read(request, CountTokensRequest)
        service = models.resolve(body.model, can_chat)
        with field_names(body.field_names):
            ids = await service.tokenize(body.chat(await read(request, service, body)))
        return json_response({"input_tokens": len(ids), **warnings_of(body)})

    return routes

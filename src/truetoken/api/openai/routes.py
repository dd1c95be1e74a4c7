"""OpenAI's completions and chat."""

from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.router import Router
from truetoken.api.openai import chat, completions
from truetoken.service import ServedModels, can_chat


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("OpenAI")

    @routes.post("/v1/completions", completions.CompletionRequest)
    async def create_completion(request: Request) -> Response:
        """Continues or scores one prompt or many, given as text or as token ids."""
        body = await reader.read(request, completions.CompletionRequest)
        return await completions.answer_completion(request, models.resolve(body.model), body)

    @routes.post("/v1/chat/completions", chat.ChatCompletionRequest)
    async def create_chat_completion(request: Request) -> Response:
        """Replies to a history of messages."""
        body = await reader.read(request, chat.ChatCompletionRequest)
        return await chat.answer_chat(request, models.resolve(body.model, can_chat), body)

    return routes

"""OpenAI's completions and chat."""

from fastapi import APIRouter, Request, Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.openapi import takes
from truetoken.api.openai import chat, completions
from truetoken.service import ServedModels, can_chat


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])

    @routes.post("/v1/completions", openapi_extra=takes(completions.CompletionRequest))
    async def create_completion(request: Request) -> Response:
        """Continues or scores one prompt or many, given as text or as token ids."""
        body = await reader.read(request, completions.CompletionRequest)
        return await completions.answer_completion(request, models.resolve(body.model), body)

    @routes.post("/v1/chat/completions", openapi_extra=takes(chat.ChatCompletionRequest))
    async def create_chat_completion(request: Request) -> Response:
        """Replies to a history of messages."""
        body = await reader.read(request, chat.ChatCompletionRequest)
        return await chat.answer_chat(request, models.resolve(body.model, can_chat), body)

    return routes

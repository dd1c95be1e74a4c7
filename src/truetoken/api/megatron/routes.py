"""Megatron-LM's routes."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common import errors
from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response, render_reply, warnings_of, whole_choices
from truetoken.api.common.router import Router
from truetoken.api.megatron import prompts_api
from truetoken.api.megatron.openai_style import (
    MegatronChatRequest,
    MegatronCompletionRequest,
    MegatronCompletionWriter,
)
from truetoken.api.openai import chat, completions
from truetoken.service import ServedModels, can_chat


def error_body(error: Exception) -> dict[str, Any]:
    """OpenAI's, with the message repeated where Megatron's client looks for it."""
    return errors.error_body(error) | {"message": errors.message_of(error)}


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Megatron-LM", error_body=error_body)

    @routes.post("/completions", MegatronCompletionRequest)
    async def megatron_completion(request: Request) -> Response:
        """/v1/completions with Megatron's defaults: logprobs are always sent."""
        body = await reader.read(request, MegatronCompletionRequest)
        model = models.resolve(None)
        return await completions.answer_completion(request, model, body, MegatronCompletionWriter)

    @routes.post("/chat/completions", MegatronChatRequest)
    async def megatron_chat(request: Request) -> Response:
        """/v1/chat/completions, read by Megatron's rules."""
        body = await reader.read(request, MegatronChatRequest)
        return await chat.answer_chat(request, models.resolve(None, can_chat), body)

    @routes.route("PUT", "/api", prompts_api.MegatronApiRequest)
    async def megatron_api(request: Request) -> Response:
        """Continues or scores each of `prompts`."""
        body = await reader.read(request, prompts_api.MegatronApiRequest)
        service = await models.resolve(None)
        call = await prompts_api.start(service, body)
        choices, texts = await whole_choices(request, call), service.completion_token_texts
        warnings = warnings_of(body, call.prepared)
        return await render_reply(
            sum(len(choice.prompt.ids) + len(choice.tokens) for choice in choices),
            lambda: json_response(prompts_api.reply_body(body, choices, texts) | warnings),
        )

    return routes

"""Ollama's routes, under /api."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from truetoken.api.common.body import Body, BodyReader
from truetoken.api.common.errors import RouterWithErrors, log_unexpected
from truetoken.api.common.openapi import takes
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.streams import EventStream
from truetoken.api.ollama import listing
from truetoken.api.ollama.embeddings import (
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    answer_embed,
    answer_embeddings,
)
from truetoken.api.ollama.replies import answer_reply, in_ollamas_terms
from truetoken.api.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from truetoken.api.ollama.writer import LINES, error_body, line
from truetoken.cards import PullProgress
from truetoken.errors import InvalidRequestError
from truetoken.service import ServedModels

PROTOCOL_VERSION = "0.33.0"  # clients choose their features by Ollama's own version
_CONFIGURE = "give a model a name and settings under `models` in the configuration file"
_NOT_OFFERED = {
    "create": _CONFIGURE,
    "copy": _CONFIGURE,
    "blobs/{digest}": "put the file in the server's --models-dir",
    "push": "use Ollama itself",
    "delete": "run `truetoken rm` on the server",
}


class NamedBody(Body):
    model: str | None = None
    name: str | None = Field(None, description="An older spelling of model.")


class ShowRequest(NamedBody):
    verbose: bool = Field(False, description="Has no effect.")


class PullRequest(NamedBody):
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {"insecure": (False,)}

    stream: bool = True


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = RouterWithErrors(error_body, prefix="/api", tags=["Ollama"])

    @routes.post("/chat", openapi_extra=takes(OllamaChatRequest))
    async def ollama_chat(request: Request) -> Response:
        """Replies to a history of messages. With none, it loads the model."""
        return await answer_reply(models, await reader.read(request, OllamaChatRequest))

    @routes.post("/generate", openapi_extra=takes(OllamaGenerateRequest))
    async def ollama_generate(request: Request) -> Response:
        """Replies to one prompt. With none, it loads the model."""
        return await answer_reply(models, await reader.read(request, OllamaGenerateRequest))

    @routes.post("/embed", openapi_extra=takes(OllamaEmbedRequest))
    async def ollama_embed(request: Request) -> Response:
        """A unit vector for each text."""
        return await answer_embed(models, await reader.read(request, OllamaEmbedRequest))

    @routes.post("/embeddings", openapi_extra=takes(OllamaEmbeddingsRequest))
    async def ollama_embeddings(request: Request) -> Response:
        """One text's vector, which is not normalised."""
        return await answer_embeddings(models, await reader.read(request, OllamaEmbeddingsRequest))

    @routes.get("/tags")
    @routes.head("/tags", include_in_schema=False)
    async def ollama_tags() -> Response:
        """Every model that a request may name."""
        tags = [listing.tag_of(name, one) for one in await models.listings() for name in one.names]
        return json_response({"models": tags})

    @routes.get("/ps")
    async def ollama_ps() -> Response:
        """The models that are in memory."""
        return json_response({"models": list(map(listing.running, models.residents()))})

    @routes.post("/show", openapi_extra=takes(ShowRequest))
    async def ollama_show(request: Request) -> Response:
        """A model's template, defaults and capabilities. It is not loaded for this."""
        body = await reader.read(request, ShowRequest)
        if body.verbose:
            body.warn("verbose has no effect.")
        model = await models.listing(body.model or body.name)
        return json_response(listing.shown(model) | warnings_of(body))

    @routes.get("/version")
    @routes.head("/version", include_in_schema=False)
    async def ollama_version() -> Response:
        """The release of Ollama whose protocol this is. /version has truetoken's own."""
        return json_response({"version": PROTOCOL_VERSION})

    @routes.post("/pull", openapi_extra=takes(PullRequest))
    async def ollama_pull(request: Request) -> Response:
        """Downloads a model from the Hugging Face Hub, if the operator allows that."""
        body = await reader.read(request, PullRequest)
        if not (name := body.model or body.name):
            raise InvalidRequestError("model is required", "model")
        with in_ollamas_terms():
            steps = await models.pull(name)
        success = {"status": "success", **warnings_of(body)}
        if body.stream:
            return EventStream(lambda: None, _pull_lines(name, steps, success), lambda: None, LINES)
        async for _ in steps:
            pass
        return json_response(success)

    for path, instead in _NOT_OFFERED.items():
        methods = ["POST", "DELETE", "HEAD"]
        routes.add_api_route(
            f"/{path}", _refusal(path, instead), methods=methods, include_in_schema=False
        )
    return routes


async def _pull_lines(
    name: str, steps: AsyncIterator[PullProgress], success: object
) -> AsyncGenerator[bytes, None]:
    try:
        async for stage, done, total in steps:
            # Clients keep one bar for each digest.
            digest = "sha256:" + hashlib.sha256(ascii((name, stage)).encode()).hexdigest()
            counts = {"digest": digest, "total": total, "completed": done} if total else {}
            yield line({"status": stage, **counts})
        yield line(success)
    except Exception as error:
        yield line(error_body(log_unexpected(error)))


def _refusal(path: str, instead: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        route = path.partition("/")[0]
        raise InvalidRequestError(f"/api/{route} is not supported; {instead}", code="not_supported")

    return refuse

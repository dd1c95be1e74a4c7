"""Ollama's routes, under /api."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body, BodyReader
from truetoken.api.common.errors import log_unexpected
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.router import Endpoint, Router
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


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Ollama", prefix="/api", error_body=error_body)

    @routes.post("/chat", OllamaChatRequest)
    async def ollama_chat(request: Request) -> Response:
        """Replies to a history of messages. With none, it loads the model."""
        return await answer_reply(models, await reader.read(request, OllamaChatRequest))

    @routes.post("/generate", OllamaGenerateRequest)
    async def ollama_generate(request: Request) -> Response:
        """Replies to one prompt. With none, it loads the model."""
        return await answer_reply(models, await reader.read(request, OllamaGenerateRequest))

    @routes.post("/embed", OllamaEmbedRequest)
    async def ollama_embed(request: Request) -> Response:
        """A unit vector for each text."""
        return await answer_embed(models, await reader.read(request, OllamaEmbedRequest))

    @routes.post("/embeddings", OllamaEmbeddingsRequest)
    async def ollama_embeddings(request: Request) -> Response:
        """One text's vector, which is not normalised."""
        return await answer_embeddings(models, await reader.read(request, OllamaEmbeddingsRequest))

    @routes.get("/tags")
    async def ollama_tags(_: Request) -> Response:
        """Every model that a request may name."""
        tags = [listing.tag_of(name, one) for one in await models.listings() for name in one.names]
        return json_response({"models": tags})

    @routes.get("/ps")
    async def ollama_ps(_: Request) -> Response:
        """The models that are in memory."""
        return json_response({"models": list(map(listing.running, models.residents()))})

    @routes.post("/show", ShowRequest)
    async def ollama_show(request: Request) -> Response:
        """A model's template, defaults and capabilities. It is not loaded for this."""
        body = await reader.read(request, ShowRequest)
        if body.verbose:
            body.warn("verbose has no effect.")
        model = await models.listing(body.model or body.name)
        return json_response(listing.shown(model) | warnings_of(body))

    @routes.get("/version")
    async def ollama_version(_: Request) -> Response:
        """The release of Ollama whose protocol this is. /version has truetoken's own."""
        return json_response({"version": PROTOCOL_VERSION})

    @routes.post("/pull", PullRequest)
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
        routes.add_unlisted(["POST", "DELETE", "HEAD"], f"/{path}", _refusal(path, instead))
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


def _refusal(path: str, instead: str) -> Endpoint:
    async def refuse(_: Request) -> Response:
        route = path.partition("/")[0]
        raise InvalidRequestError(f"/api/{route} is not supported; {instead}", code="not_supported")

    return refuse

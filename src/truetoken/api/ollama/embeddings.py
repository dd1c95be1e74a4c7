"""Answers /api/embed and the older /api/embeddings."""

import time

import orjson
from pydantic import ConfigDict, Field, SkipValidation
from starlette.responses import Response

from truetoken.api.common.body import Integer
from truetoken.api.common.pooling import render_vectors, warn_of_cuts
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.ollama.replies import in_ollamas_terms
from truetoken.api.ollama.request import ModelBody
from truetoken.errors import InvalidRequestError
from truetoken.service import ServedModels, field_names
from truetoken.service.listing import can_embed
from truetoken.service.pooling import PoolingCall
from truetoken.service.pooling_inputs import PoolingOptions


class OllamaEmbedRequest(ModelBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["The sky is blue."]}]})

    input: SkipValidation[str | list[str]] = ""
    truncate: bool = Field(True, description="False refuses a text that does not fit.")
    dimensions: Integer | None = Field(None, description="Keeps the first ones.")


class OllamaEmbeddingsRequest(ModelBody):
    prompt: str = ""


async def answer_embed(models: ServedModels, body: OllamaEmbedRequest) -> Response:
    arrived_ns = time.monotonic_ns()
    texts = [body.input] * bool(body.input) if isinstance(body.input, str) else body.input
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise InvalidRequestError("input must be a text or a list of texts", "input")
    options = PoolingOptions(
        auto_truncate=body.truncate,
        dimensions=body.dimensions or None,
        normalize=True,
        cache_salt=body.cache_salt,
    )
    name, loaded_ns, vectors, num_tokens = await _embed(models, body, texts, options, "input")
    durations = {
        "total_duration": time.monotonic_ns() - arrived_ns,
        "load_duration": loaded_ns - arrived_ns,
    }
    reply = {"model": name, "embeddings": vectors, **durations, "prompt_eval_count": num_tokens}
    return json_response(reply | warnings_of(body))


async def answer_embeddings(models: ServedModels, body: OllamaEmbeddingsRequest) -> Response:
    options = PoolingOptions(auto_truncate=True, normalize=False, cache_salt=body.cache_salt)
    _, _, vectors, _ = await _embed(
        models, body, [body.prompt] * bool(body.prompt), options, "prompt"
    )
    return json_response({"embedding": vectors[0] if vectors else []} | warnings_of(body))


async def _embed(
    models: ServedModels, body: ModelBody, texts: list[str], options: PoolingOptions, field: str
) -> tuple[str, int, list[orjson.Fragment], int]:
    """The model's name, when it was ready, the vectors and their tokens. No texts only load it."""
    service = await models.resolve(body.model, can_embed, keep_alive_s=body.keep_alive)
    name, loaded_ns = body.model or service.model_names[0], time.monotonic_ns()
    body.read_options(service)
    if not texts:
        return name, loaded_ns, [], 0
    with in_ollamas_terms(), field_names(names := {"input": field}):
        result = await PoolingCall(service, options).embed(texts)
    warn_of_cuts(service, body, result, names)
    vectors = await render_vectors(
        result, lambda: [orjson.Fragment(orjson.dumps(row.tolist())) for row in result.rows]
    )
    return name, loaded_ns, vectors, result.num_tokens

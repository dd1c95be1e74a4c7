"""POST /v1/embeddings, /rerank, /score and /classify."""

import base64
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from truetoken.api.common.body import Body, BodyReader
from truetoken.api.common.openapi import takes
from truetoken.api.common.replies import json_response, render_reply, warnings_of
from truetoken.api.pooling.bodies import (
    ClassifyRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)
from truetoken.service import ServedModels, Service, checks, field_names
from truetoken.service.pooling import (
    PoolingCall,
    Result,
    best_first,
    can_classify,
    can_embed,
    is_cross_encoder,
)

_COHERE_PATH = "/v2/rerank"
_NUMBERS_PER_ENTRY = 16  # take as long to write as one token with its logprob


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["Embeddings, reranking and classification"])

    def scorer(name: str | None) -> Service:
        return models.resolve(
            name, is_cross_encoder if any(map(is_cross_encoder, models)) else can_embed
        )

    @routes.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        """A vector for each text."""
        body = await reader.read(request, EmbeddingRequest)
        service = models.resolve(body.model, can_embed)
        result = await PoolingCall(service, body.options()).embed(body.sources())
        items = (
            {
                "object": "embedding",
                "index": index,
                "embedding": row.tolist()
                if body.encoding_format == "float"
                else base64.b64encode(row.astype("<f4").tobytes()).decode(),
            }
            for index, row in enumerate(result.rows)
        )
        return await _listing("embd", service, body, result, items)

    @routes.post("/classify", openapi_extra=takes(ClassifyRequest))
    async def classify(request: Request) -> Response:
        """Each text's probabilities over a classifier's own labels."""
        body = await reader.read(request, ClassifyRequest)
        task = _has_classes if any(map(_has_classes, models)) else can_classify
        service = models.resolve(body.model, task)
        result = await PoolingCall(service, body.options()).classify(body.sources())
        labels = service.card.pooling.labels if service.card.pooling else ()
        items = (
            {
                "index": index,
                "label": labels[int(row.argmax())],
                "probs": row.tolist(),
                "num_classes": len(labels),
            }
            for index, row in enumerate(result.rows)
        )
        return await _listing("classify", service, body, result, items)

    async def score(request: Request) -> Response:
        """The relevance of each pair of texts."""
        body = await reader.read(request, ScoreRequest)
        service, (first, second) = scorer(body.model), body.pair_names()
        with field_names(names := {"query": first, "documents": second}):
            call = PoolingCall(service, body.options())
            result = await call.score(body.texts(first), body.texts(second))
        scores = enumerate(result.rows.tolist())
        items = ({"index": index, "object": "score", "score": value} for index, value in scores)
        return await _listing("score", service, body, result, items, names)

    async def rerank(request: Request) -> Response:
        """Documents by their relevance to a query, best first."""
        body = await reader.read(request, RerankRequest)
        service, texts = scorer(body.model), body.candidates(models.limits.max_prompts)
        top_n = checks.integer("top_n", body.top_n or 0, 0)
        is_tei, options = body.documents is None, body.options()
        if options.auto_truncate is None and request.url.path.endswith(_COHERE_PATH):
            options = replace(options, auto_truncate=True)  # as Cohere's own route does
        with field_names(names := {"documents": "texts"} if is_tei else {}):
            result = await PoolingCall(service, options).score([body.query], texts)
        _warn_of_cuts(service, body, result, names)
        ranked = best_first(result.rows, top_n)
        if is_tei:
            best, *rest = (
                {"index": i, "score": value} | ({"text": texts[i]} if body.return_text else {})
                for i, value in ranked
            )
            return json_response([best | warnings_of(body), *rest])  # a bare array has no envelope
        results = [
            {"index": i, "relevance_score": value}
            | ({"document": {"text": texts[i]}} if body.return_documents else {})
            for i, value in ranked
        ]
        return json_response({"results": results, **_envelope("rerank", service, body, result)})

    for path in ("/score", "/v1/score"):
        routes.post(path, openapi_extra=takes(ScoreRequest))(score)
    for path in ("/rerank", "/v1/rerank", _COHERE_PATH):
        routes.post(path, openapi_extra=takes(RerankRequest))(rerank)
    return routes


def _has_classes(service: Service) -> bool:
    return can_classify(service) and not is_cross_encoder(service)


async def _listing(
    kind: str,
    service: Service,
    body: Body,
    result: Result,
    items: Iterable[dict[str, Any]],
    names: Mapping[str, str] | None = None,
) -> Response:
    _warn_of_cuts(service, body, result, names or {})

    def render() -> Response:
        data = [orjson.Fragment(orjson.dumps(item)) for item in items]
        listing = {"object": "list", "created": int(time.time()), "data": data}
        return json_response(listing | _envelope(kind, service, body, result))

    return await render_reply(result.rows.size // _NUMBERS_PER_ENTRY, render)


def _warn_of_cuts(service: Service, body: Body, result: Result, names: Mapping[str, str]) -> None:
    """`names` has the route's own names for the service's fields."""
    if places := [names.get(param, param) + index for param, index in result.cut_unasked]:
        body.warnings.append(
            f"Cut to fit the model's context of {service.card.context_len} tokens: "
            f"{', '.join(places)}."
        )


def _envelope(kind: str, service: Service, body: Body, result: Result) -> dict[str, Any]:
    return {
        "id": f"{kind}-{secrets.token_hex(16)}",
        "model": service.model_names[0],
        "system_fingerprint": service.card.fingerprint,
        "usage": {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens},
        **warnings_of(body),
    }

"""POST /score and /rerank, which also take the requests of Cohere, Jina and TEI."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader, Integer, Strings
from truetoken.api.common.pooling import (
    POOLING_TAG,
    PoolingBody,
    example_body,
    list_response,
    pooling_envelope,
    warn_of_cuts,
)
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError
from truetoken.service import ServedModels, checks, field_names
from truetoken.service.listing import can_embed, is_cross_encoder
from truetoken.service.pooling import PoolingCall, best_first
from truetoken.service.pooling_inputs import PoolingOptions

_COHERE_PATH = "/v2/rerank"
_Texts = SkipValidation[str | list[str] | None]
_MAX_RANK_FIELDS = 256
_PAIRS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


class PairBody(PoolingBody):
    use_activation: bool | None = Field(None, description="False gives logits.")
    max_tokens_per_query: Integer | None = Field(
        None, description="Cuts the query to so many tokens."
    )
    max_tokens_per_doc: Integer | None = Field(
        None, description="Cuts each document to so many tokens."
    )


class ScoreRequest(PairBody):
    """One pair of fields. The first holds one text, or as many as the second."""

    model_config = example_body(queries="What is blue?", documents=["The sky.", "A lemon."])

    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None

    def pair_names(self) -> tuple[str, str]:
        given = {name for pair in _PAIRS for name in pair if getattr(self, name) is not None}
        for pair in _PAIRS:
            if given == set(pair):
                return pair
        choices = "; ".join(" and ".join(pair) for pair in _PAIRS)
        raise InvalidRequestError(f"give one of these pairs of fields: {choices}", "queries")

    def texts(self, name: str) -> list[Any]:
        value = getattr(self, name)
        return value if isinstance(value, list) else [value]


class RerankRequest(PairBody):
    """With `texts` in place of `documents`, the reply is TEI's bare array."""

    model_config = example_body(query="What is blue?", documents=["The sky.", "A lemon."])

    query: str
    documents: SkipValidation[list[str | dict[str, Any]] | None] = None
    top_n: Integer | None = Field(None, description="0 gives all.")
    return_documents: bool = Field(
        True, description="False leaves the documents out of the results."
    )
    rank_fields: Strings | None = Field(None, description="Of documents that are objects.")
    texts: SkipValidation[list[str] | None] = Field(
        None,
        description="TEI's name of documents. The reply is then a bare array of index and "
        "score, whose first item holds any warnings.",
    )
    raw_scores: bool = Field(False, description="The same as use_activation: false.")
    return_text: bool = Field(False, description="With texts, adds each text to its result.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="TEI's name of truncation_side."
    )

    def options(self) -> PoolingOptions:
        values = vars(super().options()).copy()
        if self.raw_scores:
            values["use_activation"] = False
        if self.truncation_direction:
            values["truncation_side"] = self.truncation_direction.lower()
        return PoolingOptions(**values)

    def candidates(self, most: int) -> list[Any]:
        """Each document's text, which the service then checks. Warns of fields not read."""
        if (self.documents is None) == (self.texts is None):
            raise InvalidRequestError("give either documents or texts", "documents")
        listed = checks.items("rank_fields", self.rank_fields or ["text"], _MAX_RANK_FIELDS)
        names, objects = dict.fromkeys(listed), {}
        if self.texts is not None:
            given = list(checks.items("texts", self.texts, most))
        else:
            given = list(checks.items("documents", self.documents, most))
            objects = {at: item for at, item in enumerate(given) if isinstance(item, dict)}
        for at, item in objects.items():
            given[at] = _text_of(item, names)
            self.name_others(item, names, f"documents[{at}]", because="rank_fields lacks it")
        if self.rank_fields and not objects:
            self.warnings.append("rank_fields was ignored, since no document is an object.")
        return given


def _text_of(document: dict[str, Any], names: Collection[str]) -> str:
    """Joins the named fields. Each must be in the document, whose size so bounds the work."""
    for name in names:
        if not isinstance(document.get(name), str):
            raise checks.refusal("documents", f"texts, or objects with {name!r:.80}", document)
    labelled = len(names) > 1
    return "\n".join(f"{name}: {document[name]}" if labelled else document[name] for name in names)


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router(POOLING_TAG)

    async def score(request: Request) -> Response:
        """The relevance of each pair of texts."""
        body = await reader.read(request, ScoreRequest)
        service = await models.resolve(body.model, is_cross_encoder, can_embed)
        first, second = body.pair_names()
        with field_names(names := {"query": first, "documents": second}):
            call = PoolingCall(service, body.options())
            result = await call.score(body.texts(first), body.texts(second))
        scores = enumerate(result.rows.tolist())
        items = ({"index": index, "object": "score", "score": value} for index, value in scores)
        return await list_response("score", service, body, result, items, names)

    async def rerank(request: Request) -> Response:
        """Documents by their relevance to a query, best first."""
        body = await reader.read(request, RerankRequest)
        service = await models.resolve(body.model, is_cross_encoder, can_embed)
        texts = body.candidates(models.limits.max_prompts)
        top_n = checks.integer("top_n", body.top_n or 0, 0)
        is_tei, options = body.documents is None, body.options()
        if options.auto_truncate is None and request.url.path.endswith(_COHERE_PATH):
            options = replace(options, auto_truncate=True)  # as Cohere's own route does
        with field_names(names := {"documents": "texts"} if is_tei else {}):
            result = await PoolingCall(service, options).score([body.query], texts)
        warn_of_cuts(service, body, result, names)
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
        return json_response(
            {"results": results, **pooling_envelope("rerank", service, body, result)}
        )

    for path in ("/score", "/v1/score"):
        routes.post(path, ScoreRequest)(score)
    for path in ("/rerank", "/v1/rerank", _COHERE_PATH):
        routes.post(path, RerankRequest)(rerank)
    return routes

"""POST /v1/loglikelihood: how likely each of several continuations is."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, SkipValidation

from truetoken.api.common.body import BodyReader, Integer, Objects, Salt
from truetoken.api.common.fields import ChatFields, TokenIds
from truetoken.api.common.logprobs import FLOOR, chat_logprobs
from truetoken.api.common.openapi import takes
from truetoken.api.common.replies import json_response, render_reply, warnings_of, whole_choices
from truetoken.errors import InvalidRequestError
from truetoken.service import (
    Likelihood,
    Options,
    PromptInput,
    ServedModels,
    can_chat,
    can_generate,
    field_names,
)
from truetoken.types import OutputToken


class LoglikelihoodRequest(ChatFields):
    """Either `context` or `messages`."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"context": "The sky is", "continuations": [" blue", " green"]}]
        }
    )
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatFields.not_offered,
        "stream": (False,),
        "n": (1,),
        "max_tokens": (0,),
        "temperature": (1,),
        "logit_bias": ({},),
        "logprobs": (True,),
        "logprobs_mode": ("raw_logprobs",),
        "truncation_side": ("left",),
    }

    model: str | None = None
    context: SkipValidation[str | list[int] | None] = Field(None, description="Text or token ids.")
    messages: Objects | None = Field(None, description="Each continuation then opens the reply.")
    tools: Objects | None = None
    continuations: SkipValidation[list[str | list[int]]] = Field(description="Texts or token ids.")
    top_logprobs: Integer | None = Field(None, description="Alternatives for each token.")
    logprob_token_ids: TokenIds | None = Field(None, description="Reported at any rank.")
    add_special_tokens: bool | None = None
    tokenize_apart: bool | None = Field(None, description="No token then spans the boundary.")
    truncate_prompt_tokens: Integer | None = Field(
        None, description="Keeps the context's last tokens; -1 keeps as many as fit."
    )
    cache_salt: Salt = None

    def source(self) -> PromptInput:
        if self.messages is not None and self.context is None:
            return self.chat(self.messages, self.tools)
        if self.context is None or self.messages is not None:
            raise InvalidRequestError("give either context or messages", "context")
        if not isinstance(self.context, str | list):
            raise InvalidRequestError("context must be a text or a list of token ids", "context")
        for name in ("tools", *ChatFields.model_fields):
            if getattr(self, name):
                raise InvalidRequestError(f"{name} needs messages, not context", name)
        return self.context

    def options(self) -> Options:
        return Options(
            logprobs=self.top_logprobs,
            logprob_token_ids=self.logprob_token_ids,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
        )


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["Scoring"])

    @routes.post("/v1/loglikelihood", openapi_extra=takes(LoglikelihoodRequest))
    async def loglikelihood(request: Request) -> Response:
        """Scores each continuation of one context, which is read once."""
        body = await reader.read(request, LoglikelihoodRequest)
        service = models.resolve(body.model, can_chat if body.messages else can_generate)
        token_texts, token_bytes = service.chat_token_texts, service.tokenizer.token_bytes
        split = await service.split(
            body.source(),
            body.continuations,
            add_special_tokens=body.add_special_tokens,
            overflow="refuse" if body.truncate_prompt_tokens is None else "shorten",
            apart=bool(body.tokenize_apart),
        )
        with field_names({"logprobs": "top_logprobs"}):
            scoring = await service.score(split, body.options())
        choices = await whole_choices(request, scoring.call)
        k, usage = scoring.call.prepared.options.logprobs, scoring.usage

        def render() -> Response:
            items = (
                _item(index, result, k, token_texts, token_bytes)
                | ({"unscored": split.unscored[index]} if split.unscored[index] else {})
                for index, result in enumerate(scoring.likelihoods(choices))
            )
            return json_response(
                {
                    "object": "list",
                    "model": service.model_names[0],
                    "system_fingerprint": service.card.fingerprint,
                    "data": [orjson.Fragment(orjson.dumps(item)) for item in items],
                    "usage": {
                        "prompt_tokens": usage.prompt_tokens,
                        "completion_tokens": 0,
                        "total_tokens": usage.prompt_tokens,
                        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                    },
                    **warnings_of(body, scoring.call.prepared),
                }
            )

        return await render_reply(sum(map(len, split.continuations)) * (1 + (k or 0)), render)

    return routes


def _item(
    index: int,
    result: Likelihood,
    k: int | None,
    token_texts: Mapping[int, str],
    token_bytes: Callable[[int], bytes],
) -> dict[str, Any]:
    tokens = [OutputToken(i, token_bytes(i), 0, score) for i, score in zip(*result, strict=True)]
    entries = chat_logprobs(tokens, k or 0, token_texts, token_bytes)["content"]
    for entry, token_id, score in zip(entries, *result, strict=True):
        entry.update(id=token_id, rank=score.rank)
        if k is None and not score.listed:
            del entry["top_logprobs"]
    # A long text's sum may truly lie below the floor, which stands only for minus infinity.
    logprob = FLOOR if result.logprob == float("-inf") else result.logprob
    return {"index": index, "logprob": logprob, "is_greedy": result.is_greedy, "tokens": entries}

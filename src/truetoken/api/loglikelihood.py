"""POST /v1/loglikelihood: how likely each of several continuations is, and its words and tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import orjson
from pydantic import ConfigDict, Field, SkipValidation, StrictBool, StrictInt, StrictStr
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader, Integer, Number, Objects, Salt
from truetoken.api.common.fields import ChatFields, TokenIds
from truetoken.api.common.logprobs import FLOOR, chat_logprobs
from truetoken.api.common.replies import json_response, render_reply
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError
from truetoken.measure import units
from truetoken.measure.continuations import Likelihood, Scorer, ScoringRules
from truetoken.measure.offsets import token_ranges
from truetoken.measure.words import Spans, WordLayout, WordScorer, word_logprobs
from truetoken.service import (
    Limits,
    Options,
    PromptInput,
    ServedModels,
    Service,
    can_chat,
    can_fill_masks,
    can_generate,
    checks,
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
    start_token: StrictStr | StrictInt | StrictBool | None = Field(
        None, description="What the text follows: a token's text or id, or false for none."
    )
    temperature: Number | None = Field(None, description="Divides the logits.")
    entropy: bool | None = Field(None, description="Of the distribution behind each token.")
    window: Integer | None = Field(None, description="Scores any length, in windows of this size.")
    stride: Integer | None = Field(None, description="The tokens by which a window moves on.")
    by: Literal["word", "token"] | None = Field(
        None, description="Scores any length, in windows that overlap by half. `word` adds `words`."
    )
    spans: SkipValidation[list[list[tuple[int, int] | str] | None] | None] = Field(
        None, description="For each continuation, its words: pairs of offsets, or pieces of it."
    )
    correct_spaces: bool | None = Field(None, description="A word pays for the space after it.")
    within_word: bool | None = Field(None, description="A masked model also masks the word's rest.")
    cache_salt: Salt = None

    def source(self) -> PromptInput:
        if self.messages is not None and self.context is None:
            return self.chat(self.messages, self.tools)
        if self.context is None or self.messages is not None:
            message = 'give either context, which may be "", or messages'
            raise InvalidRequestError(message, "context")
        if not isinstance(self.context, str | list):
            raise InvalidRequestError("context must be a text or a list of token ids", "context")
        for name in ("tools", *ChatFields.model_fields):
            if getattr(self, name):
                raise InvalidRequestError(f"{name} needs messages, not context", name)
        return self.context

    def rules(self) -> ScoringRules:
        for name in ("spans", "correct_spaces"):
            if getattr(self, name) not in (None, False) and self.by != "word":
                raise InvalidRequestError(f'{name} needs by: "word"', name)
        return ScoringRules(
            options=Options(
                logprobs=self.top_logprobs,
                logprob_token_ids=self.logprob_token_ids,
                entropy=self.entropy,
                temperature=self.temperature,
                add_special_tokens=self.add_special_tokens,
                truncate_prompt_tokens=self.truncate_prompt_tokens,
                cache_salt=self.cache_salt,
            ),
            tokenize_apart=self.tokenize_apart,
            start_token=self.start_token,
            window=self.window,
            stride=self.stride,
            within_word=self.within_word,
            is_itemized=self.by is not None,
        )

    async def read_spans(self, words: WordScorer, limits: Limits) -> list[Spans]:
        """Each continuation's, if words were asked for."""
        if self.by != "word":
            return []
        texts = list(checks.items("continuations", self.continuations, limits.max_sequences))
        spans = [None] * len(texts) if self.spans is None else self.spans
        if not (isinstance(spans, list) and len(spans) == len(texts)):
            raise InvalidRequestError("spans must have one list for each continuation", "spans")
        return await words.read_spans(texts, spans)


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Scoring")

    @routes.post("/v1/loglikelihood", LoglikelihoodRequest)
    async def loglikelihood(request: Request) -> Response:
        """Scores each continuation of one context, which is read once."""
        body = await reader.read(request, LoglikelihoodRequest)
        task = can_chat if body.messages else can_fill_masks if body.within_word else can_generate
        service = await models.resolve(body.model, task)
        with field_names({"logprobs": "top_logprobs"}):
            scorer = Scorer(service, body.rules())
        words = WordScorer(scorer, body.correct_spaces)
        spans = await body.read_spans(words, service.limits)
        plan = await scorer.plan(body.source(), body.continuations)
        if not plan.texts:
            raise InvalidRequestError("continuations must not be empty", "continuations")
        layouts = await words.layouts(plan.texts, spans) if spans else []
        [results], usage = await scorer.score_at_once([plan])
        shifts = [await words.shifts(text) for text in plan.texts] if layouts else []
        k, start_id = scorer.options.logprobs, plan.start_id
        of_spans = next((layout.warnings for layout in layouts if layout.warnings), ())
        warnings = [*body.warnings, *map(str, plan.warnings + of_spans)]

        def item(index: int, result: Likelihood) -> dict[str, Any]:
            found = {"index": index, **_totals(result), "tokens": _tokens(service, result, k)}
            if layouts:
                logprobs = word_logprobs(layouts[index], result, shifts[index])
                found["words"] = _words(layouts[index], result, logprobs)
            return found | ({"unscored": result.unscored} if result.unscored else {})

        def render() -> Response:
            start = {} if start_id is None else {"start_token": service.chat_token_texts[start_id]}
            return json_response(
                {
                    "object": "list",
                    "model": service.model_names[0],
                    "system_fingerprint": service.card.fingerprint,
                    **start,
                    **({"pseudo_loglikelihood": True} if scorer.is_masked else {}),
                    "data": [orjson.Fragment(orjson.dumps(item(*x))) for x in enumerate(results)],
                    "usage": {
                        "prompt_tokens": usage.prompt_tokens,
                        "completion_tokens": 0,
                        "total_tokens": usage.prompt_tokens,
                        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                    },
                    **({"warnings": warnings} if warnings else {}),
                }
            )

        width = 1 + (k or 0) + len(scorer.options.logprob_token_ids or ())
        return await render_reply(width * sum(len(result.ids) for result in results), render)

    return routes


def _totals(result: Likelihood) -> dict[str, Any]:
    logprob, size = result.logprob, units.scored_bytes(result.text, result.unscored)
    return {
        "logprob": _sum_for_json(logprob),
        "is_greedy": result.is_greedy,
        "perplexity": units.finite(units.perplexity(logprob, len(result.ids))),
        "bits_per_byte": units.finite(units.bits_per_byte(logprob, size)),
    }


def _sum_for_json(logprob: float) -> float | None:
    """A long text's sum may truly lie below the floor, which stands only for minus infinity."""
    return FLOOR if logprob == float("-inf") else units.finite(logprob)


def _tokens(service: Service, result: Likelihood, k: int | None) -> list[dict[str, Any]]:
    token_bytes, pairs = service.tokenizer.token_bytes, zip(result.ids, result.scores, strict=True)
    tokens = [OutputToken(i, token_bytes(i), 0, score) for i, score in pairs]
    logprobs = chat_logprobs(tokens, k or 0, service.chat_token_texts, token_bytes)
    entries: list[dict[str, Any]] = logprobs["content"]
    ranges = token_ranges(service.tokenizer, result.text, result.ids)
    for index, (entry, score) in enumerate(zip(entries, result.scores, strict=True)):
        entry.update(id=result.ids[index], rank=score.rank)
        entry["surprisal"] = units.finite(units.surprisal(score.logprob))
        entry["start"], entry["end"] = ranges[index]
        entry["context_tokens"] = result.context_lengths[index]
        if score.entropy is not None:
            entry["entropy"] = score.entropy
        if k is None and not score.listed:
            del entry["top_logprobs"]
    return entries


def _words(
    layout: WordLayout, result: Likelihood, logprobs: Sequence[float]
) -> list[dict[str, Any]]:
    entries = []
    for (start, end, tokens, is_scored), logprob in zip(layout.words, logprobs, strict=True):
        entry = {
            "word": result.text[start:end],
            "start": start,
            "end": end,
            "logprob": _sum_for_json(logprob),
            "surprisal": units.finite(units.surprisal(logprob)),
            "first_token": tokens.start,
            "tokens": len(tokens),
            "context_tokens": result.context_lengths[tokens.start] if is_scored else None,
        }
        entropy = result.scores[tokens.start].entropy if is_scored else None
        entries.append(entry | ({} if entropy is None else {"entropy": entropy}))
    return entries

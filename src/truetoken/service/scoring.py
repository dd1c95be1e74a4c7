"""Scores continuations: a sequence for each, which samples nothing and shares the context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, fsum, inf
from typing import NamedTuple

from truetoken.cards import ModelCard
from truetoken.config import Limits
from truetoken.errors import GenerationError, InvalidRequestError, option
from truetoken.service import checks
from truetoken.service.call import Call, Choice, Usage
from truetoken.service.checks import Check
from truetoken.service.continuations import Ids, TokenizedContinuations
from truetoken.service.options import Options
from truetoken.service.preparation import PreparedCall
from truetoken.service.prompts import Prompt
from truetoken.types import Logprobs, Request, Stopping, TokenScore

_SAMPLE_NOTHING = Stopping(max_tokens=0)
_IDS_PER_ENTRY = 4  # every sequence holds the context's ids, which weigh less than a reply's entry


class Likelihood(NamedTuple):
    """A continuation's tokens, and a score for each."""

    ids: Ids
    scores: tuple[TokenScore, ...]

    @property
    def logprob(self) -> float:
        return fsum(score.logprob for score in self.scores)

    @property
    def is_greedy(self) -> bool:
        return all(score.rank == 1 for score in self.scores)


def perplexity(logprob: float, num_tokens: int) -> float:
    try:
        return exp(-logprob / num_tokens)
    except OverflowError:
        return inf


def scoring_temperature(given: float | None) -> float:
    """Unlike sampling's, it cannot be 0: every token but one would have no probability."""
    return 1.0 if given is None else checks.number("temperature", given, 1e-3, 1e6)


@dataclass(frozen=True)
class Scoring:
    """A running call whose choices are the continuations of one context."""

    call: Call
    continuations: Sequence[Ids]

    async def whole(self) -> list[Likelihood]:
        return self.likelihoods(await self.call.whole())

    def likelihoods(self, choices: Sequence[Choice]) -> list[Likelihood]:
        results = []
        for ids, choice in zip(self.continuations, choices, strict=True):
            scores = tuple(filter(None, choice.prompt_scores[-len(ids) :]))
            if len(scores) != len(ids):
                raise GenerationError("the request was cancelled")
            results.append(Likelihood(ids, scores))
        return results

    @property
    def usage(self) -> Usage:
        """The context counts once, and every continuation's tokens count as prompt tokens."""
        usage = self.call.usage
        scored = sum(map(len, self.continuations))
        return replace(usage, prompt_tokens=usage.prompt_tokens + scored)


def joined(calls: Sequence[PreparedCall]) -> PreparedCall:
    """One call with the sequences of several, each of which counts as a prompt of its own."""
    return PreparedCall(
        options=calls[0].options,
        prompts=tuple(call.prompts[0] for call in calls for _ in call.requests),
        requests=tuple(request for call in calls for request in call.requests),
        n=1,
        best_of=1,
    )


def results_by_split(
    splits: Sequence[TokenizedContinuations], call: Call, choices: Sequence[Choice]
) -> tuple[list[list[Likelihood]], Usage]:
    """Takes a joined call apart again. In the usage, each context counts once."""
    results, num_tokens, num_cached, end = [], 0, 0, 0
    for split in splits:
        start, end = end, end + len(split.continuations)
        results.append(Scoring(call, split.continuations).likelihoods(choices[start:end]))
        num_tokens += len(choices[start].prompt.ids) + sum(map(len, split.continuations))
        num_cached += min(call.cached_tokens[index] for index in range(start, end))
    return results, Usage(prompt_tokens=num_tokens, completion_tokens=0, cached_tokens=num_cached)


class ScoringPreparer:
    """Of the options it reads those of logprobs, the temperature, truncation and the salt."""

    def __init__(self, card: ModelCard, limits: Limits) -> None:
        self._card, self._limits = card, limits
        self._check = Check(card, limits)

    def check(self, split: TokenizedContinuations, options: Options) -> Options:
        """Refuses what cannot be scored, and returns the options in their plain form."""
        options = Options(**options.checked(self._check))
        scoring_temperature(options.temperature)
        if not split.continuations:
            raise InvalidRequestError("continuations must not be empty", "continuations")
        limit = self._card.context_len
        for index, ids in enumerate(split.continuations):
            if not ids:
                message = f"continuations[{index}] is empty: it must hold at least one token"
                raise InvalidRequestError(message, "continuations")
            if (total := self._num_kept(split.context, ids, options) + len(ids)) > limit:
                raise InvalidRequestError(
                    f"This model's maximum context length is {limit} tokens, but the context and "
                    f"continuations[{index}] have {total} tokens. Shorten them"
                    f"{option('truncate_prompt_tokens', ', or set ')}.",
                    "continuations" if len(ids) >= limit else "context",
                    "context_length_exceeded",
                )
        return options

    def prepare(
        self, split: TokenizedContinuations, options: Options, call_id: str
    ) -> PreparedCall:
        options = self.check(split, options)
        kept = [self._num_kept(split.context, ids, options) for ids in split.continuations]
        num_top = (options.logprobs or 0) + len(options.logprob_token_ids or ())
        self._check_size(split, sum(kept), num_top)
        contexts = {count: split.added.cut(split.context, count) for count in set(kept)}
        requests = tuple(
            self._request(contexts[count], ids, options, call_id)
            for count, ids in zip(kept, split.continuations, strict=True)
        )
        prompts, n = (Prompt(ids=contexts[max(kept)]),), len(requests)
        return PreparedCall(
            options=options,
            prompts=prompts,
            requests=requests,
            n=n,
            best_of=n,
            warnings=split.warnings,
        )

    def _num_kept(self, context: Ids, continuation: Ids, options: Options) -> int:
        most = options.truncate_prompt_tokens
        if most == -1:
            most = max(self._card.context_len - len(continuation), 1)
        return min(len(context), most or len(context))

    def _check_size(
        self, split: TokenizedContinuations, num_context_ids: int, num_top: int
    ) -> None:
        entries = sum(map(len, split.continuations)) * (1 + num_top)
        entries = max(entries, num_context_ids // _IDS_PER_ENTRY)
        if entries > self._limits.max_reply_entries:
            raise InvalidRequestError(
                f"the call would hold {entries} tokens and alternatives, and the limit is "
                f"{self._limits.max_reply_entries}; ask for fewer continuations or alternatives",
                "continuations",
            )

    def _request(self, context: Ids, continuation: Ids, options: Options, call_id: str) -> Request:
        is_target = self._card.is_encoder_decoder
        return Request(
            call_id=call_id,
            prompt_ids=context if is_target else context + continuation,
            target_ids=continuation if is_target else (),
            seed=0,
            stopping=_SAMPLE_NOTHING,
            logprobs=Logprobs(
                prompt=options.logprobs or 0,
                prompt_start=0 if is_target else len(context),
                token_ids=tuple(options.logprob_token_ids or ()),
                entropy=bool(options.entropy),
                temperature=scoring_temperature(options.temperature),
            ),
            cache_salt=options.cache_salt,
        )

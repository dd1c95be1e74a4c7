"""Scores continuations of a context. Every front end's logprobs of a given text come from here."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from truetoken.errors import InvalidRequestError, TruetokenWarning, option
from truetoken.measure.masked import MaskedCopy, tokenize_masked
from truetoken.measure.offsets import token_ranges
from truetoken.measure.ordered import Job, run_in_order, weight_of
from truetoken.measure.start_token import StartToken, text_start
from truetoken.measure.tokenizing import (
    Continuation,
    ContinuationTokenizer,
    TokenizedContinuations,
    check_continuations,
    missing_space_warnings,
)
from truetoken.measure.windows import Ids, RollingWindows, Window
from truetoken.service import Options, PromptInput, Service, Usage, checks
from truetoken.service.input_size import input_size
from truetoken.service.prompt_only import read_prompts, request_for
from truetoken.service.service import new_call_id, size_of_inputs
from truetoken.service.workers import stop_if_abandoned
from truetoken.types import Logprobs, TokenScore

ScoredSequence = Window | MaskedCopy

_SIZE_OF_A_CONTINUATION = 256  # for the workers: it is tokenised behind the context's end
_SIZE_OF_A_SEQUENCE = 16
_SEQUENCES_PER_BATCH, _SCORES_PER_BATCH = 128, 4096
_IDS_PER_ENTRY = 4  # every sequence holds its context's ids, which weigh less than a reply's entry


@dataclass(frozen=True, kw_only=True)
class ScoringRules:
    """How texts are scored. None means left out."""

    # Of these it reads the logprobs', the temperature, special tokens, truncation and the salt.
    options: Options = field(default_factory=Options)
    tokenize_apart: bool | None = None
    start_token: StartToken = None
    window: int | None = None
    stride: int | None = None
    within_word: bool | None = None  # for a masked model
    # Each token's own score is the result, so any length is read, in windows that overlap by half.
    is_itemized: bool = False


class PlannedText(NamedTuple):
    """A continuation that has been checked, and the sequences that will score it."""

    text: str  # as it was given, or the text of its ids
    ids: Ids  # those that are scored
    unscored: str  # the start of the text, which `ids` lack
    num_sequences: int
    sequences: Callable[[], Iterable[ScoredSequence]]  # made on demand, since they may be many


class ScoringPlan(NamedTuple):
    """One context's continuations, ready to run."""

    texts: Sequence[PlannedText]
    num_tokens: int  # of the context, once, and of every continuation
    start_id: int | None  # the token that was put before the caller's text
    warnings: tuple[TruetokenWarning, ...]

    @property
    def weight(self) -> int:
        return weight_of(sum(text.num_sequences for text in self.texts), self.num_tokens)


class Likelihood(NamedTuple):
    """A continuation's tokens, and a score for each."""

    text: str
    ids: Ids
    unscored: str
    scores: Sequence[TokenScore]
    context_lengths: Sequence[int]  # for each token, how many others the model saw

    @property
    def logprob(self) -> float:
        return math.fsum(score.logprob for score in self.scores)

    @property
    def is_greedy(self) -> bool:
        return all(score.rank == 1 for score in self.scores)


class _Scores(NamedTuple):
    """What one sequence gave."""

    scores: Sequence[TokenScore]
    context_lengths: Sequence[int]
    cached_tokens: int


def scoring_temperature(given: float | None) -> float:
    """Unlike sampling's, it cannot be 0: every token but one would have no probability."""
    return 1.0 if given is None else checks.number("temperature", given, 1e-3, 1e6)


class Scorer:
    """Scores texts by one set of rules, which it checks at once. Its sequences run in order.

    A masked model gives each text's pseudo-log-likelihood.
    """

    def __init__(self, service: Service, rules: ScoringRules) -> None:
        card = service.card
        self.service, self.is_masked = service, card.mask_id is not None
        if not self.is_masked:
            service.check_generates()
        self.options = options = Options(
            **rules.options.checked(checks.Check(card, service.limits))
        )
        self._apart = checks.optional_boolean("tokenize_apart", rules.tokenize_apart)
        self._within_word = checks.optional_boolean("within_word", rules.within_word)
        if self._within_word and not self.is_masked:
            raise InvalidRequestError("within_word needs a masked model", "within_word")
        if self.is_masked and (self._apart or options.truncate_prompt_tokens):
            name = "tokenize_apart" if self._apart else "truncate_prompt_tokens"
            raise InvalidRequestError(f"{name} is not offered for a masked model", name)
        self._start = text_start(service, rules.start_token, options.add_special_tokens)
        self._can_roll, self.rolling = card.generates and not card.is_encoder_decoder, None
        if (rules.window, rules.stride) != (None, None) or (rules.is_itemized and self._can_roll):
            self.rolling = RollingWindows.of(
                card, rules.window, rules.stride, overlaps=rules.is_itemized
            )
        self._allows_empty = rules.is_itemized
        logprobs = Logprobs(
            prompt=options.logprobs or 0,
            token_ids=tuple(options.logprob_token_ids or ()),
            entropy=bool(options.entropy),
            temperature=scoring_temperature(options.temperature),
        )
        self.request = request_for((), new_call_id(), logprobs, options.cache_salt)

    async def plan(
        self, context: PromptInput, continuations: Sequence[Continuation]
    ) -> ScoringPlan:
        """Checks and tokenises. Raises InvalidRequestError."""
        size = _SIZE_OF_A_CONTINUATION * input_size(continuations)
        if size:
            size = size_of_inputs(chain([context], continuations), size)
        plan = self._plan_masked if self.is_masked else self._plan
        return await self.service.workers.run(size, partial(plan, context, continuations))

    async def score(
        self, plan: ScoringPlan, advance: Callable[[int], None] | None = None
    ) -> list[Likelihood]:
        """Feeds the engine as it makes room. `advance` is told of finished continuations."""
        ends, num_done = list(accumulate(text.num_sequences for text in plan.texts)), 0

        async def run(batch: Sequence[ScoredSequence]) -> list[_Scores]:
            nonlocal num_done
            found = await self._run(batch)
            before, num_done = num_done, num_done + len(batch)
            if advance:
                advance(bisect_right(ends, num_done) - bisect_right(ends, before))
            return found

        jobs = (Job(partial(run, batch), weight) for batch, weight in _batches(_sequences([plan])))
        return _likelihoods(plan, list(chain.from_iterable(await run_in_order(jobs))))

    async def score_at_once(
        self, plans: Sequence[ScoringPlan]
    ) -> tuple[list[list[Likelihood]], Usage]:
        """For a server: the plans are held to its limits, and admitted whole or not at all."""
        size = _SIZE_OF_A_SEQUENCE * sum(plan.weight for plan in plans)
        await self.service.workers.run(size, lambda: self._check_limits(plans))
        found = await self._run(_sequences(plans), size)
        results, num_cached, end = [], 0, 0
        for plan in plans:
            start, end = end, end + sum(text.num_sequences for text in plan.texts)
            results.append(_likelihoods(plan, found[start:end]))
            # The sequences share the context's work, so it was cached as far as it was for all.
            num_cached += min((each.cached_tokens for each in found[start:end]), default=0)
        num_tokens = sum(plan.num_tokens for plan in plans)
        return results, Usage(
            prompt_tokens=num_tokens, completion_tokens=0, cached_tokens=num_cached
        )

    def _check_limits(self, plans: Sequence[ScoringPlan]) -> None:
        """Refuses plans that are too large for one request."""
        limits, texts = self.service.limits, [text for plan in plans for text in plan.texts]
        if (count := sum(text.num_sequences for text in texts)) > limits.max_sequences:
            raise InvalidRequestError(
                f"continuations need {count} sequences, and the limit is {limits.max_sequences}; "
                f"send less text{option('stride', ', or raise ') if self.rolling else ''}",
                "continuations",
            )
        wanted = self.request.logprobs
        width = 1 + (wanted.prompt or 0) + len(wanted.token_ids)
        entries, most = width * sum(len(text.ids) for text in texts), limits.max_reply_entries
        if entries > most:
            raise self._too_large(entries)
        num_ids = 0
        for plan in plans:
            num_ids = self.checked_size(plan, num_ids)

    def checked_size(self, plan: ScoringPlan, num_ids: int) -> int:
        """Adds the ids of the plan's sequences to those of a request, and refuses too many."""
        most = _IDS_PER_ENTRY * self.service.limits.max_reply_entries
        for sequence in _sequences([plan]):
            if (num_ids := num_ids + sequence.num_tokens) > most:
                raise self._too_large(num_ids // _IDS_PER_ENTRY)
        return num_ids

    def _too_large(self, num_entries: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"the call would hold at least {num_entries} tokens and alternatives, and the limit is "
            f"{self.service.limits.max_reply_entries}; ask for fewer "
            f"{option('continuations')} or alternatives",
            "continuations",
        )

    async def _run(self, sequences: Iterable[ScoredSequence], size: int = 0) -> list[_Scores]:
        card = self.service.card
        built = await self.service.workers.run(
            size, lambda: [(x.request(self.request, card), x.context_lengths) for x in sequences]
        )
        deltas = (
            await read_prompts(self.service, [request for request, _ in built]) if built else []
        )
        return [
            _Scores(tuple(filter(None, x.prompt_scores[-len(lengths) :])), lengths, x.cached_tokens)
            for x, (_, lengths) in zip(deltas, built, strict=True)
        ]

    def _plan(self, context: PromptInput, continuations: Sequence[Continuation]) -> ScoringPlan:
        reads_end_only = self.rolling or self.options.truncate_prompt_tokens is not None
        tokenized = ContinuationTokenizer(self.service, self.options.cache_salt).tokenize(
            context,
            continuations,
            self._start,
            add_special_tokens=self.options.add_special_tokens,
            overflow="shorten" if reads_end_only else "refuse",
            must_fit=not self.rolling,
            apart=self._apart,
        )
        if not tokenized.context and self.service.card.is_encoder_decoder:
            raise InvalidRequestError("context is empty: it must hold a token", "context")
        lengths = [self._num_kept(tokenized.context, ids) for ids in tokenized.continuations]
        contexts = {count: tokenized.added.cut(tokenized.context, count) for count in set(lengths)}
        texts = [
            self._planned(index, item, contexts[count], tokenized)
            for index, (item, count) in enumerate(zip(continuations, lengths, strict=True))
        ]
        num_tokens = max(lengths, default=0) + sum(map(len, tokenized.continuations))
        start_id = tokenized.context[0] if tokenized.added.before else None
        return ScoringPlan(texts, num_tokens, start_id, tokenized.warnings + self._unknown(texts))

    def _num_kept(self, context: Ids, ids: Ids) -> int:
        """How many of the context's tokens stay before this continuation."""
        most, limit = self.options.truncate_prompt_tokens, self.service.card.context_len
        if most == -1:
            most = limit if self.rolling else max(limit - len(ids), 1)
        return min(len(context), most or len(context))

    def _planned(
        self, index: int, item: Continuation, context: Ids, tokenized: TokenizedContinuations
    ) -> PlannedText:
        ids, unscored = tokenized.continuations[index], tokenized.unscored[index]
        card, tokenizer = self.service.card, self.service.tokenizer
        self._check_not_empty(index, ids)
        if tokenized.views:
            self._check_stays_whole(len(tokenized.context), len(context), len(ids))
        if not self.rolling and (total := len(context) + len(ids)) > card.context_len:
            is_long = len(ids) >= card.context_len
            remedy = option("truncate_prompt_tokens", ", or set ")
            if is_long and self._can_roll:
                remedy = option("stride", ", or score in rolling windows with ")
            subject = f"the context and continuations[{index}] have"
            param = "continuations" if is_long else "context"
            raise checks.too_long(subject, total, card, param, remedy)
        text = item if isinstance(item, str) else tokenizer.decode(ids, starts_text=False)
        if ids and not context:  # nothing predicts the first token
            unscored = text[: token_ranges(tokenizer, text, ids)[0][1]]
            context, ids = ids[:1], ids[1:]
        if self.rolling and not tokenized.views:
            count = self.rolling.count(len(context), len(ids))
            return PlannedText(text, ids, unscored, count, partial(self.rolling.over, context, ids))
        windows = [Window(context, ids, tokenized.views)] if ids else []
        return PlannedText(text, ids, unscored, len(windows), lambda: windows)

    def _check_stays_whole(self, num_context: int, num_kept: int, num_ids: int) -> None:
        """Refuses what would cut a context that has images."""
        card, total = self.service.card, num_context + num_ids
        if total > card.context_len:
            raise checks.too_long("the images and the text have", total, card, "context")
        if num_kept < num_context or (self.rolling and total > self.rolling.size):
            name = "truncate_prompt_tokens" if num_kept < num_context else "window"
            raise InvalidRequestError(f"{name} cannot cut a chat that has images", name)

    def _plan_masked(
        self, context: PromptInput, continuations: Sequence[Continuation]
    ) -> ScoringPlan:
        check_continuations(continuations, self.service.limits)
        given = [item for item in continuations if isinstance(item, str)]
        if not isinstance(context, str) or len(given) < len(continuations):
            message = "a masked model scores texts, not token ids or messages"
            raise InvalidRequestError(message, "continuations")
        if len(context) * len(given) > (limit := self.service.limits.max_prompt_chars):
            message = f"context is read for each continuation, which passes {limit} characters"
            raise InvalidRequestError(message, "context")
        texts, num_tokens, adds = [], 0, self.options.add_special_tokens
        for index, text in enumerate(given):
            stop_if_abandoned()
            read = tokenize_masked(self.service, context, text, "continuations", adds)
            self._check_not_empty(index, read.ids)
            copies = partial(read.copies, self._within_word)
            texts.append(PlannedText(text, read.ids, read.unscored, len(read.ids), copies))
            num_tokens += len(read.all_ids)
        warnings = missing_space_warnings(context, given) + self._unknown(texts)
        return ScoringPlan(texts, num_tokens, None, warnings)

    def _unknown(self, texts: Sequence[PlannedText]) -> tuple[TruetokenWarning, ...]:
        """Warns of the first text whose score is partly that of the unknown token."""
        for each in texts:
            if self.service.tokenizer.has_unknown(each.text, each.ids):
                message = (
                    f"this model has no token for a part of {each.text[:40]!r}, so its token for "
                    "unknown text was scored there"
                )
                return (TruetokenWarning(message, "unknown_token"),)
        return ()

    def _check_not_empty(self, index: int, ids: Ids) -> None:
        if not (ids or self._allows_empty):
            message = f"continuations[{index}] is empty: it must hold at least one token"
            raise InvalidRequestError(message, "continuations")


def _sequences(plans: Iterable[ScoringPlan]) -> Iterator[ScoredSequence]:
    return (sequence for plan in plans for text in plan.texts for sequence in text.sequences())


def _batches(sequences: Iterable[ScoredSequence]) -> Iterator[tuple[list[ScoredSequence], int]]:
    """The sequences in groups that are submitted together, each with its weight."""
    batch, num_scores = [], 0
    for sequence in sequences:
        batch.append(sequence)
        num_scores += len(sequence.context_lengths)
        if len(batch) == _SEQUENCES_PER_BATCH or num_scores >= _SCORES_PER_BATCH:
            yield batch, weight_of(len(batch), num_scores)
            batch, num_scores = [], 0
    if batch:
        yield batch, weight_of(len(batch), num_scores)


def _likelihoods(plan: ScoringPlan, found: Sequence[_Scores]) -> list[Likelihood]:
    results, end = [], 0
    for text in plan.texts:
        start, end = end, end + text.num_sequences
        scores = [score for each in found[start:end] for score in each.scores]
        lengths = [length for each in found[start:end] for length in each.context_lengths]
        assert len(scores) == len(text.ids)
        results.append(Likelihood(text.text, text.ids, text.unscored, scores, lengths))
    return results

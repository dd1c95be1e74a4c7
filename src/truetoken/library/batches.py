"""Runs lists of any length: all is checked first, and then fed to the engine as it makes room."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from truetoken.errors import InvalidRequestError
from truetoken.library.arguments import ScoringRules, start_ids
from truetoken.library.progress import Progress
from truetoken.library.results import Score, score_of
from truetoken.library.rolling import Rolling
from truetoken.service import (
    Chat,
    Choice,
    Likelihood,
    Options,
    PreparedCall,
    PromptInput,
    Service,
    TokenizedContinuations,
    checks,
)
from truetoken.service.continuations import Continuation, Ids

T = TypeVar("T")
Question = tuple[PromptInput, Sequence[Continuation]]

_PROMPTS_AT_ONCE = 256  # bounds the tokenising that Ctrl-C cannot cut short
_CONTINUATIONS_PER_CALL = 128
_SEQUENCES_IN_FLIGHT = 512
_SEQUENCES_OF_A_LONG_TEXT = 16


async def generate_all(
    service: Service,
    inputs: Sequence[PromptInput],
    options: Options,
    fallback: Options,
    progress: Progress,
    warnings: list[str],
) -> list[Choice]:
    """Every choice of every prompt, in order."""
    calls: list[PreparedCall] = []
    for start in range(0, len(inputs), _PROMPTS_AT_ONCE):
        part = inputs[start : start + _PROMPTS_AT_ONCE]
        try:
            calls.append(await service.prepare(part, options, fallback))
        except InvalidRequestError as error:
            if error.param in ("prompt", "messages"):
                for index, source in enumerate(part, start):
                    with naming_item(index, len(inputs)):
                        await service.prepare([source], options, fallback)
            raise
        await asyncio.sleep(0)

    async def generate(prepared: PreparedCall, index: int) -> list[Choice]:
        requests = prepared.requests[index * prepared.best_of : (index + 1) * prepared.best_of]
        call = await service.submit(
            replace(prepared, prompts=(prepared.prompts[index],), requests=requests)
        )
        warnings.extend(call.prepared.warnings)
        choices = await call.whole()
        progress.advance(1)
        return choices

    jobs = [partial(generate, call, i) for call in calls for i in range(len(call.prompts))]
    return await run_in_order(jobs, calls[0].best_of) if jobs else []


async def score_all(
    service: Service,
    questions: Sequence[Question],
    rules: ScoringRules,
    progress: Progress,
    warnings: list[str],
) -> list[list[Score]]:
    """For each question, the score of each of its continuations."""
    call_id, options = secrets.token_hex(16), rules.options
    rolling = None
    if (rules.window, rules.stride) != (None, None):
        rolling = Rolling.of(service.card, rules.window, rules.stride)

    async def score(split: TokenizedContinuations) -> list[Likelihood]:
        results = await (await service.score(split, options, call_id=call_id)).whole()
        progress.advance(len(results))
        return results

    async def score_long(rolling: Rolling, context: Ids, ids: Ids) -> list[Likelihood]:
        result = await rolling.score(service, context, ids, call_id, options)
        progress.advance(1)
        return [result]

    jobs: list[Callable[[], Awaitable[list[Likelihood]]]] = []
    unscored: list[Sequence[str]] = []
    for index, (context, continuations) in enumerate(questions):
        if not continuations:
            unscored.append(())
            continue
        with naming_item(index, len(questions)):
            split = await _checked_split(service, context, continuations, rules, bool(rolling))
        unscored.append(split.unscored)
        warnings += (_item(index, len(questions)) + text for text in split.warnings)
        if rolling:
            jobs += (partial(score_long, rolling, split.context, x) for x in split.continuations)
        else:
            for start in range(0, len(continuations), _CONTINUATIONS_PER_CALL):
                part = split.continuations[start : start + _CONTINUATIONS_PER_CALL]
                jobs.append(partial(score, replace(split, continuations=part)))
        await asyncio.sleep(0)
    mean_size = sum(len(continuations) for _, continuations in questions) // max(len(jobs), 1)
    found = iter(await run_in_order(jobs, _SEQUENCES_OF_A_LONG_TEXT if rolling else mean_size))
    return [
        [
            score_of(continuation, next(found), service.tokenizer, left_out)
            for continuation, left_out in zip(continuations, texts, strict=True)
        ]
        for (_, continuations), texts in zip(questions, unscored, strict=True)
    ]


async def _checked_split(
    service: Service,
    context: PromptInput,
    continuations: Sequence[Continuation],
    rules: ScoringRules,
    is_rolling: bool,
) -> TokenizedContinuations:
    split = await service.split(
        context,
        continuations,
        add_special_tokens=rules.options.add_special_tokens,
        apart=bool(rules.tokenize_apart),
    )
    if rules.start_token is not None:
        if context:
            raise InvalidRequestError("start_token needs an empty context", "start_token")
        split = replace(split, context=await start_ids(service, rules.start_token))
    checked = split
    if is_rolling:  # any length will do
        checked = TokenizedContinuations(
            split.context[-1:], tuple(ids[:1] for ids in split.continuations)
        )
    try:
        service.check_scoring(checked, rules.options)
    except InvalidRequestError as error:
        if error.code != "context_length_exceeded" or error.param != "continuations":
            raise
        message = f"{error.marked} With stride, a long text is scored in rolling windows."
        raise InvalidRequestError(message, error.param, error.code) from None
    return split


async def ids_of(
    service: Service,
    inputs: Sequence[PromptInput],
    add_special_tokens: bool | None,
    warnings: list[str],
) -> list[list[int]]:
    if add_special_tokens is not None:
        checks.boolean("add_special_tokens", add_special_tokens)
    rows = []
    for index, source in enumerate(inputs):
        with naming_item(index, len(inputs)):
            if isinstance(source, str | Chat):
                prompt = await service.tokenize(source, add_special_tokens=add_special_tokens)
                warnings += prompt.warnings
                source = prompt.ids
            rows.append(list(checks.token_ids("prompt", source, service.card.vocab_size)))
        await asyncio.sleep(0)
    return rows


async def run_in_order(
    jobs: Sequence[Callable[[], Awaitable[list[T]]]], sequences_per_job: int
) -> list[T]:
    results: list[list[T]] = [[] for _ in jobs]
    pending = enumerate(jobs)

    async def work() -> None:
        for index, job in pending:
            results[index] = await job()

    num_workers = min(len(jobs), max(2, _SEQUENCES_IN_FLIGHT // max(sequences_per_job, 1)))
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(num_workers):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [item for result in results for item in result]


@contextmanager
def naming_item(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if count > 1 and error.param in ("prompt", "messages", "context", "continuations", "text"):
            message = _item(index, count) + error.marked
            raise InvalidRequestError(message, error.param, error.code) from None
        raise


def _item(index: int, count: int) -> str:
    return f"item {index}: " if count > 1 else ""

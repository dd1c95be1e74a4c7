"""Runs lists of any length: all is checked first, and then fed to the engine as it makes room."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from truetoken.errors import InvalidRequestError
from truetoken.service import Choice, Likelihood, Options, PreparedCall, PromptInput, Service, Split
from truetoken.service.continuations import Continuation

T = TypeVar("T")
Advance = Callable[[int], None]

_PROMPTS_PER_PLAN = 256  # bounds the tokenising that Ctrl-C cannot cut short
_CONTINUATIONS_PER_CALL = 128
_SEQUENCES_IN_FLIGHT = 512


async def generate_all(
    service: Service,
    inputs: Sequence[PromptInput],
    options: Options,
    fallback: Options,
    advance: Advance,
) -> list[Choice]:
    """Every choice of every prompt, in order."""
    plans: list[PreparedCall] = []
    for start in range(0, len(inputs), _PROMPTS_PER_PLAN):
        part = inputs[start : start + _PROMPTS_PER_PLAN]
        try:
            plans.append(await service.plan(part, options, fallback))
        except InvalidRequestError as error:
            if error.param in ("prompt", "messages"):
                for index, source in enumerate(part, start):
                    with _naming_item(index, len(inputs)):
                        await service.plan([source], options, fallback)
            raise
        await asyncio.sleep(0)

    async def generate(plan: PreparedCall, index: int) -> list[Choice]:
        requests = plan.requests[index * plan.best_of : (index + 1) * plan.best_of]
        call = await service.submit(
            replace(plan, prompts=(plan.prompts[index],), requests=requests)
        )
        choices = await call.whole()
        advance(1)
        return choices

    jobs = [partial(generate, plan, i) for plan in plans for i in range(len(plan.prompts))]
    return await _run_in_order(jobs, plans[0].best_of) if jobs else []


async def score_all(
    service: Service,
    contexts: Sequence[PromptInput],
    continuations: Sequence[Continuation],
    options: Options,
    advance: Advance,
) -> list[Likelihood]:
    """Every continuation's likelihood after the first context, then after the second, and so on."""
    call_id = secrets.token_hex(16)

    async def score(split: Split) -> list[Likelihood]:
        results = await (await service.score(split, options, call_id=call_id)).whole()
        advance(len(results))
        return results

    jobs = []
    for index, context in enumerate(contexts):
        with _naming_item(index, len(contexts)):
            split = await service.split(
                context, continuations, add_special_tokens=options.add_special_tokens
            )
            service.check_scoring(split, options)
        for start in range(0, len(continuations), _CONTINUATIONS_PER_CALL):
            part = split.continuations[start : start + _CONTINUATIONS_PER_CALL]
            jobs.append(partial(score, replace(split, continuations=part)))
        await asyncio.sleep(0)
    return await _run_in_order(jobs, min(len(continuations), _CONTINUATIONS_PER_CALL))


async def _run_in_order(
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
def _naming_item(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if count > 1 and error.param in ("prompt", "messages", "context"):
            raise InvalidRequestError(f"item {index}: {error}", error.param, error.code) from None
        raise

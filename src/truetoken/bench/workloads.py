"""The workloads. Prompts are fresh and random, so a cache helps only where it is meant to."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from truetoken.bench.client import BenchClient
from truetoken.bench.limits import MachineLimits

# Each is one token in the usual vocabularies.
_WORDS = ("the", "of", "and", "in", "water", "city", "school", "light", "music", "house", "road")
_PASSAGE_WORDS = [8 + 37 * i % 113 for i in range(256)]  # from 8 to 120, in no order


@dataclass(frozen=True)
class Workload:
    unit: str
    amount: int  # how many units one run does
    run: Callable[[BenchClient], Awaitable[float]]  # returns the seconds that count
    least_s: Callable[[MachineLimits], float]
    generates: bool = True  # or it is for a model that embeds


async def _timed(*requests: Awaitable[object]) -> float:
    start = time.perf_counter()
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    return time.perf_counter() - start


async def _decode(client: BenchClient) -> float:
    first, last = await client.generate(client.random_ids(32), 96)
    return last - first


async def _depth(client: BenchClient) -> float:
    """All runs share a prompt. Its reading is not timed, so a cache only shortens the wait."""
    first, last = await client.generate(client.repeated_ids(8000), 96)
    return last - first


async def _prefill(client: BenchClient) -> float:
    prompt, start = client.random_ids(960), time.perf_counter()
    first, _ = await client.generate(prompt, 1)
    return first - start


async def _fewshot(client: BenchClient) -> float:
    shots, seconds = client.random_ids(400), 0.0
    for _ in range(12):
        question = shots + client.random_ids(40)
        seconds += await _timed(client.score([question + client.random_ids(4) for _ in range(4)]))
    return seconds


async def _embed(client: BenchClient) -> float:
    passages = [" ".join(random.choices(_WORDS, k=length)) for length in _PASSAGE_WORDS]
    return await _timed(client.embed(passages))


WORKLOADS = {
    "decode": Workload("output tokens", 95, _decode, lambda m: m.decoding_s(95, after=32)),
    "prefill": Workload("prompt tokens", 960, _prefill, lambda m: m.reading_s(960)),
    "batch": Workload(
        "output tokens",
        16 * 64,
        lambda client: _timed(*(client.generate(client.random_ids(128), 64) for _ in range(16))),
        lambda m: 16 * m.reading_s(128) + m.decoding_s(63, after=128, clients=16),
    ),
    "long": Workload(
        "tokens",
        4000 + 64,
        lambda client: _timed(client.generate(client.random_ids(4000), 64)),
        lambda m: m.reading_s(4000) + m.decoding_s(63, after=4000),
    ),
    "depth": Workload("output tokens", 95, _depth, lambda m: m.decoding_s(95, after=8000)),
    "perplexity": Workload(
        "tokens",
        4 * 512,
        lambda client: _timed(client.score([client.random_ids(512) for _ in range(4)])),
        lambda m: 4 * m.reading_s(512, scored=True),
    ),
    "fewshot": Workload(
        "answers",
        12 * 4,
        _fewshot,
        lambda m: m.reading_s(400, scored=True) + 12 * m.reading_s(56, after=400, scored=True),
    ),
    "embed": Workload(
        "passages",
        len(_PASSAGE_WORDS),
        _embed,
        lambda m: sum(map(m.reading_s, _PASSAGE_WORDS)),
        generates=False,
    ),
}

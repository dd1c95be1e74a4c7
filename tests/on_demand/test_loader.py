"""Weights and caches under one budget, with real engines."""

import asyncio
import weakref
from dataclasses import replace

import pytest
from support.driving import generating, open_engine, run
from support.gpus import ON_GPU, numbers, using_gpu
from support.tiny_model import tiny_model

from truetoken.config import EngineConfig
from truetoken.errors import LoadError
from truetoken.on_demand.loader import BudgetedLoader
from truetoken.types import Logprobs, Stopping, add_deltas

SHARED = EngineConfig(threads=1, max_num_batched_tokens=64, max_num_seqs=32, speculation=False)
BUDGET = 2_000_000


def load(loader, name, context_len=256, shared=SHARED, **settings):
    config = replace(shared, model=str(tiny_model(name)), **settings)
    return [loader.load(config, context_len, lambda num_bytes: None)]


def traffic(count, length=200):
    asked = (generating([n + 3] * 20, 0, logprobs=Logprobs(output=0)) for n in range(count))
    return [replace(r, stopping=Stopping(max_tokens=length, ignore_eos=True)) for r in asked]


async def replies(holder, asked):
    deltas = [[] for _ in asked]
    async for changed in await holder[0].model.engine.submit(asked):
        for index, delta in changed.items():
            deltas[index].append(delta)
    return numbers(list(map(add_deltas, deltas)))


def alone(name, asked):
    with open_engine(tiny_model(name), threads=1) as engine:
        return numbers(run(engine, asked))


def test_a_model_loads_while_another_fills_the_cache_and_no_bit_changes(monkeypatch):
    loader, asked = BudgetedLoader(SHARED, BUDGET), traffic(32)
    budget, first, overdrawn = loader._budget, load(loader, "first"), []
    make_way = budget.make_way
    monkeypatch.setattr(budget, "make_way", lambda: overdrawn.append(not make_way()) or make_way())

    async def main():
        running = asyncio.create_task(replies(first, asked))
        while budget.in_use < 0.9 * budget.capacity:
            await asyncio.sleep(0.001)
        second = await asyncio.to_thread(load, loader, "second")
        assert budget.in_use <= budget.capacity == BUDGET - first[0].set_aside - second[0].set_aside
        return second, await replies(second, asked[:2]), await running

    second, its_replies, first_replies = asyncio.run(main())
    assert any(overdrawn)
    assert (first_replies, its_replies) == (alone("first", asked), alone("second", asked[:2]))
    backend = weakref.ref(second[0].pools[0].backend)
    loader.unload(second)
    assert backend() is None  # though the thread that stepped it lives on
    loader.unload(first)
    assert (budget.capacity, budget.in_use, budget.pools) == (BUDGET, 0, [])


def test_what_does_not_fit_is_refused_and_leaves_the_budget_whole():
    with pytest.raises(LoadError, match=r"--memory-budget is 48.8 KiB"):
        load(BudgetedLoader(SHARED, 50_000), "first")
    loader = BudgetedLoader(SHARED, BUDGET)
    with pytest.raises(LoadError, match=r"a context of 8192 tokens .* --memory-budget"):
        load(loader, "first", max_model_len=8192)
    assert (loader._budget.capacity, loader._budget.pools) == (BUDGET, [])
    with pytest.raises(LoadError, match="too little memory: --memory-budget"):
        BudgetedLoader(SHARED, 1 << 60)


@pytest.mark.slow
def test_on_a_gpu():
    shared, asked = replace(SHARED, **ON_GPU), traffic(2, length=3)
    with using_gpu():
        loader = BudgetedLoader(shared, 1 << 26)
        held = {name: load(loader, name, shared=shared) for name in ("first", "second")}
    for name, holder in held.items():
        assert holder[0].model.card.is_on_gpu
        assert asyncio.run(replies(holder, asked)) == alone(name, asked)
        loader.unload(holder)

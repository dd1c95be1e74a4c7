import asyncio
from contextlib import closing

import pytest
from driving import request
from scripted import scripted_engine

from truetoken.engine.runner import Runner
from truetoken.errors import EngineDeadError, OverloadedError
from truetoken.types import Finish, Stopping

ENDLESS = request([1])
SHORT = request([2], stopping=Stopping(max_tokens=3))


def play(engine, scenario):
    with closing(Runner(engine, max_queued_seqs=4)) as runner:
        asyncio.run(scenario(runner))


async def finishes(generation):
    return {i: d.finish async for news in generation for i, d in news.items() if d.finish}


def test_a_full_queue_refuses_and_a_cancel_makes_room():
    async def scenario(runner):
        generation = await runner.submit([ENDLESS] * 3)
        with pytest.raises(OverloadedError):
            await runner.submit([SHORT] * 2)
        generation.cancel()
        assert await finishes(generation) == dict.fromkeys(range(3), Finish.CANCELLED)
        assert set((await finishes(await runner.submit([SHORT] * 2))).values()) == {
            Finish.MAX_TOKENS
        }
        stats = await runner.stats()
        assert stats.num_free_blocks == stats.num_blocks

    play(scripted_engine(context_len=4000), scenario)


def test_a_request_that_slipped_past_the_service_fails_alone():
    async def scenario(runner):
        generation = await runner.submit([request([10**6]), SHORT])
        assert await finishes(generation) == {0: Finish.ERROR, 1: Finish.MAX_TOKENS}

    play(scripted_engine(), scenario)


def test_waiting_callers_hear_of_a_dead_engine(monkeypatch):
    async def scenario(runner):
        with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
            await finishes(await runner.submit([SHORT]))
        assert not runner.healthy
        with pytest.raises(EngineDeadError):
            await runner.submit([SHORT])

    engine = scripted_engine()
    monkeypatch.setattr(engine.backend, "run", lambda batch: 1 / 0)
    play(engine, scenario)

import asyncio
import dataclasses
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.driving import generating, request
from support.scripted import scripted_engine

from truetoken.engine import intake, thread
from truetoken.engine.client import LocalEngineClient
from truetoken.errors import EngineDeadError, OverloadedError
from truetoken.types import Finish, Stopping

ENDLESS = request([1])
SHORT = request([2], stopping=Stopping(max_tokens=3))


def play(engine, scenario):
    with closing(LocalEngineClient(engine, max_queued_seqs=4)) as runner:
        asyncio.run(scenario(runner))


async def finishes(generation):
    return {i: d.finish async for deltas in generation for i, d in deltas.items() if d.finish}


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


def test_a_large_call_is_prepared_on_neither_the_engines_thread_nor_the_loops(monkeypatch):
    threads, transcript = set(), intake.Transcript

    def watched(*args, **kwargs):
        threads.add(threading.current_thread().name)
        return transcript(*args, **kwargs)

    async def scenario(runner):
        assert len(await finishes(await runner.submit([SHORT] * 20))) == 20

    monkeypatch.setattr(intake, "Transcript", watched)
    play(scripted_engine(), scenario)
    (name,) = threads
    assert name not in ("truetoken-engine", threading.current_thread().name)


def two_runners(first, second):
    shared = thread.EngineThread()
    return [
        closing(LocalEngineClient(e, max_queued_seqs=4, thread=shared)) for e in (first, second)
    ]


@pytest.mark.parametrize(("generates", "long_steps"), [(True, 10), (False, 5)])
def test_time_is_shared_by_the_kind_of_model_and_not_by_its_steps(
    monkeypatch, generates, long_steps
):
    steps, both_submitted = [], threading.Event()
    monkeypatch.setattr(thread, "time", SimpleNamespace(perf_counter=lambda: sum(steps)))

    def engine_with_steps_of(seconds):
        engine = scripted_engine()
        run = engine.backend.run

        def slow_run(batch):
            both_submitted.wait()
            steps.append(seconds)
            return run(batch)

        monkeypatch.setattr(engine.backend, "run", slow_run)
        return engine

    async def scenario(busy, chat):
        endless = await busy.submit([ENDLESS])
        reply = await chat.submit([generating([2], 100)])
        both_submitted.set()
        await finishes(reply)
        endless.cancel()

    slow = engine_with_steps_of(10)
    slow.card = dataclasses.replace(slow.card, generates=generates)
    first, second = two_runners(slow, engine_with_steps_of(1))
    with first as busy, second as chat:
        asyncio.run(scenario(busy, chat))
    last_of_chat = len(steps) - steps[::-1].index(1)
    assert abs(steps[:last_of_chat].count(10) - long_steps) <= 1


def test_a_model_that_fails_or_closes_leaves_the_other_running(monkeypatch):
    async def scenario(broken, sound):
        with pytest.raises(EngineDeadError):
            await finishes(await broken.submit([SHORT]))
        broken.close()
        assert await finishes(await sound.submit([SHORT])) == {0: Finish.MAX_TOKENS}

    engine, num_threads = scripted_engine(), threading.active_count()
    monkeypatch.setattr(engine.backend, "run", lambda batch: 1 / 0)
    first, second = two_runners(engine, scripted_engine())
    with first as broken, second as sound:
        asyncio.run(scenario(broken, sound))
    assert threading.active_count() <= num_threads

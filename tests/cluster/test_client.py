"""The whole path from ingress to engine, with scripted engines in place of Ray's processes."""

import asyncio
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from support.driving import request, run
from support.scripted import scripted_engine, shared_tokenizer

from truetoken.cluster.client import ClusterClient
from truetoken.cluster.dispatch import Timeouts
from truetoken.cluster.replica_server import LogBuffer, ReplicaServer
from truetoken.config import EngineConfig
from truetoken.engine.client import LocalEngineClient
from truetoken.errors import EngineDeadError, LoadError, OverloadedError
from truetoken.types import Finish, Logprobs, Stopping, add_deltas


class Place:
    """A link to one replica after another. `steps` holds an engine still after so many."""

    def __init__(self, **options):
        self.start(**options)

    def start(self, *, steps=None, fingerprint="scripted", mutate=None):
        engine = scripted_engine(num_blocks=2048, context_len=4000)
        failed = self.failed = threading.Event()
        resumed = self.resumed = threading.Event()
        real_run, self.deaf = engine.backend.run, False

        def run_batch(batch):
            if steps is not None and len(engine.backend.batches) >= steps:
                resumed.wait()
            if failed.is_set():
                raise RuntimeError("the engine broke")
            readings = real_run(batch)
            return [mutate(reading) for reading in readings] if mutate else readings

        engine.backend.run = run_batch
        self.runner = LocalEngineClient(engine, max_queued_seqs=sys.maxsize)
        self.host = ReplicaServer(
            replace(engine.card, fingerprint=fingerprint), self.runner, LogBuffer()
        )

    def close(self):
        self.failed.set()
        self.resumed.set()
        self.runner.close()

    def __getattr__(self, method):
        async def call(*arguments):
            while self.deaf:
                await asyncio.sleep(0.01)
            return await getattr(self.host, method)(*arguments)

        return call


def play(places, scenario, timeouts=None, **config):
    async def bounded(cluster):
        async with asyncio.timeout(60):
            await scenario(cluster)

    with ExitStack() as stack:
        for place in places:
            stack.callback(place.close)
        cluster = stack.enter_context(
            closing(ClusterClient(places, EngineConfig(**config), shared_tokenizer(), timeouts))
        )
        asyncio.run(bounded(cluster))


def job(number, max_tokens=40, **stopping):
    stopping = Stopping(max_tokens=max_tokens, **stopping)
    logprobs = Logprobs(output=2, prompt=1)
    return request([number + 10] * 20, stopping=stopping, logprobs=logprobs)


async def read(generation, after_first=None):
    deltas = defaultdict(list)
    async for new in generation:
        if after_first and not deltas:
            after_first()
        for index, delta in new.items():
            deltas[index].append(delta)
    return [add_deltas(deltas[index]) for index in sorted(deltas)]


async def until(source, condition):
    while not condition(stats := await source.stats()):
        await asyncio.sleep(0.005)
    return stats


def alone(requests):
    return run(scripted_engine(), requests)


def test_a_call_spreads_over_the_replicas_and_their_stats_add_up():
    places, jobs = [Place(), Place()], [job(number) for number in range(10)]

    async def scenario(cluster):
        assert await read(await cluster.submit([])) == []
        assert await read(await cluster.submit(jobs)) == alone(jobs)
        assert [(await place.runner.stats()).generated_tokens for place in places] == [200, 200]
        stats = await cluster.stats()
        assert (stats.generated_tokens, stats.num_free_blocks) == (400, 4096)

    play(places, scenario)


def test_a_repeated_prompt_finds_its_cache():
    async def scenario(cluster):
        for numbers, cached in [((0, 1, 2), False), ((0, 0, 2, 1, 1), True)]:
            for number in numbers:
                [reply] = await read(await cluster.submit([job(number, 1)]))
                assert (reply.cached_tokens >= 16) == cached

    play([Place(), Place(), Place()], scenario)


def test_admission_is_all_or_none_and_a_cancel_frees_the_replicas():
    places = [Place(), Place()]

    async def scenario(cluster):
        generation = await cluster.submit([job(number, None) for number in range(3)])
        with pytest.raises(OverloadedError):
            await cluster.submit([job(5), job(6)])
        await until(cluster, lambda stats: stats.num_running == 3)
        generation.cancel()
        assert [reply.finish for reply in await read(generation)] == [Finish.CANCELLED] * 3
        stats = await until(cluster, lambda stats: stats.num_free_blocks == stats.num_blocks)
        assert stats.prompt_tokens == 3 * 20
        assert stats.generated_tokens < 3980
        assert len(await read(await cluster.submit([job(n) for n in range(6)]))) == 6

    play(places, scenario, max_queued_seqs=4)


def test_a_reader_that_blocks_its_loop_holds_nothing_up():
    async def scenario(cluster):
        generation = await cluster.submit([job(0)])
        other = until(cluster, lambda stats: stats.generated_tokens == 40)
        thread = threading.Thread(target=asyncio.run, args=[asyncio.wait_for(other, 60)])
        thread.start()
        thread.join()
        assert await read(generation) == alone([job(0)])

    play([Place()], scenario)


def test_when_an_engine_dies_another_carries_on_with_the_same_bits():
    places, jobs = [Place(steps=9), Place()], [job(number) for number in range(4)]

    async def scenario(cluster):
        generation = await cluster.submit(jobs)
        await until(cluster, lambda stats: stats.generated_tokens == 2 * 9 + 2 * 40)
        places[0].close()
        assert await read(generation) == alone(jobs)
        stats = await cluster.stats()
        assert (stats.generated_tokens, stats.num_blocks) == (2 * 9 + 4 * 40, 2048)

    play(places, scenario)


@pytest.mark.slow
def test_a_silent_replica_is_given_up_and_rejoins_without_its_old_work():
    places = [Place(steps=9), Place()]

    async def scenario(cluster):
        generation = await cluster.submit([job(0)])
        await until(cluster, lambda stats: stats.generated_tokens == 9)
        places[0].deaf = True
        assert await read(generation) == alone([job(0)])
        places[0].deaf = False
        await until(cluster, lambda stats: stats.num_blocks == 4096)
        places[0].resumed.set()
        stats = await until(cluster, lambda stats: stats.num_free_blocks == 4096)
        assert stats.generated_tokens == 40 + 10

    play(places, scenario, Timeouts(silence_s=2))


def test_requests_wait_for_the_only_replica_to_restart():
    place = Place(steps=9)

    async def scenario(cluster):
        generation = await cluster.submit([job(0)])
        await until(cluster, lambda stats: stats.generated_tokens == 9)
        place.close()
        await until(cluster, lambda stats: (stats.num_blocks, stats.num_waiting) == (0, 1))
        assert cluster.healthy
        [late] = await read(await cluster.submit([job(1, max_time_s=0.01)]))
        assert late.finish is Finish.TIME_LIMIT
        abandoned = await cluster.submit([job(2)])
        abandoned.cancel()
        place.start()
        assert await read(generation) == alone([job(0)])
        assert (await cluster.stats()).generated_tokens == 9 + 40

    play([place], scenario)


def test_a_replica_with_other_bits_gives_an_error_and_is_freed():
    places = [Place(steps=9), Place(mutate=lambda reading: reading._replace(token_id=55))]

    async def scenario(cluster):
        generation = await cluster.submit([replace(job(0, None), logprobs=Logprobs())])
        await until(cluster, lambda stats: stats.generated_tokens == 9)
        places[0].close()
        [reply] = await read(generation)
        assert reply.finish is Finish.ERROR
        assert 55 not in [token.id for token in reply.tokens]
        stats = await until(cluster, lambda stats: stats.num_free_blocks == stats.num_blocks)
        assert stats.generated_tokens < 3980

    play(places, scenario)


def test_a_successor_with_another_fingerprint_never_serves():
    place = Place(steps=9)

    async def scenario(cluster):
        generation = await cluster.submit([job(0)])
        await until(cluster, lambda stats: stats.generated_tokens == 9)
        place.close()
        place.start(fingerprint="other")
        with pytest.raises(EngineDeadError):
            await read(generation)
        assert not cluster.healthy
        assert (await place.runner.stats()).prompt_tokens == 0

    play([place], scenario)


def test_replicas_that_differ_do_not_start():
    with pytest.raises(LoadError, match="differ in fingerprint: scripted and other"):
        play([Place(), Place(fingerprint="other")], None)


def test_a_request_that_kills_replicas_is_stopped():
    places = [Place() for _ in range(4)]
    for place in places:
        place.failed.set()

    async def scenario(cluster):
        [reply] = await read(await cluster.submit([job(0)]))
        assert reply.finish is Finish.ERROR
        assert sum(place.runner.healthy for place in places) == 1

    play(places, scenario)


@pytest.mark.parametrize("end", ["outage", "close"])
def test_the_end_of_the_cluster_reaches_whoever_waits(end):
    place = Place(steps=1)

    async def scenario(cluster):
        generation = await cluster.submit([job(0)])
        with pytest.raises(EngineDeadError):
            await read(generation, place.close if end == "outage" else cluster.close)
        assert not cluster.healthy
        assert (await cluster.stats()).generated_tokens == 1
        with pytest.raises(EngineDeadError):
            await cluster.submit([job(0)])

    play([place], scenario, Timeouts(outage_s=1))

"""Who is in memory and who waits, with models that are only sizes."""

import asyncio
import math
import random

import pytest

from truetoken.errors import LoadError
from truetoken.on_demand.residency import Loaded, Residency


class Machine:
    def __init__(self, sizes, budget=100, max_models=None, keep_alive_s=math.inf):
        self.residency = Residency(budget, max_models, keep_alive_s)
        self._sizes, self._budget, self._most = sizes, budget, max_models or math.inf
        self.in_memory, self.users, self.loads = {}, dict.fromkeys(sizes, 0), []

    def ask(self, name, keep_alive_s=None):
        async def unload():
            assert not self.users[name]
            await settle(2)
            del self.in_memory[name]

        async def load(make_room):
            if (size := self._sizes[name]) is None:
                raise LoadError("it is broken")
            try:
                for part in (size // 2, size):
                    await make_room(part)
                    self.in_memory[name] = part
                    assert sum(self.in_memory.values()) <= self._budget
                    assert len(self.in_memory) <= self._most
                    await settle(1)
            except BaseException:
                self.in_memory.pop(name, None)
                raise
            self.loads.append(name)
            return Loaded(name, size, unload)

        return self.residency.acquire(name, load, keep_alive_s)

    async def use(self, name, turns=0, keep_alive_s=None):
        lease = self.ask(name, keep_alive_s)
        try:
            assert await lease.granted == name
            self.users[name] += 1
            try:
                await settle(turns)
            finally:
                self.users[name] -= 1
        finally:
            self.residency.release(lease)


async def settle(turns=50):
    for _ in range(turns):
        await asyncio.sleep(0)


def in_loop(test):
    return lambda: asyncio.run(test())


@in_loop
async def test_the_least_recently_used_leaves_and_one_kept_for_ever_leaves_last():
    machine = Machine(dict.fromkeys("abcd", 30), keep_alive_s=100)
    await machine.use("a", keep_alive_s=math.inf)
    for name in "bcbd":
        await machine.use(name)
    assert set(machine.in_memory) == {"a", "b", "d"}


@in_loop
async def test_a_busy_model_stays_and_takes_no_new_request_while_another_waits_for_its_room():
    machine = Machine(dict.fromkeys("ab", 60))
    running = machine.ask("a")
    await running.granted
    other = machine.ask("b")
    await settle()
    later = machine.ask("a")
    await settle()
    assert (other.granted.done(), later.granted.done()) == (False, False)
    machine.residency.release(running)
    await other.granted
    machine.residency.release(other)
    await later.granted
    assert machine.loads == ["a", "b", "a"]


@in_loop
async def test_a_model_serves_again_once_nobody_waits_for_its_room():
    machine = Machine(dict.fromkeys("ab", 60), max_models=1)
    await machine.ask("a").granted
    other = machine.ask("b")
    await settle()
    later = machine.ask("a")
    machine.residency.release(other)
    await later.granted
    assert machine.loads == ["a"]


@in_loop
async def test_other_models_serve_during_a_wait_and_a_failure_reaches_all_who_asked():
    machine = Machine({"a": 40, "b": 40, "c": 40, "broken": None})
    await machine.ask("a").granted
    await machine.ask("b").granted
    waiting = machine.ask("c")
    await settle()
    await machine.use("a")  # b's request is the younger, so b is the one to leave
    machine.residency.release(waiting)
    failed = await asyncio.gather(*(machine.use("broken") for _ in "12"), return_exceptions=True)
    assert [str(error) for error in failed] == ["it is broken"] * 2


@in_loop
async def test_an_idle_model_leaves_after_its_time_and_a_busy_one_when_it_is_done():
    machine = Machine(dict.fromkeys("ab", 10))
    await machine.use("a", keep_alive_s=0)
    running = machine.ask("b")
    await running.granted
    machine.residency.expire("b")
    await settle()
    assert set(machine.in_memory) == {"b"}
    machine.residency.release(running)
    await settle()
    assert not machine.in_memory


@pytest.mark.parametrize("seed", range(20))
def test_random_clients_stay_within_the_budget_and_none_waits_without_bound(seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([10, 45, 50, 100]) for name in "abcdef"}

    async def client(machine):
        for _ in range(25):
            name, asked_after = rng.choice("aaabcdef"), len(machine.loads)
            keep = rng.choice([None, None, 0, math.inf])
            using = asyncio.create_task(machine.use(name, rng.randrange(9), keep))
            if rng.random() < 0.2:
                await settle(rng.randrange(1, 30))
                using.cancel()
            (outcome,) = await asyncio.gather(using, return_exceptions=True)
            assert outcome is None or isinstance(outcome, asyncio.CancelledError), outcome
            assert len(machine.loads) - asked_after <= 2 * len(sizes)

    async def main():
        machine = Machine(sizes, max_models=rng.choice([None, 1, 2]))
        async with asyncio.timeout(60):
            await asyncio.gather(*(client(machine) for _ in range(20)))
        for name in sizes:
            machine.residency.expire(name)
        await settle()
        assert all(not slot.leases for slot in machine.residency)

    asyncio.run(main())

"""The ordered runner, with jobs that end in a random order."""

import asyncio
import random
from functools import partial

import pytest

from truetoken.measure.ordered import Job, run_in_order


class Counted:
    """Jobs that take a random number of the loop's turns, and count how much runs at once."""

    def __init__(self, seed, failing=None):
        self.random, self.failing = random.Random(seed), failing
        self.running = self.most = self.num_cancelled = 0

    def jobs(self, count):
        weights = (self.random.randint(1, 4) for _ in range(count))
        return (Job(partial(self._run, *job), job[1]) for job in enumerate(weights))

    async def _run(self, number, weight):
        self.running += weight
        self.most = max(self.most, self.running)
        try:
            for _ in range(self.random.randrange(30)):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            self.num_cancelled += 1
            raise
        finally:
            self.running -= weight
        if number == self.failing:
            raise KeyError(number)
        return number


@pytest.mark.parametrize("seed", range(5))
def test_results_keep_their_order_and_the_capacity_is_used_but_not_passed(seed):
    counted = Counted(seed)
    assert asyncio.run(run_in_order(counted.jobs(300), capacity=20)) == list(range(300))
    assert 20 <= counted.most < 20 + 4


def test_a_failure_cancels_the_other_jobs():
    counted = Counted(0, failing=40)

    async def run():
        with pytest.raises(KeyError):
            await run_in_order(counted.jobs(300), capacity=20)
        await asyncio.sleep(0)
        return counted.running

    assert asyncio.run(run()) == 0
    assert counted.num_cancelled

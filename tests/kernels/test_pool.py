import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.driving import INSTRUCTION_SETS

from truetoken.batch import LogitsQuery
from truetoken.kernels._native import Kernels


@pytest.mark.parametrize("threads", [2, 5, 64])
def test_every_task_of_every_loop_is_done(threads):
    kernels = Kernels(INSTRUCTION_SETS[0], threads, True)
    logits = np.random.default_rng(0).normal(size=(150, 300)).astype(np.float32)
    queries = [LogitsQuery(0, 7, 1)] * len(logits)
    expected = Kernels(INSTRUCTION_SETS[0], 1, True).read_logits(logits, queries)

    def loop(count):
        if count % 50 == 0:
            time.sleep(0.005)  # the workers fall asleep
        return kernels.read_logits(logits[:count], queries[:count]) == expected[:count]

    with ThreadPoolExecutor(2) as callers:
        assert all(callers.map(loop, [*range(1, 151)] * 2))


def test_threads_end_with_their_kernels():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    before = thread_ids()
    kernels = Kernels("portable", 9, False)
    workers = thread_ids() - before
    assert len(workers) >= 8
    del kernels
    for _ in range(500):  # a joined thread may stay listed for a moment
        if len(workers - thread_ids()) >= 8:
            return
        time.sleep(0.01)
    pytest.fail("the workers are still there")

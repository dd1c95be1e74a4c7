"""The GPU that tests use: the emulator or, with TRUETOKEN_TEST_GPU=1, the real one."""

import contextlib
import functools
import os
from unittest import mock

from support.driving import open_engine

from truetoken.kernels.cuda.device import open_gpu

IS_REAL = bool(os.environ.get("TRUETOKEN_TEST_GPU"))
# CI takes turns among some combinations, all of which the longer checks and a real GPU run.
IS_THOROUGH = IS_REAL or bool(os.environ.get("TRUETOKEN_TEST_THOROUGHLY"))
ON_GPU = {"backend": "native", "device": "cuda"}


def gpu_environment(reverse=False):
    mode = "" if IS_REAL else "emulate-reverse" if reverse else "emulate"
    return {"TRUETOKEN_CUDA": mode}


def using_gpu(reverse=False):
    return mock.patch.dict(os.environ, gpu_environment(reverse))


@functools.cache
def a_gpu(reverse=False):
    """One for all tests, since a real one takes a while to open and to load with kernels."""
    with using_gpu(reverse):
        return open_gpu(0)


@contextlib.contextmanager
def gpu_engine(model, reverse=False, **config):
    config = {"threads": 1, "kv_cache_memory": 1 << 25, "max_num_batched_tokens": 256, **config}
    if IS_REAL:
        a_gpu()  # keeps the context alive between engines
    with using_gpu(reverse), open_engine(model, **ON_GPU, **config) as engine:
        yield engine


def numbers(replies):
    assert not any(reply.error for reply in replies)
    return [(reply.prompt_scores, reply.tokens) for reply in replies]

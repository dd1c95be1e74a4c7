"""Drives an engine step by step, with no thread and no server."""

import contextlib
import itertools
import os
import time
from unittest import mock

from truetoken.config import EngineConfig
from truetoken.kernels._native import supported_sets
from truetoken.loading import load_engine
from truetoken.types import Request, Stopping, add_deltas

INSTRUCTION_SETS = supported_sets()
_call_ids = itertools.count()


@contextlib.contextmanager
def open_engine(model, isa=None, **config):
    with mock.patch.dict(os.environ, {"TRUETOKEN_ISA": isa} if isa else {}):
        engine = load_engine(EngineConfig(model=str(model), **config))
    yield engine
    engine.flush()
    if not engine.busy:
        stats = engine.stats()
        assert stats.num_free_blocks == stats.num_blocks


def request(prompt_ids, **fields):
    fields = {"call_id": f"call-{next(_call_ids)}", "seed": 0, **fields}
    return Request(prompt_ids=tuple(prompt_ids), **fields)


def generating(prompt_ids, count, **fields):
    return request(prompt_ids, stopping=Stopping(max_tokens=count), **fields)


def run(engine, requests):
    """Each request's whole reply."""
    deltas = {engine.add(one): [] for one in requests}
    for _ in range(100_000):
        if not engine.busy:
            return [add_deltas(parts) for parts in deltas.values()]
        for number, delta in engine.step().items():
            deltas[number].append(delta)
        if engine.is_stalled:
            time.sleep(0.001)
    raise AssertionError("the engine makes no progress")

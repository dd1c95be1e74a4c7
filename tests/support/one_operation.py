"""Runs a few operations on every instruction set, and reads their result as logprobs."""

import numpy as np
from support.driving import INSTRUCTION_SETS

from truetoken.batch import Batch, CacheStore, LogitsQuery, Span
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import Program


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def build(kernels, x, width, record, arithmetic="float32"):
    """A program whose token i is row i of `x`, and whose logits are the result of `record`."""
    program = Program(CpuDevice(kernels), arithmetic)
    rows, out = program.buffer(x.shape[1]), program.buffer(width)
    program.decoder.embed(rows, program.matrix(x, exact=True))
    record(program, rows, out)
    program.output(out, program.matrix(np.eye(width, dtype=np.float32), exact=True))
    executor = program.build()
    executor.allocate([len(x) // 16 + 1] * len(CacheStore), max_rows=len(x))
    return executor


def evaluate(x, width, record, chunks, sets=INSTRUCTION_SETS, packs_weights=True, **options):
    """The result's log-softmax: one for each way of rounding, whose bits nothing else changes."""
    results = {}
    blocks = list(range(len(x) // 16 + 1))[::-1]
    setups = [(name, True) for name in sets] + [("wide", False)] * ("wide" in sets)
    for index, (name, extensions) in enumerate(setups):
        kernels = Kernels(name, 1 + index % 3, extensions)
        kernels.packs_weights = packs_weights
        program, chunk = build(kernels, x, width, record, **options), chunks[index % len(chunks)]
        for start in range(0, len(x), chunk):
            tokens = list(range(start, min(start + chunk, len(x))))
            program.run(Batch(spans=[Span(0, tokens, start, blocks, window_blocks=blocks)]))
        slots = [blocks[p // 16] * 16 + p % 16 for p in range(len(x))]
        read = program.run(Batch(queries=[LogitsQuery(slot, 0, width) for slot in slots]))
        rounding = name if kernels.bf16_dot and options.get("arithmetic") == "bfloat16" else "any"
        result = [[logprob for _, logprob, _ in sorted(row.score.top)] for row in read]
        assert results.setdefault(rounding, result) == result
    return np.array(list(results.values()))


def assert_close(results, expected, tolerance):
    assert np.abs(results - log_softmax(expected)).max() <= tolerance

"""A tower's matmuls add in segments, and its rows may run in any chunks."""

import gguf
import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS
from support.one_operation import normal

from truetoken.batch import GivenRows, Span, blocks_for
from truetoken.kernels import cpu
from truetoken.kernels._native import Kernels
from truetoken.kernels.program import Program
from truetoken.kernels.weights import Weight


def run(kernels, record, x, width):
    """Returns the result for the rows of `x`, and how often the executor yielded."""
    program = Program(cpu.CpuDevice(kernels), "float32")
    program.kv_layer(1, 1)
    program.decoder.place_given(rows := program.buffer(x.shape[1]))
    record(program, rows, out := program.buffer(width))
    program.decoder.hidden_states(out)
    executor, blocks = cpu.TowerExecutor(kernels, program), range(blocks_for(len(x)))
    executor.allocate([len(blocks), 0, 0], max_rows=len(x))
    result = np.empty((1, len(x), width), np.float32)
    given = {"given": [GivenRows(0, x)], "hidden_layers": [0], "hidden_out": result}
    num_yields = len(list(executor.run_in_chunks(Span(0, [0] * len(x), 0, blocks, **given))))
    return result[0], num_yields


def product(kernels, x, weight):
    def record(program, rows, out):
        program.decoder.matmul(out, rows, program.matrix(weight))

    return run(kernels, record, np.ascontiguousarray(x), weight.shape[0])[0]


@pytest.mark.parametrize("encoding", ["F32", "BF16", "Q8_0"])
@pytest.mark.parametrize("num_rows", [1, 2, 5, 301])
def test_each_256_inputs_have_a_sum_of_their_own(encoding, num_rows):
    stored = gguf.quantize(normal(70, 864), gguf.GGMLQuantizationType[encoding])
    weight = Weight(encoding, stored.view(np.uint16) if encoding == "BF16" else stored)
    x, values = normal(num_rows, 864), weight.to_float32()
    plain, segments = Kernels("portable", 1, True), [slice(i, i + 256) for i in range(0, 864, 256)]
    expected = sum(product(plain, x[:, at], values[:, at]) for at in segments)
    np.testing.assert_allclose(expected, x.astype(np.float64) @ values.T, atol=1e-4)
    for threads, name in enumerate(INSTRUCTION_SETS, 1):
        np.testing.assert_array_equal(product(Kernels(name, threads, True), x, weight), expected)


def test_smaller_chunks_yield_more_often_and_change_no_bit(monkeypatch):
    def record(program, x, out):
        stage, shared = program.decoder, program.kv_layer(2, 20)
        keys, values = program.buffer(40), program.buffer(40)
        for _ in range(2):
            stage.matmul(keys, x, program.matrix(normal(40, 40) / 20))
            stage.matmul(values, x, program.matrix(normal(41, 40)[1:] / 6))
            stage.store_kv(shared, keys, values)
            stage.attend(out, x, shared, keys="all")
            stage.add(x, out)

    kernels, x = Kernels(INSTRUCTION_SETS[0], 2, True), normal(700, 40)
    whole, num_parts = run(kernels, record, x, 40)
    monkeypatch.setattr(cpu, "_PRODUCTS_PER_THREAD", 1)
    chunked, num_chunks = run(kernels, record, x, 40)
    np.testing.assert_array_equal(chunked, whole)
    assert (num_parts, num_chunks) == (5, 4 * 8 + 1)  # the last part multiplies nothing

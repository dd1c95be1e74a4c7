"""Each operation against NumPy, on every instruction set."""

import gc
import math
import sys

import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS
from support.one_operation import assert_close, build, evaluate, log_softmax, normal

from truetoken.batch import Batch, Copy, LogitsQuery, SampleSpec, Span
from truetoken.errors import LoadError
from truetoken.kernels import selection
from truetoken.kernels._native import Kernels
from truetoken.kernels.program import split_columns
from truetoken.kernels.weights import Weight
from truetoken.types import Sampling

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
STORED_AS = {
    "f32": lambda w: Weight("F32", w),
    "f16": lambda w: Weight("F16", w.astype(np.float16)),
    "bf16": lambda w: Weight("BF16", (w.view(np.uint32) >> 16).astype(np.uint16)),
}


@pytest.mark.parametrize("stored_as", STORED_AS)
@pytest.mark.parametrize(
    ("arithmetic", "tolerance"),
    [("float32", 2e-5), ("bfloat16", 0.06), ("int8", 0.06), ("w8a16", 0.1), ("w8a8", 0.1)],
)
def test_matmul(stored_as, arithmetic, tolerance):
    x, bias = normal(101, 131), normal(77)
    parts = [STORED_AS[stored_as](w / 11) for w in (normal(50, 131), normal(131, 27).T)]

    def record(program, rows, out):
        program.decoder.matmul(out, rows, program.matrix(*parts, bias=bias))

    got = evaluate(x, 77, record, [101, 1, 5, 14], arithmetic=arithmetic)
    weights = np.concatenate([part.to_float32() for part in parts]).astype(np.float64)
    assert_close(got, x @ weights.T + bias, tolerance)


@pytest.mark.parametrize(
    ("arithmetic", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.06), ("w8a8", 0.1)]
)
def test_normed_rows_in_several_blocks_and_chunks(arithmetic, tolerance):
    """Wider than two chunks in any set, and more rows than a block holds."""
    x, weights, scale = normal(301, 545), normal(70, 545) / 23, normal(545)

    def record(program, rows, out):
        normed = program.buffer(545)
        program.decoder.norm(normed, rows, scale, eps=1e-6)
        program.decoder.matmul(out, normed, program.matrix(weights))

    got = evaluate(x, 70, record, [301, 2, 150, 301, 59], arithmetic=arithmetic)
    normed = x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 1e-6) * scale
    assert_close(got, normed @ weights.T, tolerance)


@pytest.mark.parametrize("arithmetic", ["bfloat16", "w8a16", "w8a8"])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_integer_sums_hold_the_largest_products(arithmetic, size):
    """Each row meets weights that point its own way, which gives the largest sum there can be."""
    spike = np.eye(1, 5000, 4999, dtype=np.float32)
    x = np.concatenate([spike, -spike, np.ones((1, 5000), np.float32), normal(3, 5000)])
    x = np.concatenate([x / np.linalg.norm(x, axis=1, keepdims=True), 0 * spike])

    def record(program, rows, out):
        program.decoder.matmul(out, rows, program.matrix(x / size))

    assert_close(evaluate(x * size, 7, record, [7, 1], arithmetic=arithmetic), x @ x.T, 0.02)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activations(activation):
    x = np.linspace(-100, 100, 41 * 9, dtype=np.float32).reshape(9, 41) ** 3 / 1e4
    gate, up, bias = np.eye(41, dtype=np.float32), normal(41, 41) * 0, np.repeat([0, 0.25], 41)

    def record(program, rows, out):
        matrix = program.gated_matrix(gate, up, bias=bias)
        program.decoder.matmul(out, rows, matrix, activation=activation)

    expected = ACTIVATIONS[activation](x.astype(np.float64)) / 4
    assert_close(evaluate(x, 41, record, [9]), expected, 1e-5)


@pytest.mark.parametrize("center", [False, True])
def test_norms(center):
    x, weight, bias = normal(5, 43) + 3, normal(43), normal(1, 43)[0]

    def record(program, rows, out):
        program.decoder.norm(out, rows, weight, eps=0.1, bias=bias, center=center)

    y = x - center * x.mean(-1, keepdims=True)
    expected = y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.1) * weight + bias
    assert_close(evaluate(x, 43, record, [5]), expected, 1e-5)


@pytest.mark.parametrize(("arithmetic", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.01)])
@pytest.mark.parametrize(
    ("size", "window", "reach"),
    [(8, None, 0), (5, 41, 0), (20, 70, 0), (72, 300, 9)],
)
def test_rotated_attention_over_several_segments(size, window, reach, arithmetic, tolerance):
    length, heads, half = 530, 2, size // 4
    x = STORED_AS["bf16"](normal(length, (heads + 2) * size)).to_float32()
    inv_freq = np.abs(normal(half))
    bias = normal(heads, 2 * reach + 1) if reach else None

    def record(program, rows, out):
        angles, stage = program.buffer(2 * half), program.decoder
        stage.rotary_angles(angles, inv_freq)
        queries, keys, values = split_columns(rows, heads * size, size, size)
        stage.rotate(queries, angles, head_size=size)
        stage.rotate(keys, angles, head_size=size)
        stage.store_kv(layer := program.kv_layer(1, size, window=window), keys, values)
        stage.attend(out, queries, layer, scale=0.3, relative_bias=bias)

    got = evaluate(x, heads * size, record, [530, 1, 37, 255], arithmetic=arithmetic)

    parts = x.astype(np.float64).reshape(length, -1, size).transpose(1, 0, 2)
    turns = np.exp(1j * (np.arange(length, dtype=np.float32)[:, None] * inv_freq).astype(float))
    rotated = (parts[:-1, :, :half] + 1j * parts[:-1, :, half : 2 * half]) * turns
    parts[:-1, :, : 2 * half] = np.concatenate([rotated.real, rotated.imag], -1)
    scores = parts[:heads] @ parts[-2].T * 0.3
    distance = np.arange(length) - np.arange(length)[:, None]
    if reach:
        scores += bias[:, distance.clip(-reach, reach) + reach]
    scores[:, (distance > 0) | (distance <= -(window or length))] = -np.inf
    expected = (np.exp(log_softmax(scores)) @ parts[-1]).transpose(1, 0, 2).reshape(length, -1)
    assert_close(got, expected, tolerance)


@pytest.mark.parametrize(("arithmetic", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.01)])
@pytest.mark.parametrize("radius", [1, 64, 300])
def test_attention_within_a_radius(radius, arithmetic, tolerance):
    length, heads, size = 530, 3, 8
    x = STORED_AS["bf16"](normal(length, (heads + 2) * size)).to_float32()

    def record(program, rows, out):
        queries, keys, values = split_columns(rows, heads * size, size, size)
        program.decoder.store_kv(layer := program.kv_layer(1, size), keys, values)
        program.decoder.attend(out, queries, layer, scale=0.3, keys="all", radius=radius)

    got = evaluate(x, heads * size, record, [length], arithmetic=arithmetic)

    parts = x.astype(np.float64).reshape(length, -1, size).transpose(1, 0, 2)
    scores = parts[:heads] @ parts[-2].T * 0.3
    scores[:, np.abs(np.arange(length) - np.arange(length)[:, None]) > radius] = -np.inf
    expected = (np.exp(log_softmax(scores)) @ parts[-1]).transpose(1, 0, 2).reshape(length, -1)
    assert_close(got, expected, tolerance)


def attention_of_one_head(program, rows, out):
    queries, keys, values = split_columns(rows, *[out.width] * 3)
    program.decoder.store_kv(layer := program.kv_layer(1, out.width), keys, values)
    program.decoder.attend(out, queries, layer)


def test_integer_attention_holds_a_segment_of_equal_values():
    x = np.zeros((300, 3 * 4), np.float32)
    x[:, -1] = 3
    got = evaluate(x, 4, attention_of_one_head, [300, 1], arithmetic="int8")
    assert_close(got, x[:, -4:], 0.01)


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_is_not_finite_is_a_fault_and_spoils_no_later_use_of_its_block(
    name, arithmetic, poison
):
    x = normal(4, 3 * 8)
    x[3, -1] = poison
    program = build(Kernels(name, 1, True), x, 8, attention_of_one_head, arithmetic)

    def read(tokens):
        queries = [LogitsQuery(len(tokens) - 1, 0, 8)]
        return program.run(Batch(spans=[Span(0, tokens, 0, [0])], queries=queries))[0]

    clean = read([0, 1, 2])
    assert clean[-1] is None
    assert read([3] * 16)[-1] is not None
    assert read([0, 1, 2]) == clean


@pytest.mark.parametrize(
    "batch",
    [
        Batch(spans=[Span(0, [5], 0, [0])]),
        Batch(spans=[Span(0, [-1], 0, [0])]),
        Batch(spans=[Span(0, [2**40], 0, [0])]),
        Batch(spans=[Span(0, [], 0, [0])]),
        Batch(spans=[Span(0, [1], -1, [0])]),
        Batch(spans=[Span(0, [1], 16, [0])]),
        Batch(spans=[Span(0, [1], 2**31 - 1, [0])]),
        Batch(spans=[Span(0, [1], 0, [1])]),
        Batch(copies=[Copy(0, 1, 1)]),
        Batch(copies=[Copy(0, 0, 17)]),
        Batch(queries=[LogitsQuery(16, 0)]),
        Batch(queries=[LogitsQuery(-1, 0)]),
        Batch(queries=[LogitsQuery(0, 3)]),
        Batch(queries=[LogitsQuery(0, 0, -1)]),
        Batch(queries=[LogitsQuery(0, 0, 0, [3])]),
        Batch(queries=[LogitsQuery(0, SampleSpec(Sampling(logit_bias=((3, 1.0),)), 0, 0, 0))]),
        Batch(queries=[LogitsQuery(0, SampleSpec(Sampling(temperature=math.nan), 0, 0, 0))]),
        Batch(queries=[LogitsQuery(0, SampleSpec(Sampling(), 0, 0, 0, history=[3]))]),
    ],
)
def test_a_batch_out_of_bounds_is_refused(batch):
    program = build(Kernels("portable", 1, False), normal(5, 3), 3, lambda *_: None)
    with pytest.raises(ValueError, match=r"no such|range|too few|negative"):
        program.run(batch)


def test_a_set_that_computes_wrongly_is_passed_over(monkeypatch, caplog):
    trial = selection.run_trial
    monkeypatch.setenv("TRUETOKEN_ISA", "wide")
    assert selection.open_kernels(1).name == "wide"
    monkeypatch.setattr(
        selection, "run_trial", lambda d, *rest: trial(d, *rest) + (d.kernels.name == "wide") * 1e-9
    )
    assert selection.open_kernels(1).name == "portable"
    assert "wide kernels differ" in caplog.text


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16", "int8"])
def test_the_best_set_is_chosen(monkeypatch, arithmetic):
    monkeypatch.delenv("TRUETOKEN_ISA", raising=False)
    assert selection.open_kernels(1, arithmetic).name == INSTRUCTION_SETS[0]


@pytest.mark.parametrize("arithmetic", ["bfloat16", "w8a16", "w8a8"])
def test_sound_dot_products_pass_the_trial(monkeypatch, arithmetic):
    monkeypatch.setenv("TRUETOKEN_ISA", "wide")
    kernels = selection.open_kernels(1, arithmetic)
    assert (kernels.name, kernels.bf16_dot, kernels.int_dot) == ("wide", True, True)


def test_an_unknown_set_is_one_line(monkeypatch):
    monkeypatch.setenv("TRUETOKEN_ISA", "sse")
    with pytest.raises(LoadError, match=r"TRUETOKEN_ISA.*portable$"):
        selection.open_kernels(1)


def test_a_program_lets_go_of_its_weights_without_waiting_for_a_collection():
    kernels = Kernels("portable", 1, False)
    before = sys.getrefcount(kernels)
    gc.disable()
    try:
        executor = build(kernels, normal(4, 3 * 8), 8, attention_of_one_head)
        assert sys.getrefcount(kernels) > before  # each matrix holds them
        del executor
        assert sys.getrefcount(kernels) == before
    finally:
        gc.enable()

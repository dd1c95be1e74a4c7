"""Experts, recurrent layers, windows and sinks against NumPy, on every instruction set."""

import sys

import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS

from truetoken.batch import NO_BLOCK, Batch, CacheStore, Copy, Span
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import ExpertRouter, Program, split_columns

NUM_PAGES = 8
BLOCKS = list(range(NUM_PAGES))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def softmax(x):
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(
        -1, keepdims=True
    )


class Layer:
    """Token i stands for row i of each input. `record` turns their buffers into the output."""

    def __init__(self, record, inputs, width, isa="portable", threads=1):
        self.width, program = width, Program(CpuDevice(Kernels(isa, threads, True)), "float32")
        buffers = [program.buffer(x.shape[1]) for x in inputs]
        for buffer, x in zip(buffers, inputs, strict=True):
            program.decoder.embed(buffer, program.matrix(x))
        record(program, out := program.buffer(width), *buffers)
        program.decoder.hidden_states(out)
        program.output(out, program.matrix(normal(1, width)))
        self.program = program.build()
        self.program.allocate([NUM_PAGES] * len(CacheStore), max_rows=len(inputs[0]))

    def span(self, start, end, blocks=BLOCKS, **fields):
        out = np.empty((1, end - start, self.width), np.float32)
        fields = {"window_blocks": BLOCKS, "hidden_layers": [0], "hidden_out": out, **fields}
        return Span(0, range(start, end), start, blocks, **fields)

    def run(self, start, end, **fields):
        self.program.run(Batch(spans=[span := self.span(start, end, **fields)]))
        return span.hidden_out[0]


def evaluate(record, inputs, width):
    """The output, whose bits depend on no instruction set, thread count or chunk size."""
    length, results = len(inputs[0]), []
    for index, isa in enumerate([*INSTRUCTION_SETS, "wide"]):
        layer, chunk, parts = (
            Layer(record, inputs, width, isa, 1 + index % 3),
            (length, 1, 2, 7)[index % 4],
            [],
        )
        for start in range(0, length, chunk):
            end = min(start + chunk, length)
            parts.append(
                layer.run(start, end, state=0 if start else None, saves=[(end - start, 0)])
            )
        results.append(np.concatenate(parts))
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


def convolution(num_taps, width):
    x, taps, bias = normal(23, width), normal(width, num_taps), normal(width)

    def record(program, out, rows):
        program.decoder.convolve(out, rows, taps, bias=bias, activation="silu")

    padded = np.pad(x.astype(np.float64), ((num_taps - 1, 0), (0, 0)))
    sums = bias + sum(padded[tap : tap + len(x)] * taps[:, tap] for tap in range(num_taps))
    return record, [x], sums * sigmoid(sums)


def delta_rule(key_size, value_size, tiled):
    length, num_key_heads, num_heads = 23, 2, 6
    queries, keys = normal(2, length, num_key_heads, key_size) / np.float32(key_size**0.5)
    values, (b, a) = normal(length, num_heads, value_size), 4 * normal(2, length, num_heads)
    rates, bias = np.geomspace(1e-3, 30, num_heads, dtype=np.float32), normal(num_heads)

    def record(program, out, qkv, gates):
        options = {"num_key_heads": num_key_heads, "tiled_heads": tiled}
        program.decoder.delta_rule(out, qkv, gates, rates=rates, bias=bias, **options)

    decay, expected = (
        np.exp(-rates * np.logaddexp(0, a.astype(np.float64) + bias)),
        np.zeros(values.shape),
    )
    for head in range(num_heads):
        state, shared = np.zeros((key_size, value_size)), head % 2 if tiled else head // 3
        for t in range(length):
            state *= decay[t, head]
            error = values[t, head] - keys[t, shared] @ state
            state += np.outer(keys[t, shared], sigmoid(b[t, head]) * error)
            expected[t, head] = queries[t, shared] @ state
    qkv = np.hstack([x.reshape(length, -1) for x in (queries, keys, values)])
    return record, [qkv, np.hstack([b, a])], expected.reshape(length, -1)


RECURRENT = [
    (convolution, 1, 5),
    (convolution, 4, 16),
    (convolution, 7, 299),
    (delta_rule, 11, 13, False),
    (delta_rule, 7, 70, True),
    (delta_rule, 128, 32, False),
]


@pytest.mark.parametrize("case", RECURRENT, ids=lambda case: f"{case[0].__name__}{case[1:]}")
def test_recurrent_layers(case):
    record, inputs, expected = case[0](*case[1:])
    np.testing.assert_allclose(evaluate(record, inputs, expected.shape[1]), expected, atol=2e-5)


@pytest.mark.parametrize("case", [RECURRENT[2], RECURRENT[4]], ids=["convolution", "delta rule"])
def test_a_state_is_written_only_where_it_is_saved(case):
    record, inputs, expected = case[0](*case[1:])
    layer = Layer(record, inputs, expected.shape[1], INSTRUCTION_SETS[0], threads=2)
    whole = layer.run(0, 23)
    np.testing.assert_array_equal(layer.run(0, 20, saves=[(1, 1), (2, 2), (9, 3)]), whole[:20])
    # Two spans share a state, and a third saves on its way and then in place.
    spans = [
        layer.span(2, 23, state=2),
        layer.span(2, 5, BLOCKS[2:], state=2, saves=[(3, 4)]),
        layer.span(9, 15, BLOCKS[4:], state=3, saves=[(2, 5), (4, 3)]),
    ]
    layer.program.run(Batch(spans=spans))
    for span in spans:
        np.testing.assert_array_equal(span.hidden_out[0], whole[span.token_ids])
    for state, start in {1: 1, 2: 2, 3: 13, 4: 5, 5: 11}.items():
        np.testing.assert_array_equal(layer.run(start, 23, state=state), whole[start:])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the contents")
def test_a_discarded_page_gives_up_its_contents_and_no_other_does():
    record, inputs, expected = delta_rule(128, 32, False)
    layer = Layer(record, inputs, expected.shape[1])
    whole = layer.run(0, 23, saves=[(4, 0), (5, 1), (6, 2)])
    layer.program.discard(CacheStore.STATES, [1])
    kept = [
        np.array_equal(layer.run(4 + page, 23, state=page), whole[4 + page :]) for page in range(3)
    ]
    assert kept == [True, False, True]


@pytest.mark.parametrize(
    "fields",
    [
        {"state": None},
        {"state": NUM_PAGES},
        {"state": -1},
        {"saves": [(0, 1)]},
        {"saves": [(4, 1)]},
        {"saves": [(2, 1), (2, 2)]},
        {"saves": [(1, NUM_PAGES)]},
        {"hidden_layers": [1]},
        {"hidden_out": None},
        {"hidden_out": np.zeros((1, 2, 16), np.float32)},
        {"hidden_out": np.zeros((1, 3, 16), np.float64)},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_span_out_of_bounds_is_refused(fields):
    record, inputs, _ = convolution(4, 16)
    with pytest.raises(ValueError, match=r"no such|out of range|wrong type"):
        Layer(record, inputs, 16).run(2, 5, **{"state": 0, **fields})


def mixture(x, scores, router):
    count, width, size = scores.shape[1], x.shape[1], 19
    (gates, ups), downs = normal(2, count, size, width) / 5, normal(count, width, size) / 4

    def record(program, out, rows, routed):
        experts = [
            (program.gated_matrix(gates[e], ups[e]), program.matrix(downs[e])) for e in range(count)
        ]
        program.decoder.experts(out, rows, routed, router, experts, "silu")

    weights = sigmoid(scores) if router.sigmoid else softmax(scores.astype(np.float64))
    ranks = weights if router.bias is None else weights + router.bias
    left_out = np.argsort(-ranks, axis=1, kind="stable")[:, router.top_k :]
    np.put_along_axis(weights, left_out, 0, axis=1)
    if router.normalize:
        weights /= weights.sum(1, keepdims=True) + 1e-6 * router.sigmoid
    gate, up = (np.einsum("esw,tw->tes", w, x.astype(np.float64)) for w in (gates, ups))
    outputs = np.einsum("ews,tes->tew", downs, gate * sigmoid(gate) * up)
    return record, np.einsum("te,tew->tw", weights * router.scales, outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3, "sigmoid": False, "normalize": True},
        {"top_k": 1, "sigmoid": False, "normalize": False},
        {"top_k": 21, "sigmoid": False, "normalize": True},
        {"top_k": 4, "sigmoid": True, "normalize": True, "bias": normal(21)},
        {"top_k": 4, "sigmoid": True, "normalize": False},
    ],
    ids=lambda options: str(list(options.values())[:3]),
)
def test_experts_with_ties_to_the_lower_index(options):
    x, scores = normal(40, 37), np.round(normal(40, 21))
    record, expected = mixture(x, scores, ExpertRouter(**options, scales=1 + normal(1, 21)[0] / 4))
    np.testing.assert_allclose(evaluate(record, [x, scores], 37), expected, atol=2e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_router_that_is_not_finite_spoils_only_its_own_row(poison):
    x, scores = normal(4, 37), normal(4, 21)
    router = ExpertRouter(top_k=3, sigmoid=False, normalize=True, scales=np.ones(21, np.float32))
    record, expected = mixture(x, scores, router)
    scores[1, 9], scores[2] = poison, poison
    got = Layer(record, [x, scores], 37).run(0, 4)
    assert np.isnan(got[1:3]).all()
    np.testing.assert_allclose(got[[0, 3]], expected[[0, 3]], atol=2e-5)


def windowed_attention(window, sinks):
    x, size = normal(70, 4 * 6), 6

    def record(program, out, rows):
        queries, keys, values = split_columns(rows, 2 * size, size, size)
        program.decoder.store_kv(layer := program.kv_layer(1, size, window=window), keys, values)
        program.decoder.attend(out, queries, layer, sinks=sinks)

    *queries, keys, values = x.astype(np.float64).reshape(70, 4, size).swapaxes(0, 1)
    distance, heads = np.arange(70)[:, None] - np.arange(70), []
    for query, sink in zip(queries, sinks, strict=True):
        scores = np.where((distance >= 0) & (distance < window), query @ keys.T, -np.inf)
        heads.append(softmax(np.hstack([scores, np.full((70, 1), sink)]))[:, :-1] @ values)
    return record, [x], np.hstack(heads)


@pytest.mark.parametrize("sinks", [(1.5, -2.0), (200.0, -200.0)])
def test_attention_with_sinks(sinks):
    record, inputs, expected = windowed_attention(20, np.array(sinks, np.float32))
    np.testing.assert_allclose(evaluate(record, inputs, 12), expected, atol=2e-5)


def test_a_window_needs_only_its_own_blocks():
    record, inputs, _ = windowed_attention(20, np.zeros(2, np.float32))
    layer = Layer(record, inputs, 12)
    whole = layer.run(0, 70)
    # Position 51 sees back to 32, where block 2 begins. Block 3 moves elsewhere.
    span = layer.span(51, 70, window_blocks=[NO_BLOCK, NO_BLOCK, 2, 7, 6])
    layer.program.run(Batch(window_copies=[Copy(3, 7, 3)], spans=[span]))
    np.testing.assert_array_equal(span.hidden_out[0], whole[51:])
    with pytest.raises(ValueError, match="no such block"):
        layer.run(50, 70, window_blocks=span.window_blocks)

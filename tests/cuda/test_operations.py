"""Each CUDA kernel gives the CPU's bits. Nothing here imports torch, so sanitizers can run it."""

import math

import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS
from support.gguf_files import Type, random_blocks
from support.gpus import a_gpu
from support.one_operation import normal

from truetoken.batch import (
    NO_BLOCK,
    Batch,
    CacheStore,
    Copy,
    GivenRows,
    LogitsQuery,
    SampleSpec,
    Span,
)
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.cuda import tables
from truetoken.kernels.cuda.device import CudaDevice
from truetoken.kernels.cuda.matmul import FLOAT_TILINGS, best_tiling, forced_tiling
from truetoken.kernels.program import ExpertRouter, LoraPart, LoraUpdate, Program, split_columns
from truetoken.kernels.weights import BLOCK_ENCODINGS, SCALAR_ENCODINGS, Weight, flat_floats
from truetoken.types import Sampling

pytestmark = pytest.mark.slow

HOST = Kernels(INSTRUCTION_SETS[0], 1, False)
ENCODINGS = [*SCALAR_ENCODINGS, *BLOCK_ENCODINGS]
NUM_PAGES = 48
BLOCKS = list(range(NUM_PAGES))[::-1]


def gpu(reverse=False, rule=best_tiling):
    return CudaDevice(a_gpu(reverse), HOST, rule)


def weight(encoding, rows, columns):
    values, rng = normal(rows, columns) / np.float32(columns**0.5), np.random.default_rng(rows)
    if encoding == "BF16":
        return Weight("BF16", (values.view(np.uint32) >> 16).astype(np.uint16))
    if encoding in SCALAR_ENCODINGS:
        return Weight(encoding, values.astype(SCALAR_ENCODINGS[encoding]))
    if encoding == "FP8":
        scales = rng.uniform(1e-4, 1e-3, (rows, columns // 32, 1)).astype(np.float32)
        codes = rng.integers(0, 127, (rows, columns // 32, 32)) + 128 * rng.integers(0, 2, 32)
        blocks = np.concatenate([scales.view(np.uint8), codes.astype(np.uint8)], -1)
        return Weight("FP8", blocks.reshape(rows, -1))
    return Weight(encoding, random_blocks(Type[encoding], (rows, columns), rng))


class Model:
    """Token i stands for row i of each input. `record` turns their buffers into the output."""

    def __init__(self, device, record, inputs, width, arithmetic="float32", **output):
        self.width, self.program = width, Program(device, arithmetic)
        buffers = [self.program.buffer(x.shape[1]) for x in inputs]
        for buffer, x in zip(buffers, inputs, strict=True):
            self.program.decoder.embed(buffer, self.program.matrix(x, exact=True))
        record(self.program, out := self.program.buffer(width), *buffers)
        self.program.decoder.hidden_states(out)
        head = output.pop("head", normal(3, width))
        self.program.output(out, self.program.matrix(head, exact=True), **output)
        self.executor = self.program.build()
        self.executor.allocate([NUM_PAGES] * len(CacheStore), max_rows=1)

    def span(self, start, end, blocks=BLOCKS, **fields):
        out = np.empty((1, end - start, self.width), np.float32)
        fields = {"window_blocks": blocks, "hidden_layers": [0], "hidden_out": out, **fields}
        return Span(0, range(start, end), start, blocks, **fields)

    def run(self, *spans, **batch):
        self.executor.run(Batch(spans=list(spans), **batch))
        return np.concatenate([span.hidden_out[0] for span in spans])

    def in_chunks(self, length, chunk):
        ranges = [(start, min(start + chunk, length)) for start in range(0, length, chunk)]
        spans = (self.span(a, b, state=0 if a else None, saves=[(b - a, 0)]) for a, b in ranges)
        return np.concatenate([self.run(span) for span in spans])


def assert_same_bits(found, expected):
    assert np.isfinite(expected).all()
    assert np.count_nonzero(expected) > expected.size // 4
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def compare(record, inputs, width, arithmetic="float32", chunks=(999, 7), rules=(best_tiling,)):
    """In each size of chunk and with each rule, and with threads in both orders."""
    length = len(inputs[0])
    model = Model(CpuDevice(HOST), record, inputs, width, arithmetic)
    expected = model.in_chunks(length, length)
    for rule in rules:
        for index, chunk in enumerate(chunks):
            model = Model(gpu(index % 2, rule), record, inputs, width, arithmetic)
            assert_same_bits(model.in_chunks(length, chunk), expected)


EVERY_TILING = [forced_tiling(index) for index in range(len(FLOAT_TILINGS))]


@pytest.mark.parametrize(
    ("encoding", "arithmetic"),
    [
        *((name, arithmetic) for name in ENCODINGS for arithmetic in ("float32", "int8")),
        *(("BF16", arithmetic) for arithmetic in ("bfloat16", "w8a16", "w8a8")),
    ],
)
def test_every_encoding_in_every_tiling(encoding, arithmetic):
    """More chunks than any ring holds, and a last one that is partial where the type allows it."""
    width = {1: 1571, 32: 1632, 256: 1536}[BLOCK_ENCODINGS.get(encoding, (1,))[0]]
    stored, bias = weight(encoding, 35, width), normal(35)

    def record(program, out, x):
        program.decoder.matmul(out, x, program.matrix(stored, bias=bias))

    rules = EVERY_TILING if arithmetic == "float32" or encoding == "FP8" else EVERY_TILING[:3]
    compare(record, [normal(3, width)], 35, arithmetic, (3, 3), rules)

    def look_up(program, out, x):
        program.decoder.embed(out, table := program.matrix(stored), scale=1.5)
        program.decoder.add_positions(out, table)

    compare(look_up, [normal(35, 1)], width, arithmetic, (35,))


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize("encoding", ["F32", "Q6_K"])
def test_more_rows_and_outputs_than_a_tile(encoding, arithmetic):
    stored = weight(encoding, 131, 256)

    def record(program, out, x, start):
        program.decoder.norm(out, start, normal(131), eps=0.1)
        program.decoder.matmul(out, x, program.matrix(stored), accumulate=True)

    inputs = [normal(141, 256), normal(141, 131)]
    compare(record, inputs, 131, arithmetic, (141, 141), EVERY_TILING[1:])


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize("gated", [False, True])
def test_the_parts_of_a_matrix_may_differ_in_type(gated, arithmetic):
    names = ["Q4_K", "Q6_K"] if gated else ["Q4_K", "Q4_K", "BF16", "FP8", "Q4_K"]
    parts, bias = [weight(name, 21, 256) for name in names], normal(21 * len(names))

    def record(program, out, x):
        matrix = (program.gated_matrix if gated else program.matrix)(*parts, bias=bias)
        program.decoder.matmul(out, x, matrix, activation="silu")

    compare(record, [normal(9, 256)], 21 if gated else 105, arithmetic)


@pytest.mark.parametrize("arithmetic", ["bfloat16", "w8a16", "w8a8"])
def test_the_largest_integer_sums(arithmetic):
    """Each row meets weights that point its own way, and the last row is zeros."""
    spike = np.eye(1, 900, 899, dtype=np.float32)
    x = np.concatenate([spike, -spike, np.ones((1, 900), np.float32), normal(3, 900), 0 * spike])

    def record(program, out, rows):
        program.decoder.matmul(out, rows, program.matrix(x))

    compare(record, [x], 7, arithmetic, (7, 1))


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations_down_to_subnormal_results(activation):
    x = np.linspace(-100, 100, 300 * 5, dtype=np.float32).reshape(5, 300) ** 3 / 1e4
    x[2] *= np.float32(1e-39)

    def record(program, out, rows):
        matrix = program.matrix(np.eye(300, dtype=np.float32))
        program.decoder.matmul(out, rows, matrix, activation=activation)

    compare(record, [x], 300)


@pytest.mark.parametrize("size", [5, 300, 600])
def test_operations_on_rows(size):
    def record(program, out, x, gates):
        stage, (first, second) = program.decoder, split_columns(out, 300, 300)
        stage.norm(out, x, normal(size), eps=0.1, bias=normal(1, size)[0], center=True)
        stage.norm(x, x, normal(size), eps=1e-6)
        stage.norm(out, x, normal(size), eps=0.0, accumulate=True)
        stage.multiply(first, second, activation="silu")
        stage.multiply(out, gates, activation="sigmoid")
        stage.add(second, first, scale=0.3)
        stage.scale_by_position(second, 0.4, 3)
        stage.rotary_angles(angles := program.buffer(280), np.abs(normal(140)) * 99, scale=1.2)
        stage.rotate(out, angles, head_size=300)

    compare(record, [normal(20, 600) + 1, normal(20, 4)], 600)


def attention(size, heads, kv_heads, window=None, **options):
    def record(program, out, rows):
        queries, keys, values = split_columns(rows, heads * size, *[kv_heads * size] * 2)
        program.decoder.store_kv(
            layer := program.kv_layer(kv_heads, size, window=window), keys, values
        )
        program.decoder.attend(out, queries, layer, scale=size**-0.5, **options)

    return record


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(
    ("size", "heads", "kv_heads", "options"),
    [
        (8, 3, 1, {}),
        (5, 2, 2, {"window": 41, "sinks": normal(2)}),
        (147, 1, 1, {"window": 300, "relative_bias": normal(1, 19)}),
    ],
    ids=["grouped", "narrow window", "wide head"],
)
def test_attention_over_several_segments(
    size, heads, kv_heads, options, splits, arithmetic, monkeypatch
):
    if not splits:
        monkeypatch.setattr(tables, "SPARE_STATES", 0)
    record, x = (
        attention(size, heads, kv_heads, **options),
        normal(530, (heads + 2 * kv_heads) * size),
    )
    compare(record, [x], heads * size, arithmetic, (530, 251))
    # Single rows on both sides of a segment's edge, and of the window's edge there.
    cpu, other = (Model(d, record, [x], heads * size, arithmetic) for d in (CpuDevice(HOST), gpu()))
    assert_same_bits(other.run(other.span(0, 515)), expected := cpu.run(cpu.span(0, 515)))
    for at in (0, 255, 256, 295, 296, 297, 511, 512):
        assert_same_bits(other.run(other.span(at, at + 1)), expected[at : at + 1])
    # In one batch, the spare states suffice to split only some spans.
    monkeypatch.setattr(tables, "SPARE_STATES", 9 * splits)
    ranges = [(20, 23), (505, 515), (300, 301), (250, 262), (511, 515)]
    found = other.run(*(other.span(*one) for one in ranges))
    assert_same_bits(found, np.concatenate([expected[start:end] for start, end in ranges]))


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_attention_both_ways_with_many_heads(arithmetic):
    record = attention(6, 38, 19, keys="all", relative_bias=normal(38, 7))
    compare(record, [normal(21, 76 * 6)], 38 * 6, arithmetic, (21, 21))


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize("radius", [3, 270])
def test_attention_within_a_radius(radius, arithmetic):
    record, x = attention(6, 2, 1, keys="all", radius=radius), normal(530, 4 * 6)
    cpu, other = (Model(d, record, [x], 12, arithmetic) for d in (CpuDevice(HOST), gpu()))
    for start in (0, 250, 505):  # the last, of few rows, is split by segment
        assert_same_bits(other.run(other.span(start, 530)), cpu.run(cpu.span(start, 530)))


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_a_block_that_held_nans_is_as_good_as_new(arithmetic):
    x = normal(19, 3 * 5)
    x[3:] = math.nan
    model = Model(gpu(), attention(5, 1, 1), [x], 5, arithmetic)
    clean = model.run(model.span(0, 3))
    assert np.isnan(model.run(model.span(0, 19))[3:]).all()
    assert_same_bits(model.run(model.span(0, 3)), clean)


def test_given_rows_their_positions_and_clamps():
    def record(program, out, x):
        stage = program.decoder
        stage.place_given(x, 3)
        stage.clamp(out, x, -0.5, 0.7)
        stage.place_given(out, 1, accumulate=True)
        stage.multiply(out, x, activation="gelu_tanh")
        stage.rotary_angles(angles := program.buffer(8), np.abs(normal(4)), axes=[0, 2, 1, 2])
        stage.rotate(out, angles, head_size=10)

    given = [GivenRows(1, normal(6, 303)), GivenRows(9, normal(30, 303))]
    positions = np.arange(20 * 3, dtype=np.int32).reshape(20, 3) % 17
    cpu, other = (Model(d, record, [normal(24, 300)], 300) for d in (CpuDevice(HOST), gpu()))
    found, expected = (
        model.run(model.span(0, 4), model.span(4, 24, given=given, rotary_positions=positions))
        for model in (other, cpu)
    )
    assert_same_bits(found, expected)


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize(
    "options", [{}, {"window": 20}, {"window": 20, "given_reach": 70}], ids=str
)
def test_given_rows_that_see_each_other(options, arithmetic):
    """The second image lies across a segment's edge."""

    def record(program, out, rows):
        program.decoder.place_given(rows)
        attention(6, 2, 1, joins_given=True, **options)(program, out, rows)

    x = normal(300, 4 * 6)
    given = [GivenRows(3, x[3:12]), GivenRows(200, x[200:270])]
    cpu, other = (Model(d, record, [x], 12, arithmetic) for d in (CpuDevice(HOST), gpu()))
    assert_same_bits(
        other.run(other.span(0, 300, given=given)), joined := cpu.run(cpu.span(0, 300, given=given))
    )
    changed = (joined != cpu.run(cpu.span(0, 300))).any(axis=1)
    assert changed[3:11].all() and changed[200:269].all() and not changed[11:200].any()


def test_a_long_sequence_is_split_whatever_shares_its_step():
    decoding = [Span(0, [1], start, []) for start in (300, 100_000, 5, *[30_000] * 40)]
    counts = tables._count_parts([Span(0, [1] * 2048, 9000, []), *decoding])
    assert counts[:4] == [1, 2, 391, 1]
    assert counts[4:] == [118] * 31 + [1] * 9


def test_a_window_needs_only_its_own_blocks():
    model = Model(gpu(), attention(6, 2, 1, window=20), [normal(70, 24)], 12)
    whole = model.run(model.span(0, 70, [0, 1, 2, 3, 4]))
    model.executor.discard(CacheStore.WINDOW_BLOCKS, [0, 1])
    span = model.span(51, 70, [0, 1, 2, 3, 4], window_blocks=[NO_BLOCK, NO_BLOCK, 2, 7, 6])
    assert_same_bits(model.run(span, window_copies=[Copy(3, 7, 3)]), whole[51:])


def convolution(num_taps, width):
    def record(program, out, x):
        taps, bias = normal(width, num_taps), normal(width) if num_taps > 1 else None
        program.decoder.convolve(out, x, taps, bias=bias, activation="silu")

    return record, [normal(23, width)], width


def delta_rule(key_size, value_size, tiled):
    def record(program, out, qkv, gates):
        rates = np.geomspace(1e-3, 30, 4, dtype=np.float32)
        options = {"bias": normal(4), "num_key_heads": 2, "tiled_heads": tiled}
        program.decoder.delta_rule(out, qkv, gates, rates=rates, **options)

    qkv = normal(23, 4 * key_size + 4 * value_size) / np.float32(key_size**0.5)
    return record, [qkv, 4 * normal(23, 8)], 4 * value_size


@pytest.mark.parametrize(
    "case",
    [
        (convolution, 1, 5),
        (convolution, 7, 299),
        (delta_rule, 11, 70, True),
        (delta_rule, 128, 9, False),
    ],
    ids=lambda case: f"{case[0].__name__}{case[1:]}",
)
def test_recurrent_layers_and_their_saves(case):
    compare(*(parts := case[0](*case[1:])), chunks=(23, 1, 5))
    model = Model(gpu(reverse=True), *parts)
    whole = model.run(model.span(0, 23, saves=[(1, 1), (2, 2), (9, 3), (17, 6)]))
    # Two spans share a state, and a third saves on its way and then in place.
    spans = [
        model.span(2, 23, state=2),
        model.span(2, 5, state=2, saves=[(3, 4)]),
        model.span(9, 15, state=3, saves=[(2, 5), (4, 3)]),
    ]
    assert_same_bits(model.run(*spans), np.concatenate([whole[2:], whole[2:5], whole[9:15]]))
    for state, start in {1: 1, 2: 2, 3: 13, 4: 5, 5: 11, 6: 17}.items():
        assert_same_bits(model.run(model.span(start, 23, state=state)), whole[start:])


def mixture(count, encodings=("F32",), activation="silu", **router):
    def record(program, out, x, scores):
        experts = []
        for index in range(count):
            encoding, size = encodings[index % len(encodings)], 32 + index
            gate, up, down = (weight(encoding, size + n, 32)[:32] for n in (0, 300, 600))
            experts.append((program.gated_matrix(gate, up, bias=normal(64)), program.matrix(down)))
        routing = ExpertRouter(scales=1 + normal(1, count)[0] / 4, **router)
        program.decoder.experts(out, x, scores, routing, experts, activation, limit=0.8)

    return record


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (7, {"top_k": 3, "sigmoid": False, "normalize": True, "activation": "clamped_swiglu"}),
        (260, {"top_k": 1, "sigmoid": False, "normalize": False}),
        (35, {"top_k": 35, "sigmoid": False, "normalize": True}),
        (7, {"top_k": 4, "sigmoid": True, "normalize": True, "bias": normal(7)}),
        (7, {"top_k": 2, "sigmoid": True, "normalize": False}),
    ],
)
def test_experts_with_ties_to_the_lower_index(count, options):
    inputs = [normal(9, 32), np.round(normal(9, count))]
    compare(mixture(count, **options), inputs, 32, chunks=(9, 8))


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_experts_of_several_encodings_and_of_uneven_popularity(arithmetic):
    record = mixture(5, ("MXFP4", "BF16", "Q8_0"), top_k=2, sigmoid=False, normalize=True)
    inputs = [normal(150, 32), normal(150, 5) + np.float32([9, 0, 0, 0, -9])]
    compare(record, inputs, 32, arithmetic, (150, 149), EVERY_TILING[1:])


@pytest.mark.parametrize(
    ("poison", "sigmoid"), [(math.nan, False), (math.inf, False), (math.nan, True)]
)
def test_a_router_that_is_not_finite_spoils_only_its_own_row(poison, sigmoid):
    record, scores = mixture(7, top_k=3, sigmoid=sigmoid, normalize=True), normal(4, 7)
    scores[1, 5], scores[2] = poison, poison
    models = (Model(d, record, [normal(4, 32), scores], 32) for d in (gpu(), CpuDevice(HOST)))
    found, expected = (model.in_chunks(4, 4) for model in models)
    assert np.isnan([found[1:3], expected[1:3]]).all()
    assert_same_bits(found[[0, 3]], expected[[0, 3]])


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_adapters_in_one_batch(arithmetic):
    def record(program, out, x):
        matrix = program.gated_matrix(
            weight("Q8_0", 40, 64), weight("BF16", 40, 64), bias=normal(80)
        )
        program.decoder.matmul(out, x, matrix, activation="silu")

    def update(encoding, *ranks):
        parts = [
            LoraPart(
                weight(encoding, 40, 64 + n)[:, :rank],
                flat_floats(normal(40)[: 40 * (rank > 9)]),
                0.7,
            )
            for n, rank in enumerate(ranks)
        ]
        return LoraUpdate(weight(encoding, sum(ranks), 64), parts)

    def outputs(device):
        model = Model(device, record, [normal(30, 64)], 40, arithmetic)
        matrix = model.program.decoder.operations[1].matrix
        a, b, c = (
            model.executor.pack_adapter(updates)
            for updates in ({matrix: update("F32", 3, 37)}, {matrix: update("BF16", 0, 8)}, {})
        )
        ranges = [(0, 3, b), (3, 4, None), (4, 15, a), (15, 17, c), (17, 30, b)]
        model.run(model.span(0, 30))
        return model.run(*(model.span(start, end, adapter=own) for start, end, own in ranges))

    expected = outputs(CpuDevice(HOST))
    for reverse in (False, True):
        assert_same_bits(outputs(gpu(reverse)), expected)


def answers(device, logits, queries, **output):
    """Slot i has row i of `logits`."""

    def record(program, out, x):
        program.decoder.add(out, x)

    inputs = [np.eye(len(logits), dtype=np.float32)]
    model = Model(device, record, inputs, len(logits), head=logits.T.copy(), **output)
    return model.executor.run(Batch(spans=[model.span(0, len(logits), [0])], queries=queries))


@pytest.mark.parametrize("output", [{}, {"softcap": 3.0, "scale": 0.7}], ids=["plain", "capped"])
@pytest.mark.parametrize("size", [1, 70, 9000])
def test_scores_and_samples(size, output):
    logits = np.stack([normal(size) * 30, np.round(normal(size)), normal(1, size)[0]])  # with ties
    sample = SampleSpec(Sampling(top_p=0.9), seed=1, choice=0, position=0)
    queries = [
        query
        for slot in range(3)
        for query in (
            LogitsQuery(slot, size // 2, 0),
            LogitsQuery(slot, sample, 2),
            LogitsQuery(slot, size - 1, 5, [0, size // 3], entropy=True),
            LogitsQuery(slot, 0, 2, entropy=True, temperature=0.3),
            LogitsQuery(slot, 0, 1, temperature=1e-40),
            LogitsQuery(slot, 0, 200),
            LogitsQuery(slot, 0),
        )
    ]
    expected = answers(CpuDevice(HOST), logits, queries, **output)
    assert all(result.fault is None for result in expected)
    for reverse in (False, True):
        assert answers(gpu(reverse), logits, queries, **output) == expected


def test_more_queries_than_rows_of_logits():
    queries = [LogitsQuery(n % 3, n % 40, 0 if n % 2 else 150) for n in range(300)]
    assert answers(gpu(), normal(3, 40), queries) == answers(
        CpuDevice(HOST), normal(3, 40), queries
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("token", [0, 277])
def test_logits_that_are_not_finite_are_a_fault(poison, token):
    logits, queries = normal(1, 300), [LogitsQuery(0, 0, 1, temperature=2.0)]
    logits[0, token] = poison
    (result,) = answers(gpu(), logits, queries)
    assert result.fault == "the model's logits are not finite"


@pytest.mark.parametrize(
    "batch",
    [
        Batch(spans=[Span(0, [5], 0, [0])]),
        Batch(spans=[Span(0, [1], 16, [0])]),
        Batch(spans=[Span(0, [1], 0, [NUM_PAGES])]),
        Batch(copies=[Copy(0, -1, 1)]),
        Batch(queries=[LogitsQuery(16 * NUM_PAGES, 0)]),
        Batch(queries=[LogitsQuery(0, 0, 0, [3])]),
    ],
)
def test_a_batch_out_of_bounds_reaches_no_kernel(batch):
    with pytest.raises(ValueError, match=r"no such|too few"):
        Model(gpu(), lambda *_: None, [normal(5, 3)], 3).executor.run(batch)

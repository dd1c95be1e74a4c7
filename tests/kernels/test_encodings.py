"""An encoding only stores numbers: every one gives the bits of its own float32 expansion."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS
from support.one_operation import assert_close, evaluate, normal

from truetoken.kernels._native import Kernels
from truetoken.kernels.weights import (
    BLOCK_ENCODINGS,
    Weight,
    pack_matrix,
    packed_bytes_per_weight,
    read_matrix,
)

CHUNKS = [1, 2, 53, 7, 3]  # rows in a step: decoded in registers, in chunks, and in two blocks


def e4m3(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    size = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    size[codes & 127 == 127] = np.nan
    return np.where(codes & 128, -size, size).astype(np.float32)


def expand(encoding, blocks):
    with np.errstate(all="ignore"):
        if encoding == "FP8":
            return e4m3(blocks[:, 4:]) * blocks[:, :4].copy().view(np.float32)
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[encoding])


def random_blocks(encoding, rows, columns, least=0.0, most=1e30):
    """Random bytes, from among the blocks whose largest weight is in that range."""
    size, num_bytes = BLOCK_ENCODINGS[encoding]
    rng, kept, count = np.random.default_rng([rows, columns]), [], rows * columns // size
    while sum(map(len, kept)) < count:
        blocks = rng.integers(0, 256, (2 * count, num_bytes), np.uint8)
        peaks = np.abs(expand(encoding, blocks)).max(axis=1)
        kept.append(blocks[(least <= peaks) & (peaks < most)])
    blocks = np.concatenate(kept)[:count]
    return Weight(encoding, blocks.reshape(rows, -1)), expand(encoding, blocks).reshape(rows, -1)


def width_for(encoding):
    """More than a superblock, and a part of one where the type allows it."""
    return 512 if BLOCK_ENCODINGS[encoding][0] == 256 else 352


def bfloat16(values):
    return Weight("BF16", (values.view(np.uint32) >> 16).astype(np.uint16))


def product(x, parts, gated=False, chunks=CHUNKS, **options):
    def record(program, rows, out):
        matrix = program.gated_matrix(*parts) if gated else program.matrix(*parts)
        program.decoder.matmul(out, rows, matrix, activation="silu" if gated else "none")

    width = parts[0].shape[0] if gated else sum(part.shape[0] for part in parts)
    return evaluate(x, width, record, chunks, **options)


@pytest.mark.parametrize("encoding", BLOCK_ENCODINGS)
def test_blocks_expand_to_the_packages_values(encoding):
    weight, expected = random_blocks(encoding, 70, width_for(encoding))
    assert weight.shape == expected.shape
    np.testing.assert_array_equal(weight.to_float32(), expected)
    for name in INSTRUCTION_SETS:
        matrix = pack_matrix(Kernels(name, 2, True), [weight], "float32")
        np.testing.assert_array_equal(read_matrix(matrix), expected)


# A block's bytes in memory, for the types whose files take fewer bits than a code for each weight.
UNPACKED_BYTES = {
    "IQ1_S": 74,
    "IQ1_M": 106,
    "IQ2_XXS": 102,
    "IQ2_XS": 106,
    "IQ2_S": 106,
    "IQ3_XXS": 134,
    "IQ3_S": 138,
    "TQ1_0": 66,
}


@pytest.mark.parametrize("encoding", BLOCK_ENCODINGS)
@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
def test_blocks_stay_compact(encoding, arithmetic):
    weight, expanded = random_blocks(encoding, 64, 512)
    matrix = pack_matrix(Kernels(INSTRUCTION_SETS[0], 1, True), [weight], arithmetic)
    size, num_bytes = BLOCK_ENCODINGS[encoding]
    assert matrix.num_bytes * size / expanded.size <= UNPACKED_BYTES.get(encoding, 1.04 * num_bytes)
    assert matrix.num_bytes == packed_bytes_per_weight(encoding) * expanded.size


def test_the_gguf_package_is_imported_only_for_a_grid_and_a_wrong_grid_is_refused():
    script = """
import sys, numpy as np
from truetoken.kernels.weights import Weight
Weight("TQ2_0", np.zeros(66, np.uint8)).to_float32()
assert "gguf" not in sys.modules
import gguf
gguf.quants.IQ2_XXS.grid = np.zeros((255, 8))
Weight("IQ2_XXS", np.zeros(66, np.uint8)).to_float32()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("ValueError: a grid does not fit its type\n")


def test_an_fp8_nan_is_not_read_as_a_number():
    block = np.frombuffer(np.float32(1).tobytes() + bytes([0x7F] + [0] * 31), np.uint8)
    assert np.isnan(Weight("FP8", block).to_float32()[0])


@pytest.mark.parametrize("encoding", BLOCK_ENCODINGS)
def test_float32_has_the_bits_of_the_expansion(encoding):
    weight, expanded = random_blocks(encoding, 19, width_for(encoding), 0.02, 2)
    x = normal(53, width_for(encoding)) / 8
    got = product(x, [weight])
    np.testing.assert_array_equal(got, product(x, [expanded], sets=INSTRUCTION_SETS[:1]))
    assert_close(got, x.astype(np.float64) @ expanded.T, 2e-5)


@pytest.mark.parametrize("encoding", [name for name in BLOCK_ENCODINGS if name != "FP8"])
def test_int8_rounds_the_inputs_and_nothing_else(encoding):
    weight, expanded = random_blocks(encoding, 19, width_for(encoding), 0.02, 2)
    x = normal(53, width_for(encoding)) / 8
    x[0], x[1], x[2] = 0, 0.01, -0.01  # the last two give the largest integer sums
    groups = x.reshape(53, -1, 32)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-30) * np.float32(1 / 127)
    rounded = (np.rint(groups * (1 / scales)) * scales.astype(np.float64)).reshape(x.shape)
    assert_close(product(x, [weight], arithmetic="int8"), rounded @ expanded.T, 1e-4)


@pytest.mark.parametrize("encoding", [name for name in BLOCK_ENCODINGS if name != "FP8"])
def test_one_row_of_bytes_has_a_batchs_bits_on_each_instruction_set(encoding):
    weight, _ = random_blocks(encoding, 70, width_for(encoding), 0.02, 2)
    x = normal(5, width_for(encoding)) / 8
    alone = product(x, [weight], chunks=[1], arithmetic="int8")
    np.testing.assert_array_equal(alone, product(x, [weight], chunks=[5], arithmetic="int8"))


@pytest.mark.parametrize("encoding", ["Q4_1", "Q5_1", "Q8_0", "Q6_K"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow_sums_of_16_bits(encoding, sign):
    size, num_bytes = BLOCK_ENCODINGS[encoding]
    blocks = np.full((3, 256 // size, num_bytes), 0x7F if encoding == "Q8_0" else 0xFF, np.uint8)
    scales = {"Q4_1": slice(4), "Q5_1": slice(4), "Q8_0": slice(2), "Q6_K": slice(208, 210)}
    blocks[..., scales[encoding]] = np.array([0x10, 0x14, 0x18])[:, None, None]
    weight, x = Weight(encoding, blocks.reshape(3, -1)), np.full((2, 256), sign / 8, np.float32)
    assert_close(product(x, [weight], arithmetic="int8"), x @ weight.to_float32().T, 1e-4)


@pytest.mark.parametrize("gated", [False, True])
def test_the_parts_of_a_matrix_may_differ_in_type(gated):
    pairs = [random_blocks(name, 21, 256, 0.02, 2) for name in ("Q4_K", "Q6_K")]
    if not gated:
        half = bfloat16(normal(5, 256))
        pairs += [(half, half.to_float32()), pairs[0], pairs[0]]
    (stored, expanded), x = zip(*pairs, strict=True), normal(9, 256) / 8
    exact = product(x, expanded, gated, sets=INSTRUCTION_SETS[:1])
    np.testing.assert_array_equal(product(x, stored, gated), exact)
    assert 0 < np.abs(product(x, stored, gated, arithmetic="int8") - exact).max() < 0.1


def test_rows_must_be_whole_blocks():
    with pytest.raises(ValueError, match="whole blocks"):
        Weight("Q4_0", np.zeros((2, 19), np.uint8)).to_float32()


def weights_to_pack(kind):
    values = bfloat16(normal(70, 1003) / 30).to_float32()
    rng = np.random.default_rng(0)
    wild = np.ldexp(values, rng.integers(-90, 0, values.shape))
    # Packing samples a quarter of each row, and another quarter in the next row.
    unsampled = np.arange(1003) // 251 == (np.arange(70)[:, None] + 2) % 4
    return {
        "ordinary": values,
        "a few outliers": np.where(rng.random(values.shape) < 3e-4, wild, values),
        "every exponent": wild,
        "outliers where no sample looks": np.where(unsampled, wild, values),
        "more bits where no sample looks": np.where(unsampled, values * np.float32(1.001), values),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("ordinary", 12),
        ("a few outliers", 12),
        ("every exponent", 32),
        ("outliers where no sample looks", 32),
        ("more bits where no sample looks", 32),
    ],
)
def test_packing_changes_no_value_and_no_bit(kind, bits):
    values, x = weights_to_pack(kind), normal(8, 1003)
    for name in INSTRUCTION_SETS:
        matrix = pack_matrix(Kernels(name, 2, True), [values[:64]], "float32")
        assert read_matrix(matrix).tobytes() == values[:64].tobytes()
        assert 8 * matrix.num_bytes / values[:64].size == pytest.approx(bits, rel=0.03)
    unpacked = product(x, [values], sets=INSTRUCTION_SETS[:1], packs_weights=False)
    np.testing.assert_array_equal(product(x, [values]), unpacked)


@pytest.mark.parametrize(
    ("kind", "bits"),
    [("ordinary", 12), ("a few outliers", 12), ("more bits where no sample looks", 16)],
)
def test_int16_weights_stay_packed_with_the_same_bits(kind, bits):
    values, x = weights_to_pack(kind), normal(8, 1003)
    for name in INSTRUCTION_SETS:
        kernels = Kernels(name, 2, True)
        packed = pack_matrix(kernels, [values[:64]], "int8")
        assert 8 * packed.num_bytes / values[:64].size == pytest.approx(bits, rel=0.03)
        kernels.packs_weights = False
        plain = pack_matrix(kernels, [values[:64]], "int8")
        assert read_matrix(packed).tobytes() == read_matrix(plain).tobytes()
    options = {"arithmetic": "int8", "sets": INSTRUCTION_SETS[:1], "packs_weights": False}
    packed = product(x, [values], arithmetic="int8")
    np.testing.assert_array_equal(packed, product(x, [values], **options))


def test_packing_changes_no_bit_of_the_bfloat16_dot_product():
    options = {"arithmetic": "bfloat16", "sets": ["wide"]}
    x, weight = normal(8, 1003), bfloat16(weights_to_pack("a few outliers"))
    unpacked = product(x, [weight], **options, packs_weights=False)
    np.testing.assert_array_equal(product(x, [weight], **options), unpacked)


def test_packing_can_be_turned_off():
    kernels = Kernels(INSTRUCTION_SETS[0], 1, True)
    kernels.packs_weights = False
    assert pack_matrix(kernels, [bfloat16(normal(64, 512))], "float32").num_bytes == 64 * 512 * 2

"""Picks the instruction set, and trusts it only once it has matched the portable one."""

import logging
import os

import numpy as np

from truetoken.batch import Batch, CacheStore, LogitsQuery, Span
from truetoken.config import Arithmetic
from truetoken.errors import LoadError
from truetoken.kernels._native import Kernels, supported_sets
from truetoken.kernels.program import Program, split_columns
from truetoken.kernels.weights import BLOCK_ENCODINGS, Floats, Weight

logger = logging.getLogger(__name__)


def open_kernels(
    num_threads: int, arithmetic: Arithmetic = "float32", *, packs_weights: bool = True
) -> Kernels:
    """The best sound set for this CPU, or the one that TRUETOKEN_ISA names."""
    kernels = _first_sound(num_threads, arithmetic)
    kernels.packs_weights = packs_weights
    return kernels


def _first_sound(num_threads: int, arithmetic: Arithmetic) -> Kernels:
    names = supported_sets()
    if forced := os.environ.get("TRUETOKEN_ISA"):
        if forced not in names:
            offered = ", ".join(name for name in names if name != "wide")
            raise LoadError(f"TRUETOKEN_ISA is {forced!r}, but this CPU runs only: {offered}")
        names = [forced]
    for name in names:
        for extensions in (True, False):
            kernels = Kernels(name, num_threads, extensions)
            if _is_sound(kernels, arithmetic):
                return kernels
        logger.warning("The %s kernels differ from the portable ones here and are not used", name)
    return Kernels("portable", num_threads, False)


def _is_sound(kernels: Kernels, arithmetic: Arithmetic) -> bool:
    # A CPU may round its bfloat16 dot products in its own way; nothing else may differ.
    dot = arithmetic == "bfloat16" and kernels.bf16_dot
    plain = Kernels("wide" if dot else "portable", 1, dot)
    plain.packs_weights = False
    error = np.abs(_trial(kernels, arithmetic) - _trial(plain, arithmetic)).max()
    return bool(error <= (0.02 if dot else 0.0))


def _trial(kernels: Kernels, arithmetic: Arithmetic) -> Floats:
    """The logprobs of a one-layer model that uses each kind of kernel."""
    width, head_size, vocab_size, length = 72, 24, 70, 19

    def weights(*shape: int) -> Floats:
        count = int(np.prod(shape))
        return ((np.arange(count) ** 2 * 37 % 251 - 125) / 512).astype(np.float32).reshape(shape)

    def bfloat16(weight: Floats) -> Weight:
        return Weight("BF16", (weight.view(np.uint32) >> 16).astype(np.uint16))

    def quantized(encoding: str, rows: int) -> Weight:
        """One superblock to a row. Bytes below 32 make small float16 scales."""
        size, num_bytes = BLOCK_ENCODINGS[encoding]
        data = weights(rows, 256 // size * num_bytes) * 512 % 29
        return Weight(encoding, data.astype(np.uint8))

    program = Program(kernels, arithmetic)
    x, y, qkv, angles = map(program.buffer, (width, width, 5 * head_size, head_size))
    table, stage = program.matrix(weights(vocab_size, width)), program.decoder
    stage.embed(x, table)
    stage.rotary_angles(angles, weights(head_size // 2))
    stage.norm(y, x, weights(width) + 1, eps=1e-5, center=True)
    stage.matmul(qkv, y, program.matrix(bfloat16(weights(5 * head_size, width))))
    stage.rotate(qkv, angles, head_size=head_size)
    queries, keys, values = split_columns(qkv, width, head_size, head_size)
    stage.store_kv(layer := program.kv_layer(1, head_size), keys, values)
    stage.attend(y, queries, layer, scale=0.2)
    half = Weight("F16", weights(width, width).astype(np.float16))
    stage.matmul(x, y, program.gated_matrix(half, half.T), activation="silu", accumulate=True)
    wide = program.buffer(256)
    stage.matmul(wide, x, program.matrix(weights(256, width)))
    stage.matmul(
        x, wide, program.matrix(quantized("Q4_K", 64), quantized("Q8_0", 8)), accumulate=True
    )
    stage.convolve(y, x, weights(width, 4), activation="silu")
    mixed, gates = program.buffer(head_size), program.buffer(2)
    stage.norm(y, y, weights(head_size) * 0.5, eps=1e-5)  # long keys would make the state diverge
    stage.matmul(gates, x, program.matrix(weights(2, width), exact=True))
    stage.delta_rule(mixed, y, gates, rates=weights(1) + 1, bias=weights(1), num_key_heads=1)
    stage.multiply(x, mixed, activation="sigmoid")
    program.output(x, table, softcap=30)
    program.native.allocate(CacheStore.BLOCKS, 2)
    program.native.allocate(CacheStore.STATES, 1)
    last = length - 1  # a step of its own, since a single row takes other kernels
    program.native.run(Batch(spans=[Span(0, list(range(last)), 0, [0, 1], saves=[(last, 0)])]))
    asked = [LogitsQuery(slot, slot, 0) for slot in range(length)]
    batch = Batch(spans=[Span(0, [last], last, [0, 1], state=0)], queries=asked)
    return np.array([np.nan if raw[-1] else raw[1] for raw in program.native.run(batch)])

"""A small model that uses each kind of kernel. Kernels are trusted once it matches `portable`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Batch, CacheStore, LogitsQuery, Span
from truetoken.config import Arithmetic
from truetoken.kernels.program import Buffer, Device, ExpertRouter, Program, split_columns
from truetoken.kernels.weights import BLOCK_ENCODINGS, Floats, Weight

_WIDTH, _HEAD_SIZE, _VOCAB_SIZE, _LENGTH = 72, 24, 70, 19


class MatrixSample(NamedTuple):
    """A small matrix for the trial to multiply by."""

    weight: Weight
    exact: bool = False  # as in Program.matrix


def _weights(*shape: int) -> Floats:
    count = int(np.prod(shape))
    return ((np.arange(count) ** 2 * 37 % 251 - 125) / 512).astype(np.float32).reshape(shape)


def made_up_samples() -> list[MatrixSample]:
    """Matrices in four common encodings, for a trial that comes before any model is read."""
    floats = _weights(_WIDTH, _WIDTH)
    samples = [
        Weight("BF16", (floats.view(np.uint32) >> 16).astype(np.uint16)),
        Weight("F16", floats.astype(np.float16)),
    ]
    for encoding, rows in (("Q4_K", 64), ("Q8_0", 8)):
        # One superblock to a row. Bytes below 32 make small float16 scales.
        size, num_bytes = BLOCK_ENCODINGS[encoding]
        data = _weights(rows, 256 // size * num_bytes) * 512 % 29
        samples.append(Weight(encoding, data.astype(np.uint8)))
    return list(map(MatrixSample, samples))


def run_trial(
    device: Device, arithmetic: Arithmetic, samples: Sequence[MatrixSample]
) -> NDArray[np.float64]:
    """The model's logprobs, with NaN for a fault."""
    program = Program(device, arithmetic)
    x, table = program.buffer(_WIDTH), program.matrix(_weights(_VOCAB_SIZE, _WIDTH))
    program.decoder.embed(x, table)
    _record_attention(program, x)
    for sample in samples:
        _record_sample(program, x, sample)
    _record_experts(program, x)
    _record_recurrence(program, x)
    program.output(x, table, softcap=30)

    executor = program.build()
    executor.allocate([2] * len(CacheStore), max_rows=_LENGTH)
    last = _LENGTH - 1  # a step of its own, since a single row takes other kernels
    executor.run(Batch(spans=[Span(0, list(range(last)), 0, [0, 1], saves=[(last, 0)])]))
    asked = [LogitsQuery(slot, slot, 0) for slot in range(_LENGTH)]
    results = executor.run(Batch(spans=[Span(0, [last], last, [0, 1], state=0)], queries=asked))
    return np.array([result.score.logprob if result.score else np.nan for result in results])


def _record_attention(program: Program, x: Buffer) -> None:
    stage, size = program.decoder, _HEAD_SIZE
    y, qkv, angles = map(program.buffer, (_WIDTH, 5 * size, size))
    stage.rotary_angles(angles, _weights(size // 2))
    stage.norm(y, x, _weights(_WIDTH) + 1, eps=1e-5, center=True)
    stage.matmul(qkv, y, program.matrix(_weights(5 * size, _WIDTH)))
    stage.rotate(qkv, angles, head_size=size)
    queries, keys, values = split_columns(qkv, _WIDTH, size, size)
    stage.store_kv(layer := program.kv_layer(1, size), keys, values)
    stage.attend(y, queries, layer, scale=0.2, sinks=_weights(3))
    stage.add(x, y)


def _record_sample(program: Program, x: Buffer, sample: MatrixSample) -> None:
    stage = program.decoder
    out, wide = map(program.buffer, sample.weight.shape)
    stage.matmul(wide, x, program.matrix(_weights(wide.width, _WIDTH)))
    stage.matmul(out, wide, program.matrix(sample.weight, exact=sample.exact))
    stage.norm(out, out, _weights(out.width), eps=1e-5)  # a sample's weights may be of any size
    stage.matmul(x, out, program.matrix(_weights(_WIDTH, out.width)), accumulate=True)


def _record_experts(program: Program, x: Buffer) -> None:
    count, size = 2, 8
    program.decoder.matmul(
        scores := program.buffer(count), x, program.matrix(_weights(count, _WIDTH), exact=True)
    )
    experts = [
        (program.gated_matrix(gate, up), program.matrix(down.T))
        for gate, up, down in _weights(count, 3, size, _WIDTH)
    ]
    router = ExpertRouter(top_k=count, sigmoid=False, normalize=True, scales=_weights(count) + 1)
    program.decoder.experts(x, x, scores, router, experts, "silu", accumulate=True)


def _record_recurrence(program: Program, x: Buffer) -> None:
    stage = program.decoder
    y, mixed, gates = map(program.buffer, (_WIDTH, _HEAD_SIZE, 2))
    stage.convolve(y, x, _weights(_WIDTH, 4), activation="silu")
    stage.norm(y, y, _weights(_HEAD_SIZE) * 0.5, eps=1e-5)  # long keys would make the state diverge
    stage.matmul(gates, x, program.matrix(_weights(2, _WIDTH), exact=True))
    stage.delta_rule(mixed, y, gates, rates=_weights(1) + 1, bias=_weights(1), num_key_heads=1)
    stage.multiply(x, mixed, activation="sigmoid")

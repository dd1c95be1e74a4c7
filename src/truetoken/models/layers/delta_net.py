"""Gated delta net: linear attention, whose state is a matrix for each head."""

import math
from dataclasses import dataclass

import numpy as np

from truetoken.kernels.program import Activation, Buffer, split_columns
from truetoken.models.recorder import Recorder

_UNIT_LENGTH_EPS = 1e-6
_MAX_LOG_RATE = 80.0  # its exponential fits float32


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    num_taps: int  # of the convolution over queries, keys and values
    activation: Activation
    tiled_heads: bool = False  # see Stage.delta_rule

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        recorder, stage = recorder.within("linear_attn"), recorder.stage
        num_heads, key_width = self.num_value_heads, self.num_key_heads * self.key_size
        value_width = num_heads * self.value_size
        qkv = recorder.buffer("convolved", 2 * key_width + value_width)
        projected = recorder.buffer("qkv", qkv.width + value_width)
        modules = {"in_proj_qkv": qkv.width, "in_proj_z": value_width}
        stage.matmul(projected, x, recorder.matrix(modules, x.width))
        gates = recorder.buffer("gates", 2 * num_heads)
        modules = {"in_proj_b": num_heads, "in_proj_a": num_heads}
        stage.matmul(gates, x, recorder.matrix(modules, x.width, exact=True))

        inputs, output_gate = split_columns(projected, qkv.width, value_width)
        taps = recorder.floats("conv1d.weight", qkv.width, 1, self.num_taps)[:, 0]
        stage.convolve(qkv, inputs, taps, activation=self.activation)
        # Unit length is an RMS norm over the root of the size. Queries take that factor twice.
        for power, heads in zip((2, 1), split_columns(qkv, key_width, key_width), strict=True):
            weight = np.full(self.key_size, 1 / math.sqrt(self.key_size**power), np.float32)
            stage.norm(heads, heads, weight, eps=_UNIT_LENGTH_EPS / self.key_size)

        mixed = recorder.buffer("mixed", value_width)
        # NumPy's exp differs between instruction sets.
        logs = np.minimum(recorder.floats("A_log", num_heads), _MAX_LOG_RATE)
        stage.delta_rule(
            mixed,
            qkv,
            gates,
            rates=np.array([math.exp(log) for log in logs], np.float32),
            bias=recorder.floats("dt_bias", num_heads),
            num_key_heads=self.num_key_heads,
            tiled_heads=self.tiled_heads,
        )
        # Unlike the family's other norms, this one's weight is not stored less 1.
        weight = recorder.floats("norm.weight", self.value_size)
        stage.norm(mixed, mixed, weight, eps=recorder.norm_eps)
        stage.multiply(mixed, output_gate, activation="silu")
        recorder.linear(out, mixed, "out_proj", accumulate=accumulate)

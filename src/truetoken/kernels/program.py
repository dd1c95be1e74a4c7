"""A forward pass, recorded once as a list of operations that C++ then runs for every batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from truetoken.config import Arithmetic
from truetoken.kernels import _native
from truetoken.kernels._native import Buffer, KvLayer, Matrix
from truetoken.kernels.weights import Floats, Weight, flat_floats, pack_matrix

__all__ = [
    "Activation",
    "Arithmetic",
    "Buffer",
    "Columns",
    "Floats",
    "KvLayer",
    "Matrix",
    "Program",
    "Stage",
]

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh", "clamped_swiglu"]
Keys = Literal["causal", "all", "source"]
Columns = Buffer | _native.Columns  # a whole buffer, or a part that `split` gave


def split_columns(x: Columns, *widths: int) -> list[Columns]:
    """Neighbouring parts of `x`, from its first column."""
    ends = zip(accumulate(widths), widths, strict=True)
    return [_native.Columns(x, end - width, width) for end, width in ends]


@dataclass(frozen=True, kw_only=True)
class ExpertRouter:
    """How a row's scores choose its experts and weigh them. Ties go to the lower index."""

    top_k: int
    sigmoid: bool  # take each score's sigmoid, in place of a softmax over them all
    normalize: bool  # the chosen weights then sum to 1
    scales: Floats  # [num_experts], applied last
    bias: Floats | None = None  # [num_experts], added to the sigmoids for choosing only


class Stage:
    """Operations on one kind of row: a batch's spans, or its sources. A buffer is [rows, width]."""

    def __init__(self, native: _native.Stage) -> None:
        self._native = native

    def embed(self, out: Buffer, table: Matrix, *, scale: float = 1.0) -> None:
        """out = table[token] * scale"""
        self._native.embed(out, table, scale, False)

    def add_positions(self, out: Buffer, table: Matrix) -> None:
        """out += table[position]"""
        self._native.embed(out, table, 1.0, True)

    def rotary_angles(self, out: Buffer, inv_freq: Weight | Floats, *, scale: float = 1.0) -> None:
        """out = [cos | sin](position * inv_freq) * scale, twice as wide as `inv_freq`."""
        self._native.rotary_angles(out, flat_floats(inv_freq), scale)

    def rotate(self, heads: Columns, angles: Buffer, *, head_size: int) -> None:
        """Rotates as much of each head as `angles` is wide, pairing the two halves of that."""
        self._native.rotate(heads, angles, head_size)

    def hidden_states(self, x: Buffer) -> None:
        """Offers `x` to the spans that ask for it. The first call is their layer 0."""
        self._native.hidden_states(x)

    def norm(
        self,
        out: Columns,
        x: Columns,
        weight: Weight | Floats,
        *,
        eps: float,
        bias: Weight | Floats | None = None,
        center: bool = False,
        accumulate: bool = False,
    ) -> None:
        """An RMS norm, or with `center` a layer norm, of each `len(weight)` columns."""
        self._native.norm(out, x, flat_floats(weight), flat_floats(bias), eps, center, accumulate)

    def matmul(
        self,
        out: Buffer,
        x: Buffer,
        matrix: Matrix,
        *,
        activation: Activation = "none",
        accumulate: bool = False,
    ) -> None:
        """out = activation(x @ matrix.T + bias), times the `up` half if the matrix is gated."""
        self._native.matmul(out, x, matrix, _native.Activation[activation], accumulate)

    def add(self, out: Columns, x: Columns, *, scale: float = 1.0) -> None:
        """out += x * scale"""
        self._native.add(out, x, scale, True)

    def scale(self, x: Columns, by: float) -> None:
        self._native.add(x, x, by, False)

    def scale_by_position(self, x: Columns, beta: float, period: int) -> None:
        """x *= 1 + beta * log(1 + position // period)"""
        self._native.scale_by_position(x, beta, period)

    def multiply(
        self, x: Columns, by: Columns, *, activation: Literal["none", "sigmoid", "silu"] = "none"
    ) -> None:
        """by = activation(by), then x *= by. A narrower `by` has one number for each head."""
        self._native.multiply(x, by, _native.Gate[activation])

    def store_kv(self, layer: KvLayer, keys: Columns, values: Columns) -> None:
        """Moves each row's keys and values to the cache, and leaves those columns undefined."""
        self._native.store_kv(layer, keys, values)

    def attend(
        self,
        out: Buffer,
        queries: Columns,
        layer: KvLayer,
        *,
        scale: float = 1.0,
        keys: Keys = "causal",
        relative_bias: Floats | None = None,
        sinks: Floats | None = None,
    ) -> None:
        """Attention over the layer's cached keys and values.

        A query sees its span's keys up to its own (within the layer's window), all of its span's,
        or those of its span's source. `relative_bias` is [num_heads, 2 * reach + 1], and a score
        gains the item at reach + clip(key position - query position, -reach, reach). `sinks` has a
        score for each head that joins its softmax and has no value.
        """
        extras = flat_floats(relative_bias), flat_floats(sinks)
        self._native.attend(out, queries, layer, scale, _native.Keys[keys], *extras)

    def convolve(
        self,
        out: Columns,
        x: Columns,
        taps: Floats,
        *,
        bias: Floats | None = None,
        activation: Activation = "none",
    ) -> None:
        """A causal convolution of each column alone, with its last inputs as recurrent state.

        `taps` is [width, num_taps], and the last tap weighs the row itself.
        """
        self._native.convolve(
            out, x, flat_floats(taps.T), flat_floats(bias), _native.Activation[activation]
        )

    def delta_rule(
        self,
        out: Buffer,
        qkv: Buffer,
        gates: Buffer,
        *,
        rates: Floats,
        bias: Floats,
        num_key_heads: int,
        tiled_heads: bool = False,
    ) -> None:
        """The gated delta rule. Each value head keeps a recurrent state S, [key size, value size].

        `gates` is [b | a], with a number for each value head, and is left undefined. For a token:
            S *= exp(-rate * softplus(a + bias))
            S += outer(key, sigmoid(b) * (value - key @ S))
            out = query @ S
        Neighbouring value heads share a key head, or with `tiled_heads` they take turns.
        """
        self._native.delta_rule(
            out, qkv, gates, flat_floats(rates), flat_floats(bias), num_key_heads, tiled_heads
        )

    def experts(
        self,
        out: Buffer,
        x: Buffer,
        scores: Buffer,
        router: ExpertRouter,
        experts: Sequence[tuple[Matrix, Matrix]],
        activation: Activation,
        limit: float = 0.0,
        accumulate: bool = False,
    ) -> None:
        """The weighted sum of a row's experts, each a gated matrix and then a plain one.

        `scores` is left undefined. `limit` is that of clamped_swiglu.
        """
        values = flat_floats(router.bias), flat_floats(router.scales)
        native = _native.Router(router.top_k, router.sigmoid, router.normalize, *values)
        up, down = zip(*experts, strict=True)
        kind = _native.Activation[activation]
        self._native.experts(out, x, scores, native, up, down, kind, limit, accumulate)


class Program:
    """A model's packed weights and operations. Shapes that do not fit raise ValueError.

    `encoder` runs on a batch's sources, and keeps keys and values in their blocks. `decoder` then
    runs on the spans. Wherever an operation takes `accumulate`, that adds its result to `out`.
    """

    def __init__(self, kernels: _native.Kernels, arithmetic: Arithmetic) -> None:
        self._kernels = kernels
        self._arithmetic: Arithmetic = arithmetic
        self.native = _native.Program(kernels, _native.Arithmetic[arithmetic])
        self.encoder = Stage(self.native.encoder)
        self.decoder = Stage(self.native.decoder)
        self.kv_layers: list[KvLayer] = []
        self.weight_bytes = 0  # of the matrices that it has packed
        # By a linear module's name, less the checkpoint's prefix: the matrix that holds it, and
        # the row there of each of its outputs. A gated matrix has the gate's rows first.
        self.modules: dict[str, tuple[Matrix, NDArray[np.intp]]] = {}

    def kv_layer(self, num_heads: int, head_size: int, *, window: int | None = None) -> KvLayer:
        """Claims room in each block for one layer's keys and values."""
        self.kv_layers.append(self.native.kv_layer(num_heads, head_size, window or 0))
        return self.kv_layers[-1]

    def buffer(self, width: int) -> Buffer:
        return self.native.buffer(width)

    def matrix(
        self, *parts: Weight | Floats, bias: Weight | Floats | None = None, exact: bool = False
    ) -> Matrix:
        """Packs a copy of [outputs, inputs] parts, stacked along their outputs.

        An `exact` matrix multiplies in float32, whatever the program's arithmetic.
        """
        arithmetic = "float32" if exact else self._arithmetic
        return self._counted(pack_matrix(self._kernels, parts, arithmetic, bias=bias))

    def gated_matrix(
        self, gate: Weight | Floats, up: Weight | Floats, *, bias: Weight | Floats | None = None
    ) -> Matrix:
        """Packs both halves of a gated MLP's first layer. `bias` is the gate's, then the up's."""
        matrix = pack_matrix(self._kernels, (gate, up), self._arithmetic, bias=bias, gated=True)
        return self._counted(matrix)

    def _counted(self, matrix: Matrix) -> Matrix:
        self.weight_bytes += matrix.num_bytes
        return matrix

    def output(
        self, hidden: Buffer, matrix: Matrix, *, scale: float = 1.0, softcap: float | None = None
    ) -> None:
        """Ends the decoder: logits = softcap((hidden * scale) @ matrix.T), for the slots read."""
        self.native.output(hidden, matrix, scale, softcap or 0.0)

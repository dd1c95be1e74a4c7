"""A forward pass, recorded once as a list of operations that C++ then runs for every batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from truetoken.kernels import _native
from truetoken.kernels._native import Buffer, Matrix
from truetoken.kernels.weights import Floats, Weight, as_weight

__all__ = ["Activation", "Buffer", "HeadNorm", "Matrix", "Program", "Stage"]

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh", "clamped_swiglu"]
Arithmetic = Literal["float32", "bfloat16", "int8"]


def _floats(values: Weight | Floats | None) -> Floats:
    return np.empty(0, np.float32) if values is None else as_weight(values).to_float32().ravel()


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each query head and each key head, before they are rotated."""

    query: Weight | Floats  # [head_size]
    key: Weight | Floats  # [head_size]
    eps: float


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
        self._native.rotary_angles(out, _floats(inv_freq), scale)

    def norm(
        self,
        out: Buffer,
        x: Buffer,
        weight: Weight | Floats,
        *,
        eps: float,
        bias: Weight | Floats | None = None,
        center: bool = False,
        accumulate: bool = False,
    ) -> None:
        """An RMS norm, or with `center` a layer norm. `accumulate` adds the result to `out`."""
        self._native.norm(out, x, _floats(weight), _floats(bias), eps, center, accumulate)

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

    def store_heads(
        self,
        qkv: Buffer,
        *,
        layer: int,
        num_heads: int,
        angles: Buffer | None = None,
        norm: HeadNorm | None = None,
    ) -> None:
        """Norms and rotates [queries | keys | values] in place; the last two move to the cache.

        `num_heads` counts the query heads, and may be 0. As many leading dimensions of a head are
        rotated as `angles` is wide, the first half of them paired with the second.
        """
        query, key, eps = (norm.query, norm.key, norm.eps) if norm else (None, None, 0.0)
        self._native.store_heads(qkv, layer, num_heads, angles, _floats(query), _floats(key), eps)

    def attend(
        self,
        out: Buffer,
        queries: Buffer,
        *,
        layer: int,
        num_heads: int,
        scale: float,
        keys: Literal["causal", "all", "source"] = "causal",
        window: int | None = None,
        relative_bias: Weight | Floats | None = None,
    ) -> None:
        """Attention of the first `num_heads` heads of `queries` over cached keys and values.

        A query sees its span's keys up to its own (the last `window` of them), all of its span's,
        or those of its span's source. `relative_bias` is [num_heads, 2 * reach + 1], and a score
        gains the item at reach + clip(key position - query position, -reach, reach).
        """
        self._native.attend(
            out,
            queries,
            layer,
            num_heads,
            scale,
            _native.Keys[keys],
            window or 0,
            _floats(relative_bias),
        )


class Program:
    """A model's packed weights and operations. Shapes that do not fit raise ValueError.

    `encoder` runs on a batch's sources, and its cache is the source's blocks. Those have the same
    layers as any block, so an encoder borrows layer 0 for its own attention, and at the end stores
    each decoder layer's cross-attention keys and values. `decoder` then runs on the spans.
    """

    def __init__(
        self,
        kernels: _native.Kernels,
        arithmetic: Arithmetic,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_size: int,
        hidden_size: int,
    ) -> None:
        self._kernels = kernels
        self._arithmetic = _native.Arithmetic[arithmetic]
        self.native = _native.Program(
            kernels, self._arithmetic, num_layers, num_kv_heads, head_size, hidden_size
        )
        self.encoder = Stage(self.native.encoder)
        self.decoder = Stage(self.native.decoder)

    def buffer(self, width: int) -> Buffer:
        return self.native.buffer(width)

    def matrix(self, *parts: Weight | Floats, bias: Weight | Floats | None = None) -> Matrix:
        """Packs a copy of [outputs, inputs] parts, stacked along their outputs."""
        return self._pack(parts, bias, gated=False)

    def gated_matrix(
        self, gate: Weight | Floats, up: Weight | Floats, *, bias: Weight | Floats | None = None
    ) -> Matrix:
        """Packs both halves of a gated MLP's first layer. `bias` is the gate's, then the up's."""
        return self._pack((gate, up), bias, gated=True)

    def output(
        self, hidden: Buffer, matrix: Matrix, *, scale: float = 1.0, softcap: float | None = None
    ) -> None:
        """Ends the decoder: logits = softcap((hidden * scale) @ matrix.T), for the slots read."""
        self.native.output(hidden, matrix, scale, softcap or 0.0)

    def _pack(
        self, parts: Sequence[Weight | Floats], bias: Weight | Floats | None, *, gated: bool
    ) -> Matrix:
        weights = [as_weight(part) for part in parts]
        if len({weight.encoding for weight in weights}) > 1:
            weights = [as_weight(weight.to_float32()) for weight in weights]
        aligned = [np.require(weight.data, requirements="A") for weight in weights]
        return Matrix(self._kernels, aligned, _floats(bias), gated, self._arithmetic)

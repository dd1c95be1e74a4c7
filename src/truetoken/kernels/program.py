"""Records a forward pass once, as lists of operations that a device then runs for every batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Batch, CacheStore, LogitsResult, PageAccess
from truetoken.config import Arithmetic
from truetoken.kernels import operations as ops
from truetoken.kernels._native import ActivationKind, GateKind, Kernels, KeysKind
from truetoken.kernels.operations import Buffer, Columns, KvLayer, Matrix, split_columns
from truetoken.kernels.weights import AnyWeight, Floats, LazyWeight, Weight, as_weight, flat_floats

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
    "split_columns",
]

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh", "clamped_swiglu"]
Gate = Literal["none", "sigmoid", "silu", "gelu_tanh"]
Keys = Literal["causal", "all", "source"]


class LoraPart(NamedTuple):
    """One module's share of a LoRA update: (x @ a.T @ b.T + bias) * scale. Its rank may be 0."""

    b: Weight  # [outputs, rank]
    bias: Floats  # empty for none
    scale: float


class LoraUpdate(NamedTuple):
    """What an adapter adds to one matrix, whose rows are those of the parts in turn."""

    a: Weight  # [all the parts' ranks, inputs]
    parts: Sequence[LoraPart]


class ProgramExecutor(PageAccess, Protocol):
    """A program that a device has built, with its cache. The methods are `NativeBackend`'s."""

    @property
    def page_bytes(self) -> tuple[int, ...]: ...
    def reserve_step(self, max_rows: int) -> None: ...
    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None: ...
    def run(self, batch: Batch) -> list[LogitsResult]: ...
    def discard(self, store: CacheStore, pages: Sequence[int]) -> None: ...
    def pack_adapter(self, updates: Mapping[Matrix, LoraUpdate]) -> object: ...


class Device(Protocol):
    """Where the native kernels run: the CPU, or a GPU."""

    @property
    def description(self) -> str: ...

    @property
    def is_gpu(self) -> bool: ...

    @property
    def host(self) -> Kernels:
        """The CPU's kernels."""

    @property
    def bf16_dot(self) -> bool:
        """Whether bfloat16 arithmetic uses the hardware's dot product, which has its own bits."""

    def free_memory(self) -> int: ...

    def pack(
        self, parts: Sequence[Weight], arithmetic: Arithmetic, bias: Floats, gated: bool
    ) -> Matrix:
        """Copies [outputs, inputs] parts to the device. Raises MemoryError or ValueError."""

    def build(self, program: Program) -> ProgramExecutor: ...


class MatrixStore(Protocol):
    """Keeps one checkpoint's packed matrices from one load to the next."""

    def matrix(self, key: str, bias: Floats, pack: Callable[[], Matrix]) -> Matrix:
        """The matrix that `pack` would give. `key` names its weights and how they are packed."""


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

    def __init__(self) -> None:
        self.operations: list[ops.Operation] = []
        self.num_hidden_states = 0
        self.hidden_size = 0

    def _record(self, operation: ops.Operation) -> None:
        self.operations.append(operation)

    def embed(self, out: Buffer, table: Matrix, *, scale: float = 1.0) -> None:
        """out = table[token] * scale"""
        self._record(ops.Embed(out, table, scale, False))

    def add_positions(self, out: Buffer, table: Matrix) -> None:
        """out += table[position]"""
        self._record(ops.Embed(out, table, 1.0, True))

    def place_given(self, out: Buffer, first_column: int = 0, *, accumulate: bool = False) -> None:
        """out = these columns of a row's vector, in the rows that are given as vectors."""
        self._record(ops.PlaceGiven(out, first_column, accumulate))

    def clamp(self, out: Columns, x: Columns, low: float, high: float) -> None:
        self._record(ops.Clamp(out, x, low, high))

    def rotary_angles(
        self,
        out: Buffer,
        inv_freq: Weight | Floats,
        *,
        axes: Sequence[int] = (),
        scale: float = 1.0,
    ) -> None:
        """out = [cos | sin](position * inv_freq) * scale, twice as wide as `inv_freq`.

        `axes` says which of a span's `rotary_positions` each frequency takes.
        """
        self._record(
            ops.RotaryAngles(out, flat_floats(inv_freq), np.array(axes, np.float32), scale)
        )

    def rotate(self, heads: Columns, angles: Buffer, *, head_size: int) -> None:
        """Rotates as much of each head as `angles` is wide, pairing the two halves of that."""
        self._record(ops.Rotate(heads, angles, head_size))

    def hidden_states(self, x: Buffer) -> None:
        """Offers `x` to the spans that ask for it. The first call is their layer 0."""
        if self.hidden_size not in (0, x.width):
            raise ValueError("hidden states differ in size")
        self._record(ops.HiddenStates(x, self.num_hidden_states))
        self.num_hidden_states, self.hidden_size = self.num_hidden_states + 1, x.width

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
        values = flat_floats(weight), flat_floats(bias)
        self._record(ops.Norm(out, x, *values, eps, center, accumulate))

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
        self._record(ops.Matmul(out, x, matrix, ActivationKind[activation], accumulate))

    def add(self, out: Columns, x: Columns, *, scale: float = 1.0) -> None:
        """out += x * scale"""
        self._record(ops.Add(out, x, scale, True))

    def scale(self, x: Columns, by: float) -> None:
        self._record(ops.Add(x, x, by, False))

    def scale_by_position(self, x: Columns, beta: float, period: int) -> None:
        """x *= 1 + beta * log(1 + position // period)"""
        self._record(ops.ScaleByPosition(x, beta, period))

    def multiply(self, x: Columns, by: Columns, *, activation: Gate = "none") -> None:
        """by = activation(by), then x *= by. A narrower `by` has one number for each head."""
        self._record(ops.Multiply(x, by, GateKind[activation]))

    def store_kv(self, layer: KvLayer, keys: Columns, values: Columns) -> None:
        """Moves each row's keys and values to the cache, and leaves those columns undefined."""
        self._record(ops.StoreKv(layer, keys, values))

    def attend(
        self,
        out: Buffer,
        queries: Columns,
        layer: KvLayer,
        *,
        scale: float = 1.0,
        keys: Keys = "causal",
        radius: int | None = None,
        joins_given: bool = False,
        given_reach: int = 0,
        relative_bias: Floats | None = None,
        sinks: Floats | None = None,
    ) -> None:
        """Attention over the layer's cached keys and values.

        A query sees its span's keys up to its own (within the layer's window), all of its span's
        (at most `radius` positions away), or those of its span's source. `relative_bias` is
        [num_heads, 2 * reach + 1], and a score gains the item at
        reach + clip(key position - query position, -reach, reach). `sinks` has a score for each
        head that joins its softmax and has no value.

        With `joins_given`, a given row also sees the later rows that were given with it, and of the
        earlier ones at least `given_reach`, its own included, whatever the window.
        """
        seen = KeysKind[keys], min(radius or 0, ops.MAX_SIZE), joins_given, given_reach
        extras = flat_floats(relative_bias), flat_floats(sinks)
        self._record(ops.Attend(out, queries, layer, scale, *seen, *extras))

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
        values = flat_floats(taps.T), flat_floats(bias)
        self._record(ops.Convolve(out, x, *values, ActivationKind[activation]))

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
        values = flat_floats(rates), flat_floats(bias)
        self._record(ops.DeltaRule(out, qkv, gates, *values, num_key_heads, tiled_heads))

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
        choice = router.top_k, router.sigmoid, router.normalize
        values = flat_floats(router.bias), flat_floats(router.scales)
        ups, downs = zip(*experts, strict=True)
        kind = ActivationKind[activation]
        self._record(
            ops.MixExperts(out, x, scores, *choice, *values, ups, downs, kind, limit, accumulate)
        )


class Program:
    """A model's packed weights and operations. Shapes that do not fit raise ValueError.

    `encoder` runs on a batch's sources, and keeps keys and values in their blocks. `decoder` then
    runs on the spans. Wherever an operation takes `accumulate`, that adds its result to `out`.
    """

    def __init__(
        self, device: Device, arithmetic: Arithmetic, store: MatrixStore | None = None
    ) -> None:
        self.device, self._store = device, store
        self.arithmetic: Arithmetic = arithmetic
        self.encoder, self.decoder = Stage(), Stage()
        self.output_layer: ops.OutputLayer | None = None
        self.kv_layers: list[KvLayer] = []
        self.weight_bytes = 0  # of the matrices that it has packed
        # By a linear module's name, less the checkpoint's prefix: the matrix that holds it, and
        # the row there of each of its outputs. A gated matrix has the gate's rows first.
        self.modules: dict[str, tuple[Matrix, NDArray[np.intp]]] = {}

    def kv_layer(self, num_heads: int, head_size: int, *, window: int | None = None) -> KvLayer:
        """Claims room in each block for one layer's keys and values."""
        self.kv_layers.append(KvLayer(num_heads, head_size, min(window or 0, ops.MAX_SIZE)))
        return self.kv_layers[-1]

    def buffer(self, width: int) -> Buffer:
        return Buffer(width)

    def matrix(
        self, *parts: AnyWeight, bias: AnyWeight | None = None, exact: bool = False
    ) -> Matrix:
        """Packs a copy of [outputs, inputs] parts, stacked along their outputs.

        An `exact` matrix multiplies in float32, whatever the program's arithmetic.
        """
        return self._pack(parts, "float32" if exact else self.arithmetic, bias, gated=False)

    def gated_matrix(
        self, gate: AnyWeight, up: AnyWeight, *, bias: AnyWeight | None = None
    ) -> Matrix:
        """Packs both halves of a gated MLP's first layer. `bias` is the gate's, then the up's."""
        return self._pack((gate, up), self.arithmetic, bias, gated=True)

    def _pack(
        self,
        parts: Sequence[AnyWeight],
        arithmetic: Arithmetic,
        bias: AnyWeight | None,
        gated: bool,
    ) -> Matrix:
        biases = flat_floats(bias)

        def pack() -> Matrix:
            return self.device.pack(list(map(as_weight, parts)), arithmetic, biases, gated)

        origins = [part.origin for part in parts if isinstance(part, LazyWeight)]
        if self._store and len(origins) == len(parts):
            matrix = self._store.matrix(f"{arithmetic} {gated} {origins}", biases, pack)
        else:
            matrix = pack()
        self.weight_bytes += matrix.num_bytes
        return matrix

    def output(
        self, hidden: Buffer, matrix: Matrix, *, scale: float = 1.0, softcap: float | None = None
    ) -> None:
        """Ends the decoder: logits = softcap((hidden * scale) @ matrix.T), for the slots read."""
        self.output_layer = ops.OutputLayer(hidden, matrix, scale, softcap or 0.0)

    def build(self) -> ProgramExecutor:
        """Hands the finished recording to its device."""
        return self.device.build(self)

"""A forward pass as data. The method of `Stage` that records an operation says what it does.

Each operation checks its shapes, and raises ValueError. Executors rely on those checks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from truetoken.batch import CacheStore
from truetoken.kernels._native import ActivationKind, GateKind, KeysKind
from truetoken.kernels.weights import Floats

MAX_SIZE = 1 << 24  # kMaxSize in csrc/runtime/checks.h


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _require_size(size: int, what: str) -> None:
    _require(0 < size <= MAX_SIZE, f"{what} is out of range")


class Matrix(Protocol):
    """Weights that a device has packed."""

    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def gated(self) -> bool: ...
    @property
    def num_bytes(self) -> int: ...
    @property
    def products(self) -> list[int]:
        """The multiply-adds for one row, by the kind of input that they take."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations, as [rows, width]."""

    width: int
    start = 0

    def __post_init__(self) -> None:
        _require_size(self.width, "a buffer's width")

    @property
    def buffer(self) -> Buffer:
        return self


@dataclass(frozen=True)
class BufferPart:
    """Some neighbouring columns of a buffer."""

    buffer: Buffer
    start: int
    width: int


Columns = Buffer | BufferPart


def split_columns(x: Columns, *widths: int) -> list[Columns]:
    """Neighbouring parts of `x`, from its first column."""
    _require(min(widths) > 0 and sum(widths) <= x.width, "no such columns")
    return [BufferPart(x.buffer, x.start + sum(widths[:i]), w) for i, w in enumerate(widths)]


@dataclass(frozen=True, eq=False)
class KvLayer:
    """One attention layer's keys and values in the cache."""

    num_heads: int
    head_size: int
    window: int  # 0 sees every position

    def __post_init__(self) -> None:
        _require_size(self.num_heads, "the head count")
        _require_size(self.head_size, "the head size")
        _require_size(self.num_heads * self.head_size, "the width of the heads")

    @property
    def store(self) -> CacheStore:
        return CacheStore.WINDOW_BLOCKS if self.window else CacheStore.BLOCKS


# In the operations below, an empty array stands for none.


@dataclass(frozen=True, eq=False)
class Embed:
    out: Buffer
    table: Matrix
    scale: float
    by_position: bool  # adds the position's row, where otherwise it writes the token's

    def __post_init__(self) -> None:
        fits = not self.table.gated and self.table.inputs == self.out.width
        _require(fits, "an embedding does not fit its buffer")


@dataclass(frozen=True, eq=False)
class PlaceGiven:
    out: Buffer
    first_column: int
    accumulate: bool

    def __post_init__(self) -> None:
        _require(0 <= self.first_column < MAX_SIZE, "no such columns")


@dataclass(frozen=True, eq=False)
class Clamp:
    out: Columns
    x: Columns
    low: float
    high: float

    def __post_init__(self) -> None:
        _require(self.out.width == self.x.width, "a clamp does not fit its buffers")
        _require(self.low <= self.high, "a clamp's limits are out of order")


@dataclass(frozen=True, eq=False)
class RotaryAngles:
    out: Buffer
    inv_freq: Floats
    axes: Floats
    scale: float

    def __post_init__(self) -> None:
        fits = self.out.width == 2 * self.inv_freq.size
        _require(fits, "rotary frequencies do not fit their buffer")
        _require((np.abs(self.inv_freq) < 1e6).all(), "a rotary frequency is too large")
        fits = self.axes.size in (0, self.inv_freq.size) and set(self.axes.tolist()) <= {0, 1, 2}
        _require(fits, "rotary axes do not fit their frequencies")


@dataclass(frozen=True, eq=False)
class Rotate:
    heads: Columns
    angles: Buffer
    head_size: int

    def __post_init__(self) -> None:
        size, rotated = self.head_size, self.angles.width
        fits = rotated % 2 == 0 and rotated <= size and self.heads.width % size == 0
        _require(fits, "the rotation does not fit a head")


@dataclass(frozen=True, eq=False)
class HiddenStates:
    x: Buffer
    layer: int


@dataclass(frozen=True, eq=False)
class Norm:
    out: Columns
    x: Columns
    weight: Floats
    bias: Floats
    eps: float
    center: bool
    accumulate: bool

    def __post_init__(self) -> None:
        _require_size(size := self.weight.size, "a norm's size")
        fits = self.out.width == self.x.width and self.x.width % size == 0
        _require(fits and self.bias.size in (0, size), "a norm does not fit its buffers")


@dataclass(frozen=True, eq=False)
class Matmul:
    out: Buffer
    x: Buffer
    matrix: Matrix
    activation: ActivationKind
    accumulate: bool

    def __post_init__(self) -> None:
        fits = (self.matrix.inputs, self.matrix.outputs) == (self.x.width, self.out.width)
        _require(fits and self.out is not self.x, "a matrix does not fit its buffers")


@dataclass(frozen=True, eq=False)
class Add:
    out: Columns
    x: Columns
    scale: float
    accumulate: bool

    def __post_init__(self) -> None:
        _require(self.out.width == self.x.width, "a sum does not fit its buffers")


@dataclass(frozen=True, eq=False)
class ScaleByPosition:
    x: Columns
    beta: float
    period: int

    def __post_init__(self) -> None:
        _require(self.period > 0, "a period must be positive")


@dataclass(frozen=True, eq=False)
class Multiply:
    x: Columns
    by: Columns
    gate: GateKind

    def __post_init__(self) -> None:
        _require(self.x.width % self.by.width == 0, "a gate does not fit its buffer")


@dataclass(frozen=True, eq=False)
class StoreKv:
    layer: KvLayer
    keys: Columns
    values: Columns

    def __post_init__(self) -> None:
        width = self.layer.num_heads * self.layer.head_size
        _require(self.keys.width == self.values.width == width, "the heads do not fit their buffer")


@dataclass(frozen=True, eq=False)
class Attend:
    out: Buffer
    queries: Columns
    layer: KvLayer
    scale: float
    keys: KeysKind
    radius: int  # 0 is off
    joins_given: bool
    given_reach: int
    relative_bias: Floats
    sinks: Floats

    def __post_init__(self) -> None:
        layer, width = self.layer, self.queries.width
        _require(width % (layer.num_heads * layer.head_size) == 0, "heads do not form groups")
        fits = self.out is not self.queries.buffer and self.out.width == width
        _require(fits, "heads do not fit their buffers")
        _require(not layer.window or self.keys is KeysKind.causal, "a window must look back")
        _require(0 <= self.radius <= MAX_SIZE, "a radius is out of range")
        _require(not self.radius or self.keys is KeysKind.all, "a radius must look both ways")
        _require(not self.joins_given or self.keys is KeysKind.causal, "all rows see each other")
        _require(0 <= self.given_reach <= MAX_SIZE, "a reach is out of range")
        per_head, rest = divmod(self.relative_bias.size, self.num_heads)
        fits = not rest and (per_head == 0 or per_head % 2 == 1) and per_head < MAX_SIZE
        _require(fits, "a relative bias does not fit the heads")
        _require(self.sinks.size in (0, self.num_heads), "sinks do not fit the heads")

    @property
    def num_heads(self) -> int:
        return self.queries.width // self.layer.head_size


@dataclass(frozen=True, eq=False)
class Convolve:
    out: Columns
    x: Columns
    weight: Floats  # [taps * width]
    bias: Floats
    activation: ActivationKind

    def __post_init__(self) -> None:
        width = self.x.width
        _require_size(self.weight.size // width, "a convolution's length")
        fits = self.out.buffer is not self.x.buffer and self.out.width == width
        fits = fits and self.weight.size % width == 0 and self.bias.size in (0, width)
        _require(fits, "a convolution does not fit its buffers")


@dataclass(frozen=True, eq=False)
class DeltaRule:
    out: Buffer
    qkv: Buffer
    gates: Buffer
    rates: Floats
    bias: Floats
    num_key_heads: int
    tiled_heads: bool

    def __post_init__(self) -> None:
        num_heads, width = self.rates.size, self.out.width
        _require_size(num_heads, "the head count")
        _require_size(self.num_key_heads, "the head count")
        _require(num_heads % self.num_key_heads == 0, "heads do not form groups")
        fits = self.key_size > 0 and width % num_heads == 0 and self.bias.size == num_heads
        fits = fits and 2 * self.num_key_heads * self.key_size + width == self.qkv.width
        _require(fits and self.gates.width == 2 * num_heads, "heads do not fit their buffers")

    @property
    def key_size(self) -> int:
        return (self.qkv.width - self.out.width) // (2 * self.num_key_heads)

    @property
    def value_size(self) -> int:
        return self.out.width // self.rates.size


@dataclass(frozen=True, eq=False)
class MixExperts:
    out: Buffer
    x: Buffer
    scores: Buffer
    top_k: int
    sigmoid: bool
    normalize: bool
    choice_bias: Floats
    scales: Floats
    ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    activation: ActivationKind
    limit: float
    accumulate: bool

    def __post_init__(self) -> None:
        count, width = self.scores.width, self.x.width
        fits = len(self.ups) == len(self.downs) == self.scales.size == count
        fits = fits and 0 < self.top_k <= count and self.choice_bias.size in (0, count)
        _require(fits, "a router does not fit its experts")
        inner = self.ups[0].outputs
        fits = all((m.gated, m.inputs, m.outputs) == (True, width, inner) for m in self.ups)
        fits &= all((m.gated, m.inputs, m.outputs) == (False, inner, width) for m in self.downs)
        _require(fits and self.out.width == width, "an expert does not fit its buffers")


Operation = (
    Embed
    | PlaceGiven
    | Clamp
    | RotaryAngles
    | Rotate
    | HiddenStates
    | Norm
    | Matmul
    | Add
    | ScaleByPosition
    | Multiply
    | StoreKv
    | Attend
    | Convolve
    | DeltaRule
    | MixExperts
)


@dataclass(frozen=True, eq=False)
class OutputLayer:
    """The end of a decoder. Its hidden states go to the cache, and logits are made on demand."""

    hidden: Buffer
    matrix: Matrix
    scale: float
    softcap: float  # 0 is off

    def __post_init__(self) -> None:
        fits = self.matrix.inputs == self.hidden.width
        _require(fits, "the output matrix does not fit the hidden states")
        _require(self.softcap >= 0, "a soft cap must be positive")

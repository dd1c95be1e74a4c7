from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Batch, LogitsQuery

_Floats = NDArray[np.float32]
_Ranked = tuple[int, float, int]  # id, logprob, rank
# id, logprob, rank, top, listed, fault
RawLogitsResult = tuple[int, float, int, list[_Ranked], list[_Ranked], float, str | None]

def supported_sets() -> list[str]: ...
def block_types() -> dict[str, tuple[int, int]]: ...

class Kernels:
    def __init__(self, name: str, num_threads: int, extensions: bool, /) -> None: ...
    name: str
    num_threads: int
    bf16_dot: bool
    int_dot: bool
    byte_dot: bool
    packs_weights: bool
    def read_logits(
        self, logits: _Floats, queries: Sequence[LogitsQuery], /
    ) -> list[RawLogitsResult]: ...
    # A kind of input is a number, and decides the instruction that multiplies it.
    def attention_input(self, arithmetic: Arithmetic, /) -> int: ...
    def measure_products(self, kind_of_input: int, /) -> float: ...  # a second
    def measure_bandwidth(self, num_bytes: int, /) -> float: ...

Arithmetic = Enum("Arithmetic", "float32 bfloat16 int8 w8a16 w8a8")
Activation = Enum("Activation", "none relu silu gelu gelu_tanh clamped_swiglu")
Keys = Enum("Keys", "causal all source")

Gate = Enum("Gate", "none sigmoid silu")

class Buffer:
    width: int

class Matrix:
    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[tuple[str, NDArray[Any]]],  # each Weight's encoding and data
        bias: _Floats,
        gated: bool,
        arithmetic: Arithmetic,
        /,
    ) -> None: ...
    inputs: int
    outputs: int
    num_bytes: int
    def read_rows(self, to: _Floats, /) -> None: ...

# An encoding, [strips, inputs, 16] weights, the number of outputs, a bias and a scale.
_Strips = tuple[str, NDArray[Any], int, _Floats, float]

class Adapter:
    def add(self, matrix: Matrix, a: _Strips, b: Sequence[_Strips], /) -> None: ...

class Columns:
    def __init__(self, within: _Columns, start: int, width: int, /) -> None: ...
    width: int

_Columns = Buffer | Columns

class KvLayer: ...

class Router:
    def __init__(
        self, top_k: int, sigmoid: bool, normalize: bool, bias: _Floats, scales: _Floats, /
    ) -> None: ...

class Work:
    """Of one row, as csrc/runtime/work.h describes it."""

    products: list[int]  # by the kind of input
    expert_bytes: int
    all_expert_bytes: int
    products_per_key: int
    products_per_window_key: int

class Stage:
    window: int  # the widest of the layers that use window blocks
    num_hidden_states: int
    work: Work
    def embed(self, out: Buffer, table: Matrix, scale: float, by_position: bool, /) -> None: ...
    def rotary_angles(self, out: Buffer, inv_freq: _Floats, scale: float, /) -> None: ...
    def rotate(self, heads: _Columns, angles: Buffer, head_size: int, /) -> None: ...
    def hidden_states(self, x: Buffer, /) -> None: ...
    def norm(
        self,
        out: _Columns,
        x: _Columns,
        weight: _Floats,
        bias: _Floats,
        eps: float,
        center: bool,
        accumulate: bool,
        /,
    ) -> None: ...
    def matmul(
        self, out: Buffer, x: Buffer, matrix: Matrix, activation: Activation, accumulate: bool, /
    ) -> None: ...
    def store_kv(self, layer: KvLayer, keys: _Columns, values: _Columns, /) -> None: ...
    def attend(
        self,
        out: Buffer,
        x: _Columns,
        layer: KvLayer,
        scale: float,
        keys: Keys,
        bias: _Floats,
        sinks: _Floats,
        /,
    ) -> None: ...
    def add(self, out: _Columns, x: _Columns, scale: float, accumulate: bool, /) -> None: ...
    def multiply(self, x: _Columns, by: _Columns, gate: Gate, /) -> None: ...
    def scale_by_position(self, x: _Columns, beta: float, period: int, /) -> None: ...
    def convolve(
        self, out: _Columns, x: _Columns, taps: _Floats, bias: _Floats, activation: Activation, /
    ) -> None: ...
    def delta_rule(
        self,
        out: Buffer,
        qkv: Buffer,
        gates: _Columns,
        rates: _Floats,
        bias: _Floats,
        num_key_heads: int,
        tiled_heads: bool,
        /,
    ) -> None: ...
    def experts(
        self,
        out: Buffer,
        x: Buffer,
        scores: Buffer,
        router: Router,
        up: Sequence[Matrix],
        down: Sequence[Matrix],
        activation: Activation,
        limit: float,
        accumulate: bool,
        /,
    ) -> None: ...

class Program:
    def __init__(self, kernels: Kernels, arithmetic: Arithmetic, /) -> None: ...
    encoder: Stage
    decoder: Stage
    bytes_per_step: int  # of weights, read to generate one token
    products_per_output: int  # multiply-adds for one row of logits
    def buffer(self, width: int, /) -> Buffer: ...
    def output(self, hidden: Buffer, matrix: Matrix, scale: float, softcap: float, /) -> None: ...
    def kv_layer(self, num_heads: int, head_size: int, window: int, /) -> KvLayer: ...
    def page_bytes(self, store: int, /) -> int: ...
    def allocate(self, store: int, num_pages: int, /) -> None: ...
    def discard(self, store: int, pages: Sequence[int], /) -> None: ...
    def run(self, batch: Batch, /) -> list[RawLogitsResult]: ...

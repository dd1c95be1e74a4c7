from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Batch, LogitsQuery

_Floats = NDArray[np.float32]
_Ranked = tuple[int, float, int]  # id, logprob, rank
# id, logprob, rank, top, listed, fault
RawLogitsResult = tuple[int, float, int, list[_Ranked], list[_Ranked], str | None]

def supported_sets() -> list[str]: ...

class Kernels:
    def __init__(self, name: str, num_threads: int, extensions: bool, /) -> None: ...
    name: str
    num_threads: int
    bf16_dot: bool
    int_dot: bool
    def read_logits(
        self, logits: _Floats, queries: Sequence[LogitsQuery], /
    ) -> list[RawLogitsResult]: ...
    # Multiply-adds a second, with the instruction of the matmuls and with that of attention.
    def measure_products(self, arithmetic: Arithmetic, /) -> tuple[float, float]: ...
    def measure_bandwidth(self, num_bytes: int, /) -> float: ...

Arithmetic = Enum("Arithmetic", "float32 bfloat16 int8")
Activation = Enum("Activation", "none relu silu gelu gelu_tanh clamped_swiglu")
Keys = Enum("Keys", "causal all source")

class Buffer:
    width: int

class Matrix:
    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[NDArray[Any]],
        bias: _Floats,
        gated: bool,
        arithmetic: Arithmetic,
        /,
    ) -> None: ...
    inputs: int
    outputs: int

class Stage:
    def embed(self, out: Buffer, table: Matrix, scale: float, by_position: bool, /) -> None: ...
    def rotary_angles(self, out: Buffer, inv_freq: _Floats, scale: float, /) -> None: ...
    def norm(
        self,
        out: Buffer,
        x: Buffer,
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
    def store_heads(
        self,
        qkv: Buffer,
        layer: int,
        num_heads: int,
        angles: Buffer | None,
        query_norm: _Floats,
        key_norm: _Floats,
        eps: float,
        /,
    ) -> None: ...
    def attend(
        self,
        out: Buffer,
        queries: Buffer,
        layer: int,
        num_heads: int,
        scale: float,
        keys: Keys,
        window: int,
        relative_bias: _Floats,
        /,
    ) -> None: ...

class Program:
    def __init__(
        self,
        kernels: Kernels,
        arithmetic: Arithmetic,
        num_layers: int,
        num_kv_heads: int,
        head_size: int,
        hidden: int,
        /,
    ) -> None: ...
    encoder: Stage
    decoder: Stage
    block_bytes: int
    bytes_per_step: int  # of weights, read to generate one token
    products_per_token: int  # multiply-adds with the decoder's weights, without the output matrix
    products_per_key: int  # and those of attention, for each key that a token sees
    products_per_output: int  # and those for one row of logits
    def buffer(self, width: int, /) -> Buffer: ...
    def output(self, hidden: Buffer, matrix: Matrix, scale: float, softcap: float, /) -> None: ...
    def allocate(self, num_blocks: int, /) -> None: ...
    def run(self, batch: Batch, /) -> list[RawLogitsResult]: ...

from collections.abc import Sequence
from enum import Enum
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Batch, LogitsQuery

_Floats = NDArray[np.float32]
_Ranked = tuple[int, float, int]  # id, logprob, rank
# id, logprob, rank, top, listed, fault
RawLogitsResult = tuple[int, float, int, list[_Ranked], list[_Ranked], float, str | None]

def supported_sets() -> list[str]: ...
def block_types() -> dict[str, tuple[int, int]]: ...
def lacks_grid(encoding: str, /) -> bool: ...
def set_grid(encoding: str, ranks: NDArray[np.uint8], /) -> None: ...

# `launcher` is the address of cuLaunchKernel, whose first failure is returned. A row is a function,
# a grid's three sizes, a block's threads and the address of the arguments.
def launch_all(launcher: int, launches: NDArray[np.uint64], stream: int, /) -> int: ...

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
ActivationKind = Enum("ActivationKind", "none relu silu gelu gelu_tanh clamped_swiglu")
KeysKind = Enum("KeysKind", "causal all source")
GateKind = Enum("GateKind", "none sigmoid silu gelu_tanh")

# These two name only what kernels without extensions, and without packing, choose.
InputKind = Enum("InputKind", "float int16 int8")
PanelEncoding = Enum("PanelEncoding", "F32 F16 Bf16 Int16 Int8 Quantized")
# The first output (the up's follow the gate's), the number of outputs, the inputs with their
# padding, what it is multiplied with, its encoding, its CUDA codec's arguments, and its bytes.
PackedPanel = tuple[int, int, int, InputKind, PanelEncoding, tuple[int, ...], NDArray[np.uint8]]

def lay_out_head(kind: InputKind, size: int, /) -> tuple[int, ...]: ...  # HeadLayout's fields

class Matrix:
    @overload
    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[tuple[str, NDArray[Any]]],  # each Weight's encoding and data
        bias: _Floats,
        gated: bool,
        arithmetic: Arithmetic,
        /,
    ) -> None: ...
    @overload  # from what `save` gave
    def __init__(
        self, kernels: Kernels, description: bytes, data: NDArray[np.uint8], bias: _Floats, /
    ) -> None: ...
    def save(self, data: NDArray[np.uint8], /) -> bytes: ...  # fills `data`, and describes it
    saved_bytes: int
    inputs: int
    outputs: int
    gated: bool
    num_bytes: int
    products: list[int]
    def panels(self) -> list[PackedPanel]: ...
    def read_rows(self, to: _Floats, /) -> None: ...

# An encoding, [strips, inputs, 16] weights, the number of outputs, a bias and a scale.
_Strips = tuple[str, NDArray[Any], int, _Floats, float]

class Adapter:
    def add(self, matrix: object, a: _Strips, b: Sequence[_Strips], /) -> None: ...

class Columns:
    def __init__(self, buffer: object, start: int, width: int, /) -> None: ...

class SpanLimits:
    def __init__(self, *fields: int) -> None: ...

class BatchLimits:
    def __init__(
        self, encoder: SpanLimits, decoder: SpanLimits, vocab_size: int, num_pages: list[int], /
    ) -> None: ...
    def check(self, batch: Batch, /) -> None: ...

class Stage:  # also has a method for each kind of operation
    sums_in_segments: bool

class Program:
    def __init__(self, kernels: Kernels, arithmetic: Arithmetic, /) -> None: ...
    encoder: Stage
    decoder: Stage
    def buffer(self, width: int, /) -> object: ...
    def output(self, *fields: object) -> None: ...
    def kv_layer(self, num_heads: int, head_size: int, window: int, /) -> object: ...
    def page_bytes(self, store: int, /) -> int: ...
    def used_page_bytes(self, store: int, /) -> int: ...  # without the padding at a page's end
    def page(self, store: int, page: int, /) -> NDArray[np.uint8]: ...  # a view of those bytes
    def allocate(self, store: int, num_pages: int, /) -> None: ...
    def discard(self, store: int, pages: Sequence[int], /) -> None: ...
    def run_part(
        self, batch: Batch, limits: BatchLimits, part: int, first_row: int, end_row: int, /
    ) -> None: ...
    def run(self, batch: Batch, limits: BatchLimits, /) -> list[RawLogitsResult]: ...

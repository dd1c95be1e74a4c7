"""The CPU as a device. C++ runs a whole step in one call, without the GIL."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from truetoken.batch import Batch, CacheStore, LogitsResult, PageBytes, Span
from truetoken.config import Arithmetic
from truetoken.kernels import _native
from truetoken.kernels import operations as ops
from truetoken.kernels.analysis import batch_limits, part_products
from truetoken.kernels.logits import typed_results
from truetoken.kernels.program import LoraUpdate, Program
from truetoken.kernels.weights import Floats, Weight, flat_floats, pack_matrix
from truetoken.machine import available_memory

_STRIP = 16  # outputs of an adapter's matrix that are stored together
# What a tower does before it lets a step run: about 40 ms on a core with AVX-512.
_PRODUCTS_PER_THREAD = 2_500_000_000
_ROWS_TOGETHER = 96  # a multiple of a matmul's tile, and of the queries that share their keys


class CpuDevice:
    is_gpu = False

    def __init__(self, kernels: _native.Kernels) -> None:
        self.kernels = self.host = kernels
        self.bf16_dot = kernels.bf16_dot
        self.description = f"{kernels.name} kernels with {kernels.num_threads} threads"

    def free_memory(self) -> int:
        return available_memory()

    def pack(
        self, parts: Sequence[Weight], arithmetic: Arithmetic, bias: Floats, gated: bool
    ) -> ops.Matrix:
        return pack_matrix(self.kernels, parts, arithmetic, bias=bias, gated=gated)

    def build(self, program: Program) -> "CpuExecutor":
        return CpuExecutor(self.kernels, program)


class CpuExecutor:
    def __init__(self, kernels: _native.Kernels, program: Program) -> None:
        self._program = program
        self._native = native = _native.Program(kernels, _native.Arithmetic[program.arithmetic])
        made: dict[object, object] = {
            layer: native.kv_layer(layer.num_heads, layer.head_size, layer.window)
            for layer in program.kv_layers
        }

        def convert(value: object) -> object:
            if not isinstance(value, ops.Buffer | ops.BufferPart):
                return made[value] if isinstance(value, ops.KvLayer) else value
            if value.buffer not in made:
                made[value.buffer] = native.buffer(value.buffer.width)
            if isinstance(value, ops.Buffer):
                return made[value]
            return _native.Columns(made[value.buffer], value.start, value.width)

        # C++ has a method named after each kind of operation, which takes its fields in order.
        for stage, built in ((program.encoder, native.encoder), (program.decoder, native.decoder)):
            for op in stage.operations:
                getattr(built, type(op).__name__)(*map(convert, vars(op).values()))
        if program.output_layer:
            native.output(*map(convert, vars(program.output_layer).values()))
        self.page_bytes = tuple(map(native.page_bytes, CacheStore))
        self.saved_page_bytes = tuple(map(native.used_page_bytes, CacheStore))
        self._limits = batch_limits(program, [0] * len(CacheStore))

    def reserve_step(self, max_rows: int) -> None:
        """Does nothing, since buffers take memory only as they are written."""

    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None:
        counts = [n if size else 0 for n, size in zip(num_pages, self.page_bytes, strict=True)]
        for store in CacheStore:
            self._native.allocate(store, counts[store])
        self._limits = batch_limits(self._program, counts)

    def run(self, batch: Batch) -> list[LogitsResult]:
        return typed_results(batch.queries, self._native.run(batch, self._limits))

    def discard(self, store: CacheStore, pages: Sequence[int]) -> None:
        self._native.discard(store, pages)

    def read_page(self, store: CacheStore, page: int, out: PageBytes) -> None:
        np.copyto(out, self._native.page(store, page))

    def write_page(self, store: CacheStore, page: int, data: PageBytes) -> None:
        np.copyto(self._native.page(store, page), data)

    def pack_adapter(self, updates: Mapping[ops.Matrix, LoraUpdate]) -> object:
        adapter = _native.Adapter()
        for matrix, (a, parts) in updates.items():
            adapter.add(matrix, _strips(a, flat_floats(None), 1.0), [_strips(*p) for p in parts])
        return adapter


class TowerExecutor(CpuExecutor):
    """Runs a vision tower's program, whose rows all see each other, a little at a time.

    Its float32 matmuls add their inputs in segments, which rounds less than one chain does. A text
    model's may not, since its bits are those of every release and of the GPU.
    """

    def __init__(self, kernels: _native.Kernels, program: Program) -> None:
        super().__init__(kernels, program)
        self._native.decoder.sums_in_segments = True
        self._most_products = _PRODUCTS_PER_THREAD * kernels.num_threads

    def run_in_chunks(self, span: Span) -> Iterator[None]:
        """Yields after each chunk of rows of each part. Nothing else may run on it meanwhile."""
        batch, count = Batch(spans=[span]), len(span.token_ids)
        for part, products in enumerate(part_products(self._program.decoder, count)):
            num_chunks = max(1, math.ceil(count * products / self._most_products))
            size = math.ceil(count / num_chunks / _ROWS_TOGETHER) * _ROWS_TOGETHER
            for first in range(0, count, size):
                self._native.run_part(batch, self._limits, part, first, first + size)
                yield


def _strips(weight: Weight, bias: Floats, scale: float) -> Any:
    """[outputs, inputs] as csrc/isa/strip_job.h lays it out."""
    num_outputs, num_inputs = weight.shape
    num_strips = -(-num_outputs // _STRIP)
    padded = np.zeros((num_strips * _STRIP, num_inputs), weight.data.dtype)
    padded[:num_outputs] = weight.data
    strips = padded.reshape(num_strips, _STRIP, num_inputs).swapaxes(1, 2)
    return weight.encoding, np.ascontiguousarray(strips), num_outputs, bias, scale

"""Turns a page on the GPU into the CPU's layout, in which pages are saved, and back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import BLOCK_SIZE, CacheStore, PageBytes
from truetoken.kernels import operations as ops
from truetoken.kernels.cuda.pages import DELTA_THREADS, PageLayout
from truetoken.kernels.program import Program

_LINE = 16  # floats, to which the CPU rounds each layer's part of a page
_DELTA_COLUMNS = 32  # kDeltaRuleColumns in csrc/isa/kernel_set.h


class _Rectangle(NamedTuple):
    """Rows that both layouts have, each at its own place and stride. All sizes are in floats."""

    num_rows: int
    width: int
    saved: tuple[int, int]  # the offset and the stride
    on_gpu: tuple[int, int]

    def within(self, page: PageBytes, offset: int, stride: int) -> NDArray[np.uint32]:
        shape = self.num_rows, self.width
        return np.ndarray(shape, np.uint32, page, 4 * offset, (4 * stride, 4))


class SavedLayout:
    def __init__(self, program: Program, layout: PageLayout) -> None:
        self._gpu_page_bytes = layout.page_bytes
        self._rectangles: list[list[_Rectangle]] = [[] for _ in CacheStore]
        self._used = [0 for _ in CacheStore]
        for layer, (head, offset, num_heads, _) in layout.heads.items():
            self._add(layer.store, 1, num_heads * head[-1], offset, 0)
        for op in (*program.encoder.operations, *program.decoder.operations):
            if isinstance(op, ops.Convolve):
                num_past, width = op.weight.size // op.x.width - 1, op.x.width
                self._add(CacheStore.STATES, num_past, width, layout.offsets[op], width)
            elif isinstance(op, ops.DeltaRule):
                for offset in _delta_offsets(op, layout.offsets[op]):
                    self._add(CacheStore.STATES, op.key_size, _DELTA_COLUMNS, offset, DELTA_THREADS)
        if output := program.output_layer:
            size = BLOCK_SIZE * output.hidden.width
            self._add(CacheStore.BLOCKS, 1, size, layout.offsets[output], 0)
        self.page_bytes = tuple(4 * used for used in self._used)

    def save(self, store: CacheStore, on_gpu: PageBytes, out: PageBytes) -> None:
        out.fill(0)
        for part in self._rectangles[store]:
            np.copyto(part.within(out, *part.saved), part.within(on_gpu, *part.on_gpu))

    def restore(self, store: CacheStore, saved: PageBytes) -> PageBytes:
        on_gpu = np.zeros(self._gpu_page_bytes[store], np.uint8)
        for part in self._rectangles[store]:
            np.copyto(part.within(on_gpu, *part.on_gpu), part.within(saved, *part.saved))
        return on_gpu

    def _add(self, store: CacheStore, num_rows: int, width: int, offset: int, stride: int) -> None:
        padded = width + -width % _LINE
        saved = self._used[store], padded
        self._rectangles[store].append(_Rectangle(num_rows, width, saved, (offset, stride)))
        self._used[store] += max(1, num_rows) * padded


def _delta_offsets(op: ops.DeltaRule, first: int) -> Iterator[int]:
    """Where the GPU has the columns of each of the CPU's tasks, head by head."""
    num_groups = -(-op.value_size // DELTA_THREADS)
    for head in range(op.rates.size):
        for column in range(0, op.value_size, _DELTA_COLUMNS):
            group, within = divmod(column, DELTA_THREADS)
            yield first + (head * num_groups + group) * op.key_size * DELTA_THREADS + within

"""The cache on the GPU. A page has memory from when it is first written until it is discarded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import BLOCK_SIZE, CacheStore, Copy
from truetoken.errors import DeviceMemoryError
from truetoken.kernels import _native
from truetoken.kernels import operations as ops
from truetoken.kernels.cuda.gpu import Allocation, Gpu
from truetoken.kernels.program import Program

OUT_OF_MEMORY = "the GPU ran out of memory"  # what a caller is told
DELTA_THREADS = 64  # kDeltaThreads in csrc/cuda/recurrent.cu
_ALIGNMENT = 32  # floats in a line of the GPU's cache


class PageLayout:
    """Where in its store's pages each part of a program keeps its state."""

    def __init__(self, program: Program) -> None:
        self.offsets: dict[object, int] = {}  # in floats
        self._used = [0 for _ in CacheStore]
        self.is_integer = program.arithmetic != "float32"
        kind = _native.InputKind.int16 if self.is_integer else _native.InputKind.float
        # For each layer, the fields of a CachedHeads.
        self.heads: dict[ops.KvLayer, tuple[tuple[int, ...], int, int, int]] = {}
        for layer in program.kv_layers:
            head = _native.lay_out_head(kind, layer.head_size)
            offset = self._claim(layer, layer.store, layer.num_heads * head[-1])
            self.heads[layer] = (head, offset, layer.num_heads, layer.window)
        for op in (*program.encoder.operations, *program.decoder.operations):
            if isinstance(op, ops.Convolve):
                # Even with one tap, the store must have pages for the spans to name.
                self._claim(op, CacheStore.STATES, max(1, op.weight.size - op.x.width))
            elif isinstance(op, ops.DeltaRule):
                padded_width = op.rates.size * (op.value_size + -op.value_size % DELTA_THREADS)
                self._claim(op, CacheStore.STATES, op.key_size * padded_width)
        if output := program.output_layer:
            self._claim(output, CacheStore.BLOCKS, BLOCK_SIZE * output.hidden.width)
        self.page_bytes = tuple(4 * used for used in self._used)

    def _claim(self, owner: object, store: CacheStore, num_floats: int) -> int:
        self.offsets[owner] = self._used[store]
        self._used[store] += num_floats + -num_floats % _ALIGNMENT
        return self.offsets[owner]


class GpuPages:
    """One store's pages.

    If there was no memory for a page when it should have been written, it stays without any. Who
    then wants to read it gets a DeviceMemoryError, and never another page's old contents.
    """

    def __init__(self, gpu: Gpu, page_bytes: int, count: int) -> None:
        self._gpu, self._page_bytes = gpu, page_bytes
        self._addresses = np.zeros(count, np.int64)
        self._memory: dict[int, Allocation] = {}

    def addresses(self, pages: Sequence[int], num_read: int) -> NDArray[np.int64]:
        """The pages' addresses. The first `num_read` are read, and the others only written."""
        found = self._addresses[np.array(pages, np.intp)]
        if found.all():
            return found
        if not found[:num_read].all():
            raise DeviceMemoryError("the GPU had no memory for a part of the cache")
        for index in np.flatnonzero(found == 0).tolist():
            page = pages[index]
            self._memory[page] = self._gpu.allocate(self._page_bytes)
            found[index] = self._addresses[page] = self._memory[page].address
        return found

    def address(self, page: int) -> int:
        """The page's address, or 0 if it has no memory."""
        return int(self._addresses[page])

    def copy(self, copies: Sequence[Copy]) -> None:
        """Copies whole pages, since rows past `num_rows` are written before they are seen."""
        for source, target, _ in copies:
            if source == target:
                continue
            try:
                addresses = self.addresses([source, target], 1).tolist()
            except DeviceMemoryError:
                self.discard([target])
            else:
                self._gpu.copy(addresses[1], addresses[0], self._page_bytes)

    def discard(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._addresses[page] = 0
            self._memory.pop(page, None)

"""Weights on the GPU. The CPU's code packs them, so both devices round them alike."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from truetoken.config import Arithmetic
from truetoken.errors import DeviceError
from truetoken.kernels import _native
from truetoken.kernels._native import InputKind, PanelEncoding
from truetoken.kernels.cuda.gpu import Allocation, Gpu, uploaded
from truetoken.kernels.operations import Matrix
from truetoken.kernels.program import LoraPart, LoraUpdate
from truetoken.kernels.weights import Floats, Weight, flat_floats, pack_matrix

PANEL_WIDTH = 32  # outputs
INPUT_GROUP = 32  # the kernels take inputs in multiples of this
_SCALES_BYTES = 4 * PANEL_WIDTH  # in front of a panel that meets int16


class PanelRun(NamedTuple):
    """Neighbouring panels of one encoding, which one launch takes. Only the last may be partial."""

    codec: str  # a type in csrc/cuda/codecs.h
    kind: InputKind
    first_output: int  # the up's outputs follow the gate's
    shape: tuple[int, int, int]  # a PanelShape

    @property
    def num_outputs(self) -> int:
        return self.shape[2]


@dataclass(frozen=True, eq=False)
class GpuMatrix:
    inputs: int
    outputs: int
    gated: bool
    num_bytes: int
    products: list[int]
    runs: dict[PanelRun, Allocation]
    bias: Allocation | None

    def panels(self, run: PanelRun) -> tuple[int, int]:
        """The run as a `Panels`, which is null if the matrix has no such run."""
        if run not in self.runs:
            return 0, 0
        return self.runs[run].address, self.bias.address + 4 * run.first_output if self.bias else 0


class LoraTerm(NamedTuple):
    b: GpuMatrix
    first_rank: int
    first_output: int
    scale: float


@dataclass(frozen=True, eq=False)
class GpuAdapter:
    """For each adapted matrix, the stacked A and the B of each module."""

    updates: dict[Matrix, tuple[GpuMatrix, list[LoraTerm]]]
    serial: int = field(default_factory=itertools.count(1).__next__)


class MatrixPacker:
    def __init__(self, gpu: Gpu, num_threads: int) -> None:
        names = {"avx2", "plain8"}.intersection(
            _native.supported_sets()
        )  # their panels are as wide
        if not names:
            raise DeviceError("packing weights for a GPU needs a CPU with AVX2")
        self._gpu, self._kernels = gpu, _native.Kernels(names.pop(), num_threads, False)
        self._kernels.packs_weights = False

    def pack(
        self, parts: Sequence[Weight], arithmetic: Arithmetic, bias: Floats, gated: bool
    ) -> GpuMatrix:
        packed = pack_matrix(self._kernels, parts, arithmetic, bias=bias, gated=gated)
        groups: list[list[_native.PackedPanel]] = []
        for panel in sorted(packed.panels(), key=lambda panel: panel[0]):
            last = groups[-1][-1] if groups else None
            if last is None or last[1] < PANEL_WIDTH or last[2:-1] != panel[2:-1]:
                groups.append([])
            groups[-1].append(panel)
        runs = dict(map(self._upload, groups))
        return GpuMatrix(
            packed.inputs,
            packed.outputs,
            gated,
            num_bytes=sum(memory.size for memory in runs.values()),
            products=packed.products,
            runs=runs,
            bias=uploaded(self._gpu, bias) if bias.size else None,
        )

    def _upload(self, panels: "list[_native.PackedPanel]") -> tuple[PanelRun, Allocation]:
        first_output, _, inputs, kind, encoding, layout, data = panels[0]
        # Unquantised weights are stored input by input, so more inputs are zeros at the end.
        padded, header = inputs + -inputs % INPUT_GROUP, _SCALES_BYTES * (kind is InputKind.int16)
        stored = np.zeros((len(panels), header + (data.size - header) * padded // inputs), np.uint8)
        for row, panel in zip(stored, panels, strict=True):
            row[: data.size] = panel[-1]
        codec = f"{encoding.name}Codec"
        if encoding is PanelEncoding.Quantized:
            codec += f"<{', '.join(str(int(value)) for value in layout)}>"
        shape = (stored.shape[1], padded, sum(panel[1] for panel in panels))
        return PanelRun(codec, kind, first_output, shape), uploaded(self._gpu, stored)

    def pack_adapter(self, updates: Mapping[Matrix, LoraUpdate]) -> GpuAdapter:
        return GpuAdapter(
            {matrix: self._pack_update(*update) for matrix, update in updates.items()}
        )

    def _pack_update(
        self, a: Weight, parts: Sequence[LoraPart]
    ) -> tuple[GpuMatrix, list[LoraTerm]]:
        """Rows of zeros bring each module's rank up to a whole group of B's inputs."""
        blocks, terms, rank, padded_rank, output = [], [], 0, 0, 0
        for b, bias, scale in parts:
            num_outputs, own_rank = b.shape
            if own_rank:
                packed = self.pack([b], "float32", bias, gated=False)
                terms.append(LoraTerm(packed, padded_rank, output, scale))
                rows = a.data[rank : rank + own_rank]
                blocks.append(np.pad(rows, ((0, -own_rank % INPUT_GROUP), (0, 0))))
                padded_rank += len(blocks[-1])
            rank, output = rank + own_rank, output + num_outputs
        stacked = Weight(a.encoding, np.concatenate(blocks))
        return self.pack([stacked], "float32", flat_floats(None), gated=False), terms

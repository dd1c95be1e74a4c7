"""A matmul as launches: its rows in the forms that its weights take, and a kernel for each run."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from truetoken.kernels._native import InputKind
from truetoken.kernels.cuda.gpu import Launch, launch_of
from truetoken.kernels.cuda.matrices import INPUT_GROUP, PANEL_WIDTH, GpuMatrix, PanelRun
from truetoken.kernels.cuda.source import ROW_THREADS, Kernel
from truetoken.kernels.cuda.workspace import NO_ROWS, GpuRows, Workspace

_MOST_TILES = 65535  # a grid's limit. A block takes several tiles where there are more.
_SPARE_ROWS = 128  # the `tensor` kernels may read a tile past an operand's last row


class Tiling(NamedTuple):
    """One of the matmul kernels, and its sizes. No choice among them changes a bit."""

    family: Literal["few", "many", "tensor"]
    rows: int
    stages: int = 5  # the most chunks of weights that `few` and `tensor` hold at once

    @property
    def outputs(self) -> int:
        return PANEL_WIDTH * (4 if self.family == "many" else 1)

    def kernel(self, codec: str, kind: InputKind) -> Kernel:
        name = f"matmul_{self.family}"
        if self.family == "many":
            return Kernel(f"{name}.cu", f"{name}<{codec}, {self.rows}>", "MatmulArgs", 256, 2)
        function = f"{name}<{codec}, {_FORMS[kind].group}, {self.rows}, {self.stages}>"
        return Kernel(f"{name}.cu", function, "MatmulArgs", 32 if self.family == "few" else 128)


_ONE_ROW = Tiling("few", 1)
FLOAT_TILINGS = (
    _ONE_ROW,
    Tiling("few", 4),
    Tiling("few", 8),
    Tiling("many", 64),
    Tiling("many", 128),
)
INTEGER_TILINGS = (_ONE_ROW, Tiling("tensor", 32), Tiling("tensor", 128))

# Chooses by the kind of input, and by the numbers of rows, outputs and multiprocessors.
TilingRule = Callable[[InputKind, int, int, int], Tiling]


def tilings_for(kind: InputKind) -> Sequence[Tiling]:
    return FLOAT_TILINGS if kind is InputKind.float else INTEGER_TILINGS


def best_tiling(kind: InputKind, rows: int, outputs: int, num_multiprocessors: int) -> Tiling:
    """The largest tiles that are over half full, and of which there are enough to go round."""
    tilings = tilings_for(kind)
    small = [tiling for tiling in tilings if tiling.rows <= 32]
    for tiling in reversed(tilings[len(small) :]):
        num_blocks = -(-rows // tiling.rows) * -(-outputs // tiling.outputs)
        # Even on half of the GPU, the smaller of these beats reading the weights many times over.
        least_blocks = num_multiprocessors // (1 if tiling is tilings[-1] else 2)
        if 2 * rows > tiling.rows and num_blocks >= least_blocks:
            return tiling
    return next((tiling for tiling in small if rows <= tiling.rows), small[-1])


def forced_tiling(index: int) -> TilingRule:
    """A rule that ignores sizes. The indices of FLOAT_TILINGS between them give every tiling."""
    return lambda kind, *_: tilings_for(kind)[index % len(tilings_for(kind))]


class _Form(NamedTuple):
    """A form of row in csrc/cuda/operands.h."""

    group: str
    group_bytes: int
    kernel: Kernel
    block_inputs: int  # that a block of that kernel takes


_FORMS = {
    kind: _Form(group, size, Kernel("operands.cu", function, "PrepareArgs"), inputs)
    for kind, group, size, function, inputs in (
        (InputKind.float, "FloatGroup", 128, "gather_floats", 4 * ROW_THREADS),
        (InputKind.int16, "Int16Group", 64, "round_to_int16_rows", 1 << 30),
        (InputKind.int8, "ByteGroup", 48, "round_to_byte_rows", INPUT_GROUP * ROW_THREADS),
    )
}


class Routing(NamedTuple):
    """Where the kernels find each expert's rows."""

    expert_rows: int
    num_listed: int
    sources: int  # 0 if the rows are gathered already


@dataclass
class Matmuls:
    workspace: Workspace
    rule: TilingRule

    def launches(
        self,
        out: GpuRows,
        x: GpuRows,
        num_rows: int,
        matrices: tuple[GpuMatrix, ...],
        *,
        routing: Routing | None = None,
        addends: GpuRows = NO_ROWS,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> Iterator[Launch]:
        """The sums of one matrix or, with `routing`, of each row's expert. Gates are left apart."""
        runs = list(dict.fromkeys(run for matrix in matrices for run in matrix.runs))
        operands = {}
        for kind in dict.fromkeys(run.kind for run in runs):
            width = max(run.shape[1] for run in runs if run.kind is kind)
            sources = routing.sources if routing else 0
            operands[kind] = yield from self._operand(kind, x, num_rows, width, sources)

        num_experts = routing.num_listed if routing else 1
        usual_rows = -(-num_rows // num_experts)
        for run in runs:
            num_units = self.workspace.gpu.num_multiprocessors
            tiling = self.rule(run.kind, usual_rows, run.num_outputs * num_experts, num_units)
            num_tiles = -(-usual_rows // tiling.rows)
            if routing and usual_rows > 1:
                num_tiles *= 2  # so that a popular expert's blocks need fewer turns
            yield launch_of(
                tiling.kernel(run.codec, run.kind),
                -(-run.num_outputs // tiling.outputs),
                num_experts,
                min(num_tiles, _MOST_TILES),
                out=out.at(0, run.first_output),
                addends=addends.at(0, run.first_output) if addends.address else NO_ROWS,
                x=operands[run.kind],
                shape=run.shape,
                panels=matrices[0].panels(run),
                num_rows=num_rows,
                expert_rows=routing.expert_rows if routing else 0,
                expert_panels=self._expert_panels(matrices, run) if routing else 0,
                scale=scale,
                accumulate=accumulate,
            )

    def _expert_panels(self, matrices: tuple[GpuMatrix, ...], run: PanelRun) -> int:
        return self.workspace.constant(
            (matrices, run), lambda: np.array([m.panels(run) for m in matrices], np.uint64)
        )

    def _operand(
        self, kind: InputKind, x: GpuRows, num_rows: int, width: int, sources: int
    ) -> Generator[Launch, None, tuple[int, int, int, int]]:
        """Yields the launch that makes an `Operand`, if one is needed, and returns its fields."""
        form = _FORMS[kind]
        size, row_bytes = form.group_bytes, width // INPUT_GROUP * form.group_bytes
        if kind is InputKind.float and not sources:
            return x.address, 4 * x.stride, size, 0
        strides = (row_bytes, size) if kind is InputKind.float else (size, num_rows * size)
        address = self.workspace.reserve(kind, num_rows * row_bytes + _SPARE_ROWS * size)
        operand = (address, *strides, self.workspace.reserve("row scales", 4 * num_rows))
        grid = num_rows, -(-width // form.block_inputs)
        yield launch_of(form.kernel, *grid, out=operand, x=x, sources=sources, width=width)
        return operand

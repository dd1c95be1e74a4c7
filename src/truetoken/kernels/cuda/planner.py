"""Turns a stage's operations into launches, for a step of a given shape."""

from collections.abc import Generator, Iterator
from enum import Enum
from typing import NamedTuple, cast

import numpy as np

from truetoken.kernels import operations as ops
from truetoken.kernels._native import ActivationKind
from truetoken.kernels.cuda.gpu import Launch, launch_of
from truetoken.kernels.cuda.matmul import Matmuls, Routing
from truetoken.kernels.cuda.matrices import GpuMatrix
from truetoken.kernels.cuda.pages import DELTA_THREADS, PageLayout
from truetoken.kernels.cuda.source import ROW_THREADS, Kernel
from truetoken.kernels.cuda.structs import struct_type
from truetoken.kernels.cuda.tables import SPARE_STATES, StepShape, TableAddresses, table_addresses
from truetoken.kernels.cuda.workspace import NO_ROWS, GpuRows

_PLACE_GIVEN = Kernel("rows.cu", "place_given", "PlaceGivenArgs")
_CLAMP = Kernel("rows.cu", "clamp_row", "ClampArgs")
_ROTARY_ANGLES = Kernel("rows.cu", "rotary_angles", "RotaryAnglesArgs")
_ROTATE = Kernel("rows.cu", "rotate", "RotateArgs")
_NORM = Kernel("rows.cu", "norm", "NormArgs")
_ADD = Kernel("rows.cu", "add", "AddArgs")
_SCALE_BY_POSITION = Kernel("rows.cu", "scale_by_position", "ScaleByPositionArgs")
_MULTIPLY = Kernel("rows.cu", "multiply", "MultiplyArgs")
_ACTIVATE = Kernel("rows.cu", "activate_sums", "ActivateArgs")
_CLEAR = Kernel("rows.cu", "clear", "ClearArgs")
_FINISH_ATTENTION = Kernel("attention.cu", "finish_attention", "AttendArgs")
_CONVOLVE = Kernel("recurrent.cu", "convolve", "ConvolveArgs")
_SAVE_CONVOLVED = Kernel("recurrent.cu", "save_convolved", "ConvolveArgs")
_CHOOSE_EXPERTS = Kernel("experts.cu", "choose_experts", "ExpertsArgs")
_COUNT_EXPERT_ROWS = Kernel("experts.cu", "count_expert_rows", "ExpertsArgs")
_GATHER_EXPERT_ROWS = Kernel("experts.cu", "gather_expert_rows", "ExpertsArgs")
_ADD_EXPERTS = Kernel("experts.cu", "add_experts", "ExpertsArgs")
_STORE_HIDDEN = Kernel("logits.cu", "store_hidden", "StoreHiddenArgs")
_HEAD_THREADS = 16  # of store_kv


def embed_kernel(codec: str) -> Kernel:
    return Kernel("embed.cu", f"embed<{codec}>", "EmbedArgs")


def store_kv_kernel(is_integer: bool) -> Kernel:
    return Kernel("attention.cu", f"store_kv<{int(is_integer)}>", "StoreKvArgs")


def attend_kernel(is_integer: bool, num_queries: int) -> Kernel:
    function = f"attend<{int(is_integer)}, {num_queries}>"
    return Kernel("attention.cu", function, "AttendArgs", least_blocks=2)


def delta_rule_kernel(key_size: int) -> Kernel:
    return Kernel("recurrent.cu", f"delta_rule<{key_size}>", "DeltaRuleArgs", DELTA_THREADS)


class HiddenTap(NamedTuple):
    """Where a layer's hidden states are, once so many of the launches are done."""

    num_launches: int
    rows: GpuRows


class StepLaunches(NamedTuple):
    launches: list[Launch]
    taps: list[HiddenTap]  # by layer


def along_rows(kernel: Kernel, num_rows: int, num_threads: int, /, **fields: object) -> Launch:
    """A launch of a kernel that has so many threads for each row."""
    return launch_of(kernel, num_rows, -(-num_threads // ROW_THREADS), **fields)


class Planner:
    def __init__(self, matmuls: Matmuls, layout: PageLayout, shape: StepShape) -> None:
        self._matmuls, self._workspace, self._layout = matmuls, matmuls.workspace, layout
        self._shape, self._num_rows = shape, shape.num_rows
        self._tables = table_addresses(self._workspace, shape)

    def plan(self, operations: list[ops.Operation], output: ops.OutputLayer | None) -> StepLaunches:
        launches: list[Launch] = []
        taps = []
        for op in operations:
            if isinstance(op, ops.HiddenStates):
                taps.append(HiddenTap(len(launches), self._view(op.x)))
            else:
                launches += self._launches(op)
        if output:
            place = {"rows": self._tables.rows, "offset": self._layout.offsets[output]}
            width, x = output.hidden.width, self._view(output.hidden)
            fields = {"x": x, "width": width, "scale": output.scale, **place}
            launches.append(along_rows(_STORE_HIDDEN, self._num_rows, width, **fields))
        return StepLaunches(launches, taps)

    def _view(self, columns: ops.Columns) -> GpuRows:
        return self._workspace.view(columns, self._num_rows)

    def _argument(self, op: ops.Operation, name: str) -> object:
        value = getattr(op, name)
        if isinstance(value, ops.Buffer | ops.BufferPart):
            return self._view(value)
        if isinstance(value, np.ndarray):
            return self._workspace.constant((op, name), lambda: value)
        return value.value if isinstance(value, Enum) else value

    def _along(self, kernel: Kernel, op: ops.Operation, count: int, /, **more: object) -> Launch:
        return along_rows(kernel, self._num_rows, count, **self._arguments(kernel, op, **more))

    def _arguments(self, kernel: Kernel, op: ops.Operation, /, **more: object) -> dict[str, object]:
        """A kernel's arguments by their names: from `more`, the step's tables or `op`'s fields."""
        found = {}
        for name, _ in struct_type(kernel.args)._fields_:
            if name in more:
                found[name] = more[name]
            elif name in TableAddresses._fields:
                found[name] = getattr(self._tables, name)
            else:
                found[name] = self._argument(op, name)
        return found

    def _launches(self, op: ops.Operation) -> Iterator[Launch]:
        match op:
            case ops.Embed():
                for run, memory in cast(GpuMatrix, op.table).runs.items():
                    kernel = embed_kernel(run.codec)
                    where = {"panels": memory.address, "first_output": run.first_output}
                    width = op.out.width
                    yield self._along(
                        kernel, op, -(-width // 4), width=width, shape=run.shape, **where
                    )
            case ops.PlaceGiven():
                yield self._along(_PLACE_GIVEN, op, op.out.width, width=op.out.width)
            case ops.Clamp():
                yield self._along(_CLAMP, op, op.x.width, width=op.x.width)
            case ops.RotaryAngles():
                yield self._along(_ROTARY_ANGLES, op, op.inv_freq.size, half=op.inv_freq.size)
            case ops.Rotate():
                count, half = op.heads.width // op.head_size, op.angles.width // 2
                yield self._along(_ROTATE, op, count * half, num_heads=count, half=half)
            case ops.Norm():
                size = op.weight.size
                yield self._along(_NORM, op, op.x.width // size * ROW_THREADS, size=size)
            case ops.Add():
                yield self._along(_ADD, op, op.x.width, width=op.x.width)
            case ops.ScaleByPosition():
                yield self._along(_SCALE_BY_POSITION, op, op.x.width, width=op.x.width)
            case ops.Multiply():
                width = op.by.width
                yield self._along(_MULTIPLY, op, width, width=width, group=op.x.width // width)
            case ops.Matmul():
                yield from self._matmul(op)
            case ops.StoreKv():
                kernel = store_kv_kernel(self._layout.is_integer)
                cache = self._layout.heads[op.layer]
                yield self._along(kernel, op, op.layer.num_heads * _HEAD_THREADS, cache=cache)
            case ops.Attend():
                yield from self._attend(op)
            case ops.Convolve():
                width, offset = op.x.width, self._layout.offsets[op]
                sizes = {"width": width, "taps": op.weight.size // width, "offset": offset}
                fields = self._arguments(_CONVOLVE, op, **sizes)
                yield along_rows(_CONVOLVE, self._num_rows, width, **fields)
                yield along_rows(_SAVE_CONVOLVED, self._shape.num_spans, width, **fields)
            case ops.DeltaRule():
                yield self._delta_rule(op)
            case ops.MixExperts():
                yield from self._experts(op)

    def _matmul(self, op: ops.Matmul) -> Iterator[Launch]:
        matrix, num_rows = cast(GpuMatrix, op.matrix), self._num_rows
        out, x = self._view(op.out), self._view(op.x)
        addends = yield from self._adapter_terms(matrix, x)
        is_plain = op.activation is ActivationKind.none and not matrix.gated
        sums = out if is_plain else self._workspace.rows("sums", num_rows, _stacked_outputs(matrix))
        accumulate = is_plain and op.accumulate
        yield from self._matmuls.launches(
            sums, x, num_rows, (matrix,), addends=addends, accumulate=accumulate
        )
        if not is_plain:
            width = matrix.outputs
            yield self._along(
                _ACTIVATE, op, width, sums=sums, width=width, limit=0, gated=matrix.gated
            )

    def _adapter_terms(self, matrix: GpuMatrix, x: GpuRows) -> Generator[Launch, None, GpuRows]:
        """Yields the launches for what adapters add to the sums, and returns where that is."""
        adapted = [rows for rows in self._shape.adapted if matrix in rows.adapter.updates]
        if not adapted:
            return NO_ROWS
        width, multiply = _stacked_outputs(matrix), self._matmuls.launches
        addends = self._workspace.rows("addends", self._num_rows, width)
        yield along_rows(_CLEAR, self._num_rows, width, out=addends, width=width)
        for adapter, first_row, num_rows in adapted:
            a, terms = adapter.updates[matrix]
            low_rank = self._workspace.rows("low rank", num_rows, a.outputs)
            yield from multiply(low_rank, x.at(first_row, 0), num_rows, (a,))
            for b, first_rank, first_output, scale in terms:
                out = addends.at(first_row, first_output)
                yield from multiply(out, low_rank.at(0, first_rank), num_rows, (b,), scale=scale)
        return addends

    def _attend(self, op: ops.Attend) -> Iterator[Launch]:
        shape, layer, group = self._shape, op.layer, op.num_heads // op.layer.num_heads
        num_queries = shape.tile_tokens * group
        row_bytes = 4 * op.num_heads * (layer.head_size + 2)
        states = self._workspace.reserve("softmax", (shape.num_rows + SPARE_STATES) * row_bytes)
        together = 4 if num_queries <= 4 else 16
        kernel = attend_kernel(self._layout.is_integer, together)
        fields = self._arguments(
            kernel,
            op,
            cache=self._layout.heads[layer],
            group=group,
            reach=op.relative_bias.size // op.num_heads // 2,
            states=states,
        )
        num_blocks = layer.num_heads * -(-num_queries // together)
        yield launch_of(kernel, shape.num_tiles, num_blocks, **fields)
        yield along_rows(_FINISH_ATTENTION, shape.num_rows, op.out.width, **fields)

    def _delta_rule(self, op: ops.DeltaRule) -> Launch:
        num_heads, size = op.rates.size, op.value_size
        kernel, offset = delta_rule_kernel(op.key_size), self._layout.offsets[op]
        fields = self._arguments(kernel, op, offset=offset, num_heads=num_heads, value_size=size)
        return launch_of(
            kernel, self._shape.num_spans, num_heads, -(-size // DELTA_THREADS), **fields
        )

    def _experts(self, op: ops.MixExperts) -> Iterator[Launch]:
        workspace, num_experts, width = self._workspace, len(op.ups), op.x.width
        ups, downs = cast(tuple[tuple[GpuMatrix, ...], ...], (op.ups, op.downs))
        num_choices, inner = self._num_rows * op.top_k, ups[0].outputs
        sizes = dict.fromkeys(("chosen", "weights", "places", "sources"), num_choices)
        sizes |= {"counts": num_experts, "expert_rows": 3 * num_experts}
        lists = {name: workspace.reserve(name, 4 * size) for name, size in sizes.items()}
        results = workspace.rows("results", num_choices, width)
        counts = {"num_rows": self._num_rows, "num_experts": num_experts, "width": width}
        fields = self._arguments(_CHOOSE_EXPERTS, op, results=results, **lists, **counts)
        yield launch_of(_CHOOSE_EXPERTS, self._num_rows, **fields)
        yield launch_of(_COUNT_EXPERT_ROWS, num_experts, **fields)
        yield launch_of(_GATHER_EXPERT_ROWS, num_experts, **fields)

        routing = Routing(lists["expert_rows"], min(num_experts, num_choices), lists["sources"])
        sums = workspace.rows("sums", num_choices, 2 * inner)
        activated = workspace.rows(("activated", inner), num_choices, inner)
        yield from self._matmuls.launches(sums, self._view(op.x), num_choices, ups, routing=routing)
        places = {"out": activated, "sums": sums, "width": inner}
        gating = self._arguments(_ACTIVATE, op, **places, gated=True, accumulate=False)
        yield along_rows(_ACTIVATE, num_choices, inner, **gating)
        routing = routing._replace(sources=0)
        yield from self._matmuls.launches(results, activated, num_choices, downs, routing=routing)
        yield along_rows(_ADD_EXPERTS, self._num_rows, width, **fields)


def _stacked_outputs(matrix: GpuMatrix) -> int:
    return matrix.outputs * (2 if matrix.gated else 1)

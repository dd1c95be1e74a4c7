"""What follows from a program's operations on any device: its limits on a batch, and its work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truetoken.kernels import operations as ops
from truetoken.kernels._native import BatchLimits, InputKind, KeysKind, SpanLimits
from truetoken.kernels.program import Program, Stage

_LOGITS_ROWS = 128  # that exist at a time


class StageNeeds(NamedTuple):
    """What a stage's operations ask of a span. The fields are those of a `SpanLimits`."""

    num_token_ids: int
    num_positions: int
    window: int  # the most positions that a windowed layer sees, or 0 if there is none
    num_hidden_states: int
    hidden_size: int
    reads_source: bool
    recurrent: bool
    given_width: int  # of the vectors that rows may be given as, or 0
    joins_given: bool


def batch_limits(program: Program, num_pages: Sequence[int]) -> BatchLimits:
    """The limits within which a batch reads and writes only the program's own memory."""
    vocab_size = program.output_layer.matrix.outputs if program.output_layer else 0
    encoder, decoder = (SpanLimits(*stage_needs(s)) for s in (program.encoder, program.decoder))
    return BatchLimits(encoder, decoder, vocab_size, list(num_pages))


def stage_needs(stage: Stage) -> StageNeeds:
    def table_rows(by_position: bool) -> int:
        embeds = (op for op in stage.operations if isinstance(op, ops.Embed))
        sizes = (op.table.outputs for op in embeds if op.by_position == by_position)
        return min(sizes, default=ops.MAX_SIZE)

    layers = (op.layer for op in stage.operations if isinstance(op, ops.StoreKv | ops.Attend))
    attends = [op for op in stage.operations if isinstance(op, ops.Attend)]
    reaches = (op.given_reach for op in attends if op.layer.window)
    places = (op for op in stage.operations if isinstance(op, ops.PlaceGiven))
    return StageNeeds(
        num_token_ids=table_rows(by_position=False),
        num_positions=table_rows(by_position=True),
        window=max((*(layer.window for layer in layers), *reaches), default=0),
        num_hidden_states=stage.num_hidden_states,
        hidden_size=stage.hidden_size,
        reads_source=any(op.keys is KeysKind.source for op in attends),
        recurrent=any(isinstance(op, ops.Convolve | ops.DeltaRule) for op in stage.operations),
        given_width=max((op.first_column + op.out.width for op in places), default=0),
        joins_given=any(op.joins_given for op in attends),
    )


@dataclass
class RowWork:
    """What one row of the decoder computes and reads."""

    products: Counter[int] = field(default_factory=Counter)  # multiply-adds, by the kind of input
    products_per_output: int = 0  # for a row of logits
    weight_bytes: int = 0  # with the output layer's
    expert_bytes: int = 0  # the part of `weight_bytes` that depends on the row
    all_expert_bytes: int = 0  # from which a row chooses that part
    # Attention's multiply-adds for each key, in the layers without a window and in those with one.
    products_per_key: int = 0
    products_per_window_key: int = 0

    def add_matrix(self, matrix: ops.Matrix, times: int = 1) -> None:
        self.weight_bytes += times * matrix.num_bytes
        self.products += Counter({kind: times * n for kind, n in enumerate(matrix.products)})


def row_work(program: Program) -> RowWork:
    work = RowWork()
    for op in program.decoder.operations:
        match op:
            case ops.Matmul():
                work.add_matrix(op.matrix)
            case ops.Attend() if op.layer.window:
                work.products_per_window_key += 2 * op.out.width
            case ops.Attend():
                work.products_per_key += 2 * op.out.width
            case ops.DeltaRule():
                work.products[InputKind.float.value] += 4 * op.key_size * op.out.width
            case ops.MixExperts():
                for matrix in (op.ups[0], op.downs[0]):
                    work.add_matrix(matrix, op.top_k)
                    work.expert_bytes += op.top_k * matrix.num_bytes
                    work.all_expert_bytes += len(op.ups) * matrix.num_bytes
    if output := program.output_layer:
        work.weight_bytes += output.matrix.num_bytes
        work.products_per_output = output.matrix.inputs * output.matrix.outputs
    return work


def part_products(stage: Stage, num_keys: int) -> list[int]:
    """One row's multiply-adds in each part: an attention, or all that lies between two of them."""
    products = [0]
    for op in stage.operations:
        if isinstance(op, ops.Attend):
            products += [2 * op.out.width * num_keys, 0]
        elif isinstance(op, ops.Matmul):
            products[-1] += sum(op.matrix.products)
    return products


def step_bytes(program: Program, num_rows: int) -> int:
    """About the working memory of a step: its buffers, the copies that matmuls make, and logits."""
    operations = (*program.encoder.operations, *program.decoder.operations)
    values = (value for op in operations for value in vars(op).values())
    buffers = {value.buffer for value in values if isinstance(value, ops.Buffer | ops.BufferPart)}
    experts = (op for op in operations if isinstance(op, ops.MixExperts))
    width = sum(buffer.width for buffer in buffers)
    width += max((op.top_k * (op.x.width + op.ups[0].outputs) for op in experts), default=0)
    vocab_size = program.output_layer.matrix.outputs if program.output_layer else 0
    return 4 * (2 * num_rows * width + min(num_rows, _LOGITS_ROWS) * vocab_size)

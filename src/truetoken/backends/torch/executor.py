"""What the two ways of keeping a model's state have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truetoken.batch import BLOCK_SIZE, Batch, Span


class Outcome(NamedTuple):
    """What a batch's queries are to be answered from."""

    hidden: Tensor  # [queries that are not lost, width], in their order
    lost: list[int]  # the indices of queries whose sequence failed, rising


class Executor(Protocol):
    """Runs the model's backbone. Call it in inference mode."""

    @property
    def paged(self) -> bool: ...

    @property
    def description(self) -> str:
        """How this executor runs the model, for the start-up log."""

    def measure_block(self) -> int:
        """The bytes of state that a block of positions stands for."""

    def allocate(self, num_blocks: int) -> None:
        """Makes room for `num_blocks` blocks, and drops all state."""

    def run(self, batch: Batch) -> Outcome: ...

    def forget(self, sequence: int) -> None: ...


def slots_of(blocks: Sequence[int], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    table = np.asarray(blocks, dtype=np.int64)
    slots: NDArray[np.int64] = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return slots


def positions_of(span: Span) -> NDArray[np.int64]:
    return np.arange(span.start, span.start + len(span.token_ids), dtype=np.int64)

"""The seam between the engine and a backend: one step's work, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from truetoken.types import Sampling, TokenScore

# Positions in a block of the cache. Position p of a sequence lives in the slot
# blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE.
BLOCK_SIZE = 16


class Copy(NamedTuple):
    """Gives block `target` the first `num_rows` positions of block `source`."""

    source: int
    target: int
    num_rows: int


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Its positions before `start` are already in `blocks`."""

    sequence: int  # unique for the life of the engine
    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    # Encoder-decoder models: where the encoded input is kept, and how many tokens it has.
    source_blocks: Sequence[int] = ()
    source_len: int = 0


class SampleSpec(NamedTuple):
    """How to choose a token. The outcome is a function of these fields and the logits."""

    sampling: Sampling
    seed: int
    choice: int
    position: int  # how many tokens have been generated
    history: Sequence[int] = ()  # the tokens that penalties count; the last `position` are output
    banned: Sequence[int] = ()
    mask: NDArray[np.int32] | None = None  # bit i of word w allows token 32 * w + i
    boosted: Sequence[int] = ()  # each of these logits x gains |x| * boost
    boost: float = 0.0
    processed: bool = False  # score the distribution that is sampled, not the model's own


class LogitsQuery(NamedTuple):
    """A question about the token that follows a slot: to score a given one, or to draw one."""

    slot: int
    token: int | SampleSpec
    num_top: int | None = None  # None: no score is wanted
    listed: Sequence[int] = ()


class LogitsResult(NamedTuple):
    """The answer to a readout. `fault` says why there is none."""

    token_id: int
    score: TokenScore | None
    fault: str | None = None


@dataclass
class Batch:
    """Done in the order of the fields, and the copies one after another."""

    copies: list[Copy] = field(default_factory=list)
    sources: list[Span] = field(default_factory=list)  # whole inputs for the encoder
    spans: list[Span] = field(default_factory=list)
    queries: list[LogitsQuery] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """What the engine must know of a model in order to schedule it."""

    vocab_size: int
    max_context: int  # the most that --max-model-len may ask for
    default_context: int
    block_bytes: int
    decoder_start_id: int | None = None  # set for encoder-decoder models alone
    # True: all state lives in blocks, final hidden states included. Any sequence may then read any
    # block, a readout may name a slot of an earlier step, and a position may be written again.
    # False: the backend keeps state by `Span.sequence`. A sequence's spans then follow on from 0,
    # its source comes with its first span, and readouts name slots of the same batch.
    paged: bool = True


class Backend(Protocol):
    @property
    def shape(self) -> ModelShape: ...

    @property
    def fingerprint(self) -> str:
        """Whatever of this backend's own may change the bits, such as `native-float32`."""

    def free_memory(self) -> int:
        """The bytes that the cache could take, now that the weights are loaded."""

    def allocate(self, *, num_blocks: int, max_rows: int) -> None:
        """Called once, before `run`. A batch has up to `max_rows` tokens in its spans."""

    def run(self, batch: Batch) -> list[LogitsResult]:
        """Returns one reading for each readout."""

    def forget(self, sequence: int) -> None:
        """The sequence has ended or was preempted. If it returns, it starts again from 0."""

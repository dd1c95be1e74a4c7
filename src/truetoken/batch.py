"""The interface between the engine and a backend: one step's work, and its results."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from truetoken.cards import PoolingCard
from truetoken.types import PlacedView, Sampling, TokenScore

# Positions in a block of the cache. Position p of a sequence lives in the slot
# blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE.
BLOCK_SIZE = 16
NO_BLOCK = -1  # in a block table, where the window has moved past a block
NO_TOKEN_LEFT = "the request's options leave no token to choose"  # a fault of the sampler's

PageBytes = NDArray[np.uint8]  # one page, as the CPU's kernels lay it out


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class CacheStore(IntEnum):
    """The parts of a backend's cache. Each is an array of equal pages, numbered from 0."""

    BLOCKS = 0  # keys and values of the layers that see every position, and final hidden states
    WINDOW_BLOCKS = 1  # keys and values of the layers with a sliding window
    STATES = 2  # what all the recurrent layers hold after some prefix


class Copy(NamedTuple):
    """Gives block `target` the first `num_rows` positions of block `source`."""

    source: int
    target: int
    num_rows: int


class GivenRows(NamedTuple):
    """Consecutive rows of a sequence that are given as vectors, such as an image's."""

    start: int  # the position of the first
    vectors: NDArray[np.float32]  # [rows, width]


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Its positions before `start` are already in `blocks`."""

    sequence: int  # unique for the life of the engine
    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    # Encoder-decoder models: where the encoded input is kept, and how many tokens it has.
    source_blocks: Sequence[int] = ()
    source_len: int = 0
    # Indexed like `blocks`. A block wholly below position start - window + 1 may be NO_BLOCK.
    window_blocks: Sequence[int] = ()
    # The recurrent state after `start` tokens; None at position 0. Other spans may read it too.
    state: int | None = None
    # Pairs (n, state), n rising from 1: save the state after the span's first n tokens there.
    # Nothing else is written. Only the last may name `state`, and no other span names any of them.
    saves: Sequence[tuple[int, int]] = ()
    # The backend fills `hidden_out` [layers, tokens, hidden size] with these rising layers' hidden
    # states. As in transformers, 0 is the embeddings, and `num_layers` follows the final norm.
    hidden_layers: Sequence[int] = ()
    hidden_out: NDArray[np.float32] | None = None
    adapter: object = None  # LoRA weights that this backend has packed
    second_text_at: int | None = None  # as in Pooled
    # In order. They may begin before the span and, unless they see each other, end after it.
    given: Sequence[GivenRows] = ()
    # [tokens, 3]: each token's rotary position on three axes. By default all are its own position.
    rotary_positions: NDArray[np.int32] | None = None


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
    """A question about the token that follows a slot: to score a given one, or to sample one."""

    slot: int
    token: int | SampleSpec
    num_top: int | None = None  # None: no score is wanted
    listed: Sequence[int] = ()
    entropy: bool = False
    temperature: float = 1.0  # divides the logits, where `token` is a given one
    distribution_out: NDArray[np.float32] | None = None  # to fill with every token's logprob


class LogitsResult(NamedTuple):
    """The answer to a query. `fault` says why there is none."""

    token_id: int
    score: TokenScore | None
    fault: str | None = None


@dataclass
class Batch:
    """One step's work. The backend does it in the order of the fields, copies one by one."""

    copies: list[Copy] = field(default_factory=list)
    window_copies: list[Copy] = field(default_factory=list)
    sources: list[Span] = field(default_factory=list)  # whole inputs for the encoder
    spans: list[Span] = field(default_factory=list)
    queries: list[LogitsQuery] = field(default_factory=list)
    # The backend adds the sequences that it could not compute, with the reason for each.
    failed: dict[int, str] = field(default_factory=dict)


class StepCost(NamedTuple):
    """Models a step's time: bound by reading weights up to a few rows, and then by arithmetic."""

    weight_bytes: int  # read by a step of one row; compares one model with another
    num_cheap_rows: int
    cheap_row: float  # what each of those rows adds, in steps of one row
    row: float  # what each further row adds

    def of(self, num_rows: int) -> float:
        """The time that a step of `num_rows` rows takes, relative to a step of one row."""
        num_cheap = min(num_rows, self.num_cheap_rows)
        return 1 + self.cheap_row * (num_cheap - 1) + self.row * (num_rows - num_cheap)


class Pooler(Protocol):
    """Makes one vector of a prompt's final hidden states."""

    @property
    def card(self) -> PoolingCard: ...

    def first_position(self, length: int, num_skipped: int) -> int:
        """The first position whose state is pooled. Earlier ones may come from the cache."""

    def pool(self, states: NDArray[np.float32], first: int) -> NDArray[np.float32]:
        """Pools `states`, which is [positions from `first` on, hidden size], into one vector."""


class Vision(Protocol):
    """Turns views of images into the vectors that are given for their rows."""

    @property
    def identity(self) -> str:
        """Names the tower and the processor's settings."""

    @property
    def has_grid_positions(self) -> bool:
        """Whether a view's rows take their rotary positions from their places in its grid."""

    def encode(self, view: PlacedView) -> Generator[bool, None, NDArray[np.float32]]:
        """Yields True after a part of the work, and False while it waits for another thread.

        A new call abandons the one before. Raises TruetokenError or MemoryError.
        """

    def rest(self) -> None:
        """Frees the working memory."""


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """What the engine must know of a model in order to schedule it."""

    vocab_size: int
    max_context: int  # the most that --max-model-len may ask for
    default_context: int
    hidden_size: int = 0
    num_layers: int = 0  # 0 if the backend cannot give hidden states
    # The size of a page in each store. 0: the model does not use that store.
    block_bytes: int
    window_block_bytes: int = 0
    state_bytes: int = 0
    window: int = 0  # the most positions that a windowed layer sees, its own included
    decoder_start_id: int | None = None  # set for encoder-decoder models alone
    # True: all state lives in the stores, final hidden states included. Any sequence may then read
    # any page, a query may name a slot of an earlier step, and a position may be written again.
    # False: the backend keeps state by `Span.sequence`. A sequence's spans then follow on from 0,
    # its source comes with its first span, and queries name slots of the same batch.
    paged: bool = True
    # An encoder's tokens attend both ways, so a prompt is one span, and nothing is paged.
    is_encoder: bool = False
    generates: bool = True  # the logits predict the next token
    fills_masks: bool = False  # the logits predict the token at the queried slot itself
    pooler: Pooler | None = None
    vision: Vision | None = None
    # The most rows of a view, if they see each other. No span may end among such rows.
    joined_rows: int = 0
    # A row's bits do not depend on the other rows of its batch. Speculation needs both of these.
    batch_invariant: bool = False
    step_cost: StepCost | None = None
    discards: bool = True  # `Backend.discard` frees memory, so other models may share its budget

    @property
    def page_bytes(self) -> tuple[int, int, int]:
        """The size of a page in each CacheStore."""
        return self.block_bytes, self.window_block_bytes, self.state_bytes


class Backend(Protocol):
    @property
    def shape(self) -> ModelShape: ...

    @property
    def fingerprint(self) -> str:
        """Names the backend's settings that may change the bits, as in `native-float32`."""

    def free_memory(self) -> int:
        """The bytes that the cache could take, now that the weights are loaded."""

    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None:
        """Sets up the cache, once, before `run`. A batch's spans have up to `max_rows` tokens.

        `num_pages` is indexed by CacheStore. Each store alone could fill the cache's budget, so a
        page must take memory only from when it is written until it is discarded.
        """

    def run(self, batch: Batch) -> list[LogitsResult]:
        """Returns one result for each query."""

    def discard(self, store: CacheStore, pages: Sequence[int]) -> None:
        """Gives these pages' memory back to the system, where the device allows it."""

    def forget(self, sequence: int) -> None:
        """Drops the state of a sequence that ended or was preempted. It would restart from 0."""


class PageAccess(Protocol):
    """Copies a backend's pages out and in, in a layout that is the same on every device.

    Any thread may call it while a batch runs, for a page that the batch does not name. A page that
    the batch goes on filling may be read too, and then has its earlier rows right.
    """

    @property
    def saved_page_bytes(self) -> Sequence[int]:
        """The size of a page in that layout, by CacheStore."""

    def read_page(self, store: CacheStore, page: int, out: PageBytes) -> None: ...

    def write_page(self, store: CacheStore, page: int, data: PageBytes) -> None: ...

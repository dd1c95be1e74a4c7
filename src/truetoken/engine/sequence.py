"""A request while it runs."""

from functools import cached_property

from truetoken.batch import ModelShape
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.images import SequenceImages
from truetoken.engine.prompt_outputs import PromptOutputs
from truetoken.engine.sampling import SamplingState
from truetoken.text.transcript import Transcript
from truetoken.types import Request


class SequenceState:
    """A running request: its tokens, transcript, sampling state and cache tables.

    The block table lags behind `tokens`, and steps close the gap. Preemption takes only the tables,
    so everything that the caller can observe survives it.
    """

    def __init__(
        self,
        number: int,
        request: Request,
        transcript: Transcript,
        sampling_state: SamplingState,
        shape: ModelShape,
        submitted_at: float,
        adapter: object = None,
    ) -> None:
        self.number = number
        self.request = request
        self.adapter = adapter  # the backend's weights for `request.adapter`
        self.transcript = transcript
        self.sampling_state = sampling_state
        self._source: tuple[int, ...] = ()
        self._prompt = request.prompt_ids
        if shape.decoder_start_id is not None:
            self._source, self._prompt = self._prompt, (shape.decoder_start_id, *request.target_ids)
        self.prompt_len = len(self._prompt)
        # How many rows its encoder takes in one step; 0 for a decoder-only model.
        self.num_encoded = self.prompt_len if shape.is_encoder else len(self._source)
        self.is_one_span = shape.is_encoder
        self.cache_key = (request.cache_salt, request.adapter, self._source)
        self.images = SequenceImages(request, shape) if request.views else None
        # None once the prompt has been prefilled and reported.
        self.outputs: PromptOutputs | None = PromptOutputs(request, shape, self.prompt_len)

        self.block_table: BlockTable | None = None  # set while it runs
        self.source_table: BlockTable | None = None
        self.is_started = False  # it has its tables, and waits for no disk
        self.cached_tokens: int | None = None  # set when it first starts
        self.disk_tokens = 0  # those of them that were read from the disk
        self.submitted_at = self.admitted_at = self.prefilled_at = submitted_at  # time.monotonic()
        # While it waits: who is computing a prefix that it shares, and that prefix's length.
        self.leader: tuple[SequenceState, int] | None = None

    # These three are copied late, since thousands of waiting sequences may share one prompt.
    @cached_property
    def tokens(self) -> list[int]:
        """The decoder's prompt, then the output so far."""
        return list(self._prompt)

    @cached_property
    def cache_tokens(self) -> list[int]:
        """As `tokens`, but the rows of an image are known by its pixels."""
        return self.images.cache_tokens() if self.images else self.tokens

    @cached_property
    def source(self) -> list[int]:
        """The encoder's input."""
        return list(self._source)

    def append(self, token_id: int) -> None:
        if self.images:
            self.cache_tokens.append(token_id)
        self.tokens.append(token_id)

    @property
    def table(self) -> BlockTable:
        assert self.block_table is not None
        return self.block_table

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]

    @property
    def prefill_done(self) -> bool:
        return self.outputs is None

    @property
    def num_needed(self) -> int:
        """The positions that must be computed before the next token, or the end."""
        if self.transcript.limit or self.outputs is None:
            return len(self.tokens)
        return self.outputs.num_needed

    @property
    def num_reusable(self) -> int:
        """The positions that may come from the cache, which keeps no layer's hidden states."""
        return min(self.num_needed, self.outputs.next_hidden) if self.outputs else self.num_needed

    @property
    def decoding(self) -> bool:
        """Whether the prefill is done, and only the last sampled token is left to compute."""
        is_caught_up = self.is_started and self.table.num_computed == len(self.tokens) - 1
        return self.outputs is None and is_caught_up

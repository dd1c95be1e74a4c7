"""A request while it runs."""

from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.sampling import SamplingState
from truetoken.text.transcript import Transcript
from truetoken.types import Request, TokenScore


class SequenceState:
    """Its block table is some tokens behind `tokens`, and steps close the gap.

    Preemption takes the tables alone. Everything that the caller can observe survives it.
    """

    def __init__(
        self,
        number: int,
        request: Request,
        transcript: Transcript,
        sampling_state: SamplingState,
        decoder_start_id: int | None,
        submitted_at: float,
    ) -> None:
        self.number = number
        self.request = request
        self.transcript = transcript
        self.sampling_state = sampling_state
        self.source: list[int] = []  # the encoder's input
        self.tokens = list(request.prompt_ids)  # the decoder's, then the output so far
        if decoder_start_id is not None:
            self.source, self.tokens = self.tokens, [decoder_start_id, *request.target_ids]
        self.prompt_len = len(self.tokens)
        self.cache_key = (request.cache_salt, tuple(self.source))

        self.scores: list[TokenScore | None] = []  # of the prompt's tokens
        self.num_scored = self.prompt_len  # positions below it need no score, or have one coming
        if request.logprobs.prompt is not None:
            self.scores = [None] * self.prompt_len
            start = request.logprobs.prompt_start + bool(self.source)
            self.num_scored = min(max(1, start), self.prompt_len)

        self.block_table: BlockTable | None = None  # set while it runs
        self.source_table: BlockTable | None = None
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.opened = False  # its prompt has been prefilled and reported
        self.submitted_at = self.admitted_at = self.opened_at = submitted_at  # time.monotonic()
        # While it waits: who is computing a prefix that it shares, and that prefix's length.
        self.leader: tuple[SequenceState, int] | None = None

    @property
    def table(self) -> BlockTable:
        assert self.block_table is not None
        return self.block_table

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]

    @property
    def num_needed(self) -> int:
        """The positions that must be computed. Nothing follows a prompt that is only scored."""
        if self.transcript.limit:
            return len(self.tokens)
        return self.prompt_len - 1 if self.num_scored < self.prompt_len else 0

    @property
    def decoding(self) -> bool:
        """It needs one row, for the token that it sampled last."""
        return self.opened and self.table.num_computed == len(self.tokens) - 1

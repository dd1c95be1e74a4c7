"""What a request wants to know about its prompt, filled in as the prompt is prefilled."""

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import LogitsQuery, ModelShape, Span
from truetoken.types import Delta, Request, TokenScore


class PromptOutputs:
    """Positions count the decoder's tokens. Each kind of output has its own next position."""

    def __init__(self, request: Request, shape: ModelShape, length: int) -> None:
        self._logprobs, self._layers = request.logprobs, request.hidden_layers
        self._length = length
        self._num_hidden_scores = int(shape.decoder_start_id is not None)  # the start token's
        self.scores: dict[int, TokenScore] = {}
        self.next_score = self.next_distribution = self.next_hidden = length
        if request.logprobs.prompt is not None:
            start = request.logprobs.prompt_start + self._num_hidden_scores
            self.next_score = min(max(1, start), length)
        self._distributions = self._hidden_states = None
        if (first := request.logprobs.distributions_from) is not None:
            self.next_distribution = first
            self._distributions = np.empty((length - first, shape.vocab_size), np.float32)
        if self._layers:
            self.next_hidden = 0
            size = (len(self._layers), length, shape.hidden_size)
            self._hidden_states = np.empty(size, np.float32)
        # The positions that must be computed. A score needs only those before its token.
        self.num_needed = length - 1 if self.next_score < length else 0
        if self._layers or first is not None:
            self.num_needed = length

    @property
    def is_complete(self) -> bool:
        return self.next_score == self.next_distribution == self.next_hidden == self._length

    def score_query(self, slot: int, token: int) -> LogitsQuery:
        wanted = self._logprobs
        return LogitsQuery(
            slot, token, wanted.prompt, wanted.token_ids, wanted.entropy, wanted.temperature
        )

    def distribution_query(self, slot: int) -> LogitsQuery:
        """For the next position that needs one."""
        assert self._distributions is not None
        row = self._distributions[self.next_distribution - self._length]
        self.next_distribution += 1
        return LogitsQuery(slot, 0, temperature=self._logprobs.temperature, distribution_out=row)

    @property
    def shares_scores(self) -> bool:
        return self._logprobs.temperature == 1

    def from_cached(self, known: TokenScore | None) -> TokenScore | None:
        """The part of a cached score that the request wants. None if it lacks some of that."""
        wanted, num_top = self._logprobs, self._logprobs.prompt or 0
        if known is None or not self.shares_scores or len(known.top) < num_top:
            return None
        listed = known.listed if wanted.token_ids else ()
        entropy = known.entropy if wanted.entropy else None
        if tuple(a.id for a in listed) != wanted.token_ids or (wanted.entropy and entropy is None):
            return None
        return TokenScore(known.logprob, known.rank, known.top[:num_top], listed, entropy)

    def with_hidden_out(self, span: Span) -> Span:
        if self._hidden_states is None:
            return span
        size = (len(self._layers), len(span.token_ids), self._hidden_states.shape[2])
        return span._replace(hidden_layers=self._layers, hidden_out=np.empty(size, np.float32))

    def keep_hidden(self, start: int, states: NDArray[np.float32]) -> None:
        assert self._hidden_states is not None
        self.next_hidden = start + states.shape[1]
        self._hidden_states[:, start : self.next_hidden] = states

    def add_to(self, delta: Delta) -> Delta:
        positions = range(self._num_hidden_scores, self._length)
        return delta._replace(
            prompt_scores=()
            if self._logprobs.prompt is None
            else tuple(map(self.scores.get, positions)),
            distributions=self._distributions,
            hidden_states=self._hidden_states,
        )

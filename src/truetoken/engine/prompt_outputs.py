"""What a request wants to know about its prompt, filled in as the prompt is prefilled."""

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import LogitsQuery, ModelShape, Span
from truetoken.types import Delta, Request, TokenScore


class PromptOutputs:
    """Collects a prompt's scores, distributions and hidden states over its prefill steps.

    Positions count the decoder's tokens. Each kind of output has its own next position.
    """

    def __init__(self, request: Request, shape: ModelShape, length: int) -> None:
        self._logprobs, self._layers = request.logprobs, request.hidden_layers
        self._length = length
        self._pooler, self._first_hidden = None, 0
        if request.pooled is not None and shape.pooler is not None:
            self._pooler, self._layers = shape.pooler, (shape.num_layers,)
            self._first_hidden = shape.pooler.first_position(length, request.pooled.num_skipped)
        self._num_hidden_scores = int(shape.decoder_start_id is not None)  # the start token's
        self.scores: dict[int, TokenScore] = {}
        self.masked_scores: tuple[TokenScore | None, ...] = ()  # for `Request.masked`
        self.next_score = self.next_distribution = self.next_hidden = length
        if request.logprobs.prompt is not None and not request.masked:
            start = request.logprobs.prompt_start + self._num_hidden_scores
            self.next_score = min(max(1, start), length)
        self._distributions: NDArray[np.float32] | None = None
        self._hidden_size = shape.hidden_size
        self._hidden_states: NDArray[np.float32] | None = None  # made late: thousands may wait
        if (first := request.logprobs.distributions_from) is not None:
            self.next_distribution = first
            self._distributions = np.empty((length - first, shape.vocab_size), np.float32)
        if self._layers:
            self.next_hidden = self._first_hidden
        # The positions that must be computed. A score needs only those before its token.
        self.num_needed = length - 1 if self.next_score < length else 0
        if self._layers or first is not None or request.masked:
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
        """The query for the next position whose distribution is wanted."""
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
        if not self._layers or span.start + len(span.token_ids) <= self._first_hidden:
            return span
        size = (len(self._layers), len(span.token_ids), self._hidden_size)
        return span._replace(hidden_layers=self._layers, hidden_out=np.empty(size, np.float32))

    def keep_hidden(self, start: int, states: NDArray[np.float32]) -> None:
        first, end = self._first_hidden, start + states.shape[1]
        if self._hidden_states is None:
            size = (len(self._layers), self._length - first, self._hidden_size)
            self._hidden_states = np.empty(size, np.float32)
        kept = max(start, first)
        self._hidden_states[:, kept - first : end - first] = states[:, kept - start :]
        self.next_hidden = end

    def add_to(self, delta: Delta) -> Delta:
        scores = self.masked_scores
        if self._logprobs.prompt is not None and not scores:
            scores = tuple(map(self.scores.get, range(self._num_hidden_scores, self._length)))
        states, pooled = self._hidden_states, None
        if self._pooler is not None and states is not None:
            pooled = self._pooler.pool(states[0], self._first_hidden)
            states = None
        return delta._replace(
            prompt_scores=scores,
            distributions=self._distributions,
            hidden_states=states,
            pooled=pooled,
        )

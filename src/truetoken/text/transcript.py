"""One sequence's output: its text, its tokens' offsets, and why it ends."""

from collections import deque

from truetoken.text.answer_stops import AnswerStops
from truetoken.text.stops import Stops
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Delta, Finish, OutputToken, Request, TokenScore


class Transcript:
    """Turns sampled ids into deltas that add up to the whole reply.

    Text is given out once no stop string can claim it, and a token once its offset is final.
    Offsets count characters of the generated text, from 0.
    """

    def __init__(
        self, request: Request, tokenizer: Tokenizer, *, eos_ids: frozenset[int], context_len: int
    ) -> None:
        stopping = request.stopping
        room = max(context_len - len(request.prompt_ids), 0)
        if stopping.max_tokens is not None and stopping.max_tokens <= room:
            self.limit, self._finish_at_limit = stopping.max_tokens, Finish.MAX_TOKENS
        else:
            self.limit, self._finish_at_limit = room, Finish.TOKEN_LIMIT
        self._min_tokens = stopping.min_tokens
        self._eos_ids = frozenset() if stopping.ignore_eos else eos_ids
        self._stop_ids = stopping.id_set
        self._keep_ending = stopping.include_in_output
        self._hidden_ids = tokenizer.special_ids if request.skip_special_tokens else frozenset()
        self._marker_ids = request.marker_ids
        self._token_bytes = tokenizer.token_bytes
        self._detokenizer = tokenizer.detokenizer(starts_text=request.starts_text)
        self._stops = (
            AnswerStops(stopping.strings, request.reasoning, keep_match=self._keep_ending)
            if stopping.strings and request.reasoning
            else Stops(stopping.strings, keep_match=self._keep_ending)
        )
        self._num_tokens = 0
        self._num_chars = 0  # given out so far
        self._held: deque[OutputToken] = deque()  # they start in text that a stop may yet cut off

    def open(self, prompt_scores: tuple[TokenScore | None, ...], cached_tokens: int) -> Delta:
        """The first delta, after the prefill. It is also the last if `limit` is 0."""
        finish = None if self.limit else self._finish_at_limit
        return Delta(prompt_scores=prompt_scores, cached_tokens=cached_tokens, finish=finish)

    def push(self, token_id: int, score: TokenScore | None) -> Delta:
        """Takes the next sampled token. Nothing may follow a delta that has a finish."""
        may_stop = self._num_tokens >= self._min_tokens
        self._num_tokens += 1
        data = self._token_bytes(token_id)
        is_hidden = token_id in self._hidden_ids and token_id not in self._marker_ids
        shown = b"" if is_hidden else data
        if may_stop and (token_id in self._eos_ids or token_id in self._stop_ids):
            return self._end_with(token_id, data, shown if self._keep_ending else b"", score)

        text, offset = self._detokenizer.push(shown)
        is_last = self._num_tokens >= self.limit
        if is_last:
            text += self._detokenizer.flush()
        hidden = data.decode(errors="replace") if is_hidden else ""
        text, stop = self._stops.push(text, hidden, may_match=may_stop)
        held = self._held
        held.append(OutputToken(token_id, data, offset, score))
        if stop is not None:
            return self._close(text, Finish.STOP_SEQUENCE, stop)
        if is_last:
            return self._close(text + self._stops.flush(), self._finish_at_limit)

        self._num_chars += len(text)
        settled = []
        while held and held[0].offset <= self._num_chars:
            settled.append(held.popleft())
        return Delta(text, tuple(settled))

    def end(self, finish: Finish, error: str | None = None) -> Delta:
        """Ends the sequence from outside, and gives out whatever was held back."""
        text = self._stops.flush() + self._detokenizer.flush()
        return self._close(text, finish)._replace(error=error)

    def _end_with(
        self, token_id: int, data: bytes, shown: bytes, score: TokenScore | None
    ) -> Delta:
        """Ends on an EOS or stop id, of whose bytes `shown` go into the text."""
        text, offset = self._detokenizer.push(shown)
        text = self._stops.flush() + text + self._detokenizer.flush()
        offset = offset if shown else self._detokenizer.num_chars
        self._held.append(OutputToken(token_id, data, offset, score))
        if token_id in self._eos_ids:
            return self._close(text, Finish.EOS_TOKEN)
        return self._close(text, Finish.STOP_SEQUENCE, token_id)

    def _close(self, text: str, finish: Finish, stop_reason: str | int | None = None) -> Delta:
        self._num_chars += len(text)
        tokens = tuple(t._replace(offset=min(t.offset, self._num_chars)) for t in self._held)
        self._held.clear()
        return Delta(text, tokens, finish=finish, stop_reason=stop_reason)

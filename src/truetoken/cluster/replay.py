"""Joins several attempts at a request into one reply, provided that they agree."""

from array import array
from dataclasses import replace

from truetoken.types import Delta, Finish, Request

_DIVERGED = "a replica was lost, and the reply came out differently on another; send it again"


class Delivered:
    """What a sequence has delivered. A new attempt must repeat all of it before it adds any.

    Attempts cut the same reply into different deltas, so they are compared by their sums.
    """

    def __init__(self, request: Request, submitted_at: float) -> None:
        self.request = request
        self.num_attempts = 0
        seconds = request.stopping.max_time_s
        self._deadline = None if seconds is None else submitted_at + seconds
        # Hashes stand in for scores, which can be a hundred times the size of the text.
        self._prompt_hash: int | None = None  # set by the first delta
        self._token_hashes = array("q")
        self._pieces: list[str] = []
        # What this attempt has yet to repeat.
        self._must_repeat_prompt = False
        self._tokens_to_repeat = 0
        self._text_to_repeat = ""

    def is_overdue(self, now: float) -> bool:
        return self._deadline is not None and self._deadline <= now

    def attempt(self, now: float) -> Request:
        """The same request from its start, with the time that it has left."""
        self.num_attempts += 1
        self._must_repeat_prompt = self._prompt_hash is not None
        self._tokens_to_repeat = len(self._token_hashes)
        self._text_to_repeat = "".join(self._pieces)
        if self._deadline is None:
            return self.request
        stopping = replace(self.request.stopping, max_time_s=max(self._deadline - now, 0.0))
        return replace(self.request, stopping=stopping)

    def accept(self, delta: Delta) -> Delta | None:
        """The part of an attempt's next delta that is new, if any."""
        new = self._drop_repeated(delta) if self._is_behind else delta
        if new is not None:
            if self._prompt_hash is None:
                self._prompt_hash = hash(new.prompt_scores)
            self._token_hashes.extend(map(hash, new.tokens))
            self._pieces.append(new.text)
        return new

    @property
    def _is_behind(self) -> bool:
        return bool(self._must_repeat_prompt or self._tokens_to_repeat or self._text_to_repeat)

    def _drop_repeated(self, delta: Delta) -> Delta | None:
        tokens, text = (
            delta.tokens[: self._tokens_to_repeat],
            delta.text[: len(self._text_to_repeat)],
        )
        first = len(self._token_hashes) - self._tokens_to_repeat
        agrees = (
            (not self._must_repeat_prompt or hash(delta.prompt_scores) == self._prompt_hash)
            and array("q", map(hash, tokens)) == self._token_hashes[first : first + len(tokens)]
            and self._text_to_repeat.startswith(text)
        )
        self._must_repeat_prompt = False
        self._tokens_to_repeat -= len(tokens)
        self._text_to_repeat = self._text_to_repeat[len(text) :]
        rest = delta._replace(
            text=delta.text[len(text) :],
            tokens=delta.tokens[len(tokens) :],
            prompt_scores=(),
            cached_tokens=0,
            disk_tokens=0,
        )
        has_more = bool(rest.text or rest.tokens or rest.finish)
        if agrees and not has_more:
            return None
        if agrees and not self._is_behind:
            return rest
        if delta.finish in (Finish.TIME_LIMIT, Finish.CANCELLED, Finish.ERROR):
            # Cut off from outside before it caught up. What was delivered stands.
            return rest._replace(text="", tokens=())
        return Delta(finish=Finish.ERROR, error=_DIVERGED)

"""A running call: its choices as they grow, their sum, and what they cost."""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from math import fsum
from typing import Literal, NamedTuple

from truetoken.chat.parts import CallPart, ReasoningPart, ReplyPart, TextPart
from truetoken.chat.reply import ReplyReader
from truetoken.errors import GenerationError, InvalidRequestError
from truetoken.service.preparation import PreparedCall
from truetoken.service.prompts import Prompt
from truetoken.types import Delta, Finish, Generation, OutputToken, TokenScore, add_deltas


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A call's token counts. Each prompt counts once, and every candidate's output counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Choice(NamedTuple):
    """A whole choice, or the part of it that is new in a stream."""

    number: int  # prompt * n + choice
    prompt: Prompt
    seed: int
    is_first: bool  # this part opens the choice, and so holds the echo and the prompt's scores
    text: str  # as the model wrote it, with its tags
    parts: tuple[ReplyPart, ...]  # the same text, read as a chat's reply
    tokens: tuple[OutputToken, ...]  # offsets count in the whole text, echo included
    prompt_scores: tuple[TokenScore | None, ...]
    finish: Finish | None
    stop_reason: str | int | None
    reasoning_tokens: int  # so far, tags included; they are the choice's first tokens
    has_whole_calls: bool  # so far the reply has a tool call, and none that is unfinished

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, ReasoningPart))

    @property
    def tool_calls(self) -> list[CallPart]:
        return [part for part in self.parts if isinstance(part, CallPart)]

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        """OpenAI's coarser name for the cause. Raises GenerationError if it has none."""
        reason = self.finish and self.finish.reason
        if reason == "abort" or reason == "error":
            raise GenerationError("the request was cancelled")
        return "tool_calls" if reason == "stop" and self.has_whole_calls else reason

    def prompt_tokens(self) -> list[OutputToken]:
        """The prompt's tokens and scores, in a first part with echo or prompt logprobs."""
        if not self.is_first:
            return []
        prompt, scores = self.prompt, self.prompt_scores or repeat(None)
        return list(map(OutputToken, prompt.ids, prompt.token_bytes, prompt.offsets, scores))


class Call:
    """A running call. Read it once, by `async for` or `whole`, and `cancel` it to stop early."""

    def __init__(self, prepared: PreparedCall, generation: Generation) -> None:
        self.prepared = prepared
        self._generation = generation
        self._num_generated = 0
        self._cached_tokens: dict[int, int] = {}  # by request, from its first delta
        self._readers: dict[int, ReplyReader] = {}  # by choice, where a reply is not plain text

    async def __aiter__(self) -> AsyncIterator[list[Choice]]:
        """Yields what is new since the last read. Raises GenerationError on a fault of ours."""
        if self.prepared.best_of > self.prepared.n:
            yield await self.whole()
            return
        opened: set[int] = set()
        try:
            async for changed in self._generation:
                self._count(changed)
                yield [self._choice(i, i, changed[i], i not in opened) for i in sorted(changed)]
                opened.update(changed)
        finally:
            self.cancel()

    async def whole(self) -> list[Choice]:
        """Every choice, in order. Under `best_of`, each prompt's best come first."""
        sums = await self.summed_deltas()
        return [self._choice(k, i, sums[i], True) for k, i in enumerate(self._winners(sums))]

    async def summed_deltas(self) -> list[Delta]:
        """Waits for the call to end, and gives the sum of each request's deltas."""
        deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        try:
            async for changed in self._generation:
                self._count(changed)
                for index, delta in changed.items():
                    deltas[index].append(delta)
        finally:
            self.cancel()
        return [add_deltas(deltas[index]) for index in range(len(self.prepared.requests))]

    def empty_choices(self) -> list[Choice]:
        """An empty first part for each choice, with which a stream can open at once."""
        prepared = self.prepared
        return [
            Choice(
                number=number,
                prompt=prepared.prompts[number // prepared.best_of],
                seed=request.seed,
                is_first=True,
                text="",
                parts=(),
                tokens=(),
                prompt_scores=(),
                finish=None,
                stop_reason=None,
                reasoning_tokens=0,
                has_whole_calls=False,
            )
            for number, request in enumerate(prepared.requests)
        ]

    def cancel(self) -> None:
        """Frees whatever still runs. Those choices finish as CANCELLED."""
        self._generation.cancel()

    @property
    def usage(self) -> Usage:
        """The token counts so far. They are final once the call has been read to its end."""
        # A prompt's candidates share its work, so it was cached as far as it was for all of them.
        cached: dict[int, int] = {}
        for index, count in self._cached_tokens.items():
            position = index // self.prepared.best_of
            cached[position] = min(count, cached.get(position, count))
        return Usage(
            prompt_tokens=sum(len(prompt.ids) for prompt in self.prepared.prompts),
            completion_tokens=self._num_generated,
            cached_tokens=sum(cached.values()),
        )

    def _count(self, changed: dict[int, Delta]) -> None:
        for index, delta in changed.items():
            if delta.is_callers_error:
                raise InvalidRequestError(str(delta.error))
            if delta.finish is Finish.ERROR:
                raise GenerationError(delta.error or "generation failed")
            self._cached_tokens.setdefault(index, delta.cached_tokens)
            self._num_generated += len(delta.tokens)

    def _winners(self, sums: Sequence[Delta]) -> Sequence[int]:
        n, best_of = self.prepared.n, self.prepared.best_of
        if best_of == n:
            return range(len(sums))
        winners = []
        for start in range(0, len(sums), best_of):
            ranked = sorted(range(start, start + best_of), key=lambda i: -_mean_logprob(sums[i]))
            winners += ranked[:n]
        return winners

    def _choice(self, number: int, index: int, delta: Delta, is_first: bool) -> Choice:
        prompt = self.prepared.prompts[index // self.prepared.best_of]
        text, tokens = delta.text, delta.tokens
        if self.prepared.options.echo:
            shift = len(prompt.text)
            text = prompt.text + text if is_first else text
            tokens = tuple(OutputToken(t.id, t.bytes, t.offset + shift, t.score) for t in tokens)
        seed, form = self.prepared.requests[index].seed, prompt.reply_format
        if is_first and (form.reasoning or form.calls):
            self._readers[number] = ReplyReader(form, partial(_call_id, seed, number, prompt))
        parts: tuple[ReplyPart, ...] = (TextPart(text),) if text else ()
        if reader := self._readers.get(number):
            parts = reader.push(delta.text, delta.tokens, delta.finish)
        return Choice(
            number=number,
            prompt=prompt,
            seed=seed,
            is_first=is_first,
            text=text,
            parts=parts,
            tokens=tokens,
            prompt_scores=delta.prompt_scores,
            finish=delta.finish,
            stop_reason=delta.stop_reason,
            reasoning_tokens=reader.reasoning_tokens if reader else 0,
            has_whole_calls=reader is not None and reader.has_whole_calls,
        )


def _call_id(seed: int, choice: int, prompt: Prompt, number: int) -> str:
    """A tool call's id: the same when a seeded request is repeated, and new in each turn."""
    origin = (seed, choice, number, prompt.digest)
    return f"call_{hashlib.sha256(repr(origin).encode()).hexdigest()[:24]}"


def _mean_logprob(delta: Delta) -> float:
    logprobs = [token.score.logprob for token in delta.tokens if token.score]
    return fsum(logprobs) / len(logprobs) if logprobs else float("-inf")

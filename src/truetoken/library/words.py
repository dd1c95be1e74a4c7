"""Scores by word. A word is what stands between whitespace, with its punctuation."""

import json
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.errors import InvalidRequestError
from truetoken.library import notebook
from truetoken.library.arguments import ScoringRules, start_ids
from truetoken.library.batches import naming_item, run_in_order
from truetoken.library.progress import Progress
from truetoken.library.results import Token, finite, score_of, shortened
from truetoken.library.rolling import Rolling, distribution_blocks
from truetoken.service import Service, TokenizedContinuations, checks
from truetoken.service.continuations import Ids

_SEQUENCES_OF_A_TEXT = 32  # keeps few blocks of distributions in memory at once


@dataclass(frozen=True, slots=True, repr=False)
class Word:
    text: str
    start: int
    end: int
    """`text` is the scored text's `[start:end]`."""
    logprob: float
    tokens: tuple[Token, ...]
    """With the whitespace before the word."""

    @property
    def surprisal(self) -> float:
        """In bits."""
        return -self.logprob / math.log(2)

    def to_dict(self) -> dict[str, Any]:
        numbers = {"logprob": finite(self.logprob), "surprisal": finite(self.surprisal)}
        tokens = [token.to_dict() for token in self.tokens]
        return {
            "text": self.text,
            "start": self.start,
            "end": self.end,
            **numbers,
            "tokens": tokens,
        }

    def __repr__(self) -> str:
        return f"Word({self.text!r}, {self.start}:{self.end}, logprob={self.logprob:.4f})"


@dataclass(frozen=True, slots=True, repr=False)
class WordScores:
    """A text's words, which iterating over it gives."""

    text: str
    words: tuple[Word, ...]

    @property
    def logprob(self) -> float:
        return math.fsum(word.logprob for word in self.words)

    def to_dict(self) -> dict[str, Any]:
        words = [word.to_dict() for word in self.words]
        return {"text": self.text, "logprob": finite(self.logprob), "words": words}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One for each word. Its entropy is that before its first token."""
        return [
            {"position": position, "word": word.text, "start": word.start, "end": word.end}
            | {"logprob": word.logprob, "surprisal": word.surprisal, "tokens": len(word.tokens)}
            | ({} if word.tokens[0].entropy is None else {"entropy": word.tokens[0].entropy})
            for position, word in enumerate(self.words)
        ]

    def __iter__(self) -> Iterator[Word]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"WordScores({shortened(self.text)}, logprob={self.logprob:.4f}, words={len(self)})"

    def _repr_html_(self) -> str:
        pieces, end = [], 0
        for word in self.words:
            pieces += [
                (self.text[end : word.start], 0.0, ""),
                (word.text, word.logprob, repr(word)),
            ]
            end = word.end
        return notebook.tinted(pieces, f"logprob {self.logprob:.4f} · {len(self)} words")


class _Text(NamedTuple):
    text: str
    ids: Ids
    offsets: Sequence[int]


class WordScorer:
    """Serves one call."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @cached_property
    def _boundary(self) -> NDArray[np.bool_]:
        """For each token, whether it starts with whitespace."""
        texts = map(self._service.tokenizer.token_bytes, range(self._service.card.vocab_size))
        return np.array([text[:1].isspace() for text in texts])

    @cached_property
    def _events(self) -> NDArray[np.float64]:
        """[2, vocabulary]: whitespace or the end comes next; anything but whitespace does."""
        events = np.array([self._boundary, ~self._boundary], np.float64)
        events[:, list(self._service.card.eos_ids)] = 1
        return events

    async def score_all(
        self, texts: Sequence[str], rules: ScoringRules, corrects: bool, progress: Progress
    ) -> list[WordScores]:
        service, call_id = self._service, secrets.token_hex(16)
        if service.card.is_encoder_decoder:
            raise InvalidRequestError("score_words needs a decoder-only model")
        rolling = Rolling.of(service.card, rules.window, rules.stride)
        start = await start_ids(service, rules.start_token)
        service.check_scoring(TokenizedContinuations(start, (start,)), rules.options)

        async def score(text: _Text) -> list[WordScores]:
            result = await rolling.score(service, start, text.ids, call_id, rules.options)
            tokens = score_of(text.text, result, service.tokenizer).tokens
            bounds = _word_bounds(tokens)
            words = [_word(text, tokens, *pair) for pair in bounds]
            if corrects and words:
                masses = await self._masses(rolling, start, text.ids, rules.options.temperature)
                words = [
                    replace(word, logprob=word.logprob + self._shift(masses, text.ids, *pair))
                    for word, pair in zip(words, bounds, strict=True)
                ]
            progress.advance(1)
            return [WordScores(text.text, tuple(words))]

        jobs = []
        for index, text in enumerate(texts):
            with naming_item(index, len(texts)):
                encode = partial(self._encode, text)
                jobs.append(partial(score, await service.workers.run(len(text), encode)))
        return await run_in_order(jobs, _SEQUENCES_OF_A_TEXT)

    def _encode(self, text: str) -> _Text:
        tokenizer = self._service.tokenizer
        checks.unicode_text("text", text)
        ids, offsets = tokenizer.encode_with_offsets(text, add_special_tokens=False)
        checks.require_in_vocabulary("text", ids, self._service.card, tokenizer)
        return _Text(text, tuple(ids), [*offsets, len(text)])

    async def _masses(
        self, rolling: Rolling, start: Ids, ids: Ids, temperature: float | None
    ) -> NDArray[np.float64]:
        """[len(ids) + 1, 2]: the logprobs of `_events` before each token, and after the last."""
        masses, remaining = [], len(ids)
        for window in rolling.windows(start, ids):
            remaining -= len(window.continuations[0])
            async for rows in distribution_blocks(
                self._service, window, temperature, not remaining
            ):
                # No matrix product: its rounding would depend on the block's other rows.
                masses += [(self._events * np.exp(row, dtype=np.float64)).sum(1) for row in rows]
        return np.log(np.maximum(masses, np.finfo(np.float64).tiny))

    def _shift(self, masses: NDArray[np.float64], ids: Ids, first: int, end: int) -> float:
        """Moves the probability of the space before a word to the word before that space."""
        shift = masses[end, 0] if end == len(ids) or self._boundary[ids[end]] else 0.0
        if self._boundary[ids[first]]:
            shift -= masses[first, 0]
        elif first == 0:
            shift -= masses[0, 1]
        return float(shift)


def _word_bounds(tokens: Sequence[Token]) -> list[tuple[int, int]]:
    """Each word's first token, and the one after its last. Final whitespace is in no word."""
    bounds, first, has_text = [], 0, False
    for index, token in enumerate(tokens):
        if has_text and (token.bytes[:1].isspace() or tokens[index - 1].bytes[-1:].isspace()):
            bounds.append((first, index))
            first, has_text = index, False
        has_text = has_text or bool(token.bytes.strip())
    return [*bounds, (first, len(tokens))] if has_text else bounds


def _word(text: _Text, tokens: Sequence[Token], first: int, end: int) -> Word:
    start = text.offsets[first]
    span = text.text[start : text.offsets[end]]
    start += len(span) - len(span.lstrip())
    own = tuple(tokens[first:end])
    logprob = math.fsum(token.logprob for token in own)
    return Word(span.strip(), start, start + len(span.strip()), logprob, own)

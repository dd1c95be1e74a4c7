"""The result of `LLM.score_words`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from truetoken.library import notebook
from truetoken.library.results import Score, Token, shortened, token_rows
from truetoken.measure import units
from truetoken.measure.units import finite
from truetoken.measure.words import WordPlace
from truetoken.service import checks


@dataclass(frozen=True, slots=True, repr=False)
class Word:
    """A word of a scored text, or one of the caller's spans."""

    text: str
    start: int
    end: int
    """`text` is the scored text's `[start:end]`."""
    logprob: float
    """NaN if the word's first token has no score of its own."""
    tokens: tuple[Token, ...]
    """With the whitespace before the word."""

    @property
    def surprisal(self) -> float:
        """In bits."""
        return units.surprisal(self.logprob)

    @property
    def context_tokens(self) -> int | None:
        """How many other tokens the model saw when it scored the word's first."""
        return None if math.isnan(self.logprob) else self.tokens[0].context_tokens

    @property
    def entropy(self) -> float | None:
        """That of the distribution behind its first token, if `entropy=True` asked for it."""
        return None if math.isnan(self.logprob) else self.tokens[0].entropy

    def to_dict(self) -> dict[str, Any]:
        numbers = {"logprob": finite(self.logprob), "surprisal": finite(self.surprisal)}
        tokens = [token.to_dict() for token in self.tokens]
        return {
            "text": self.text,
            "start": self.start,
            "end": self.end,
            **numbers,
            "context_tokens": self.context_tokens,
            "tokens": tokens,
        }

    def __repr__(self) -> str:
        return f"Word({self.text!r}, {self.start}:{self.end}, logprob={self.logprob:.4f})"


@dataclass(frozen=True, slots=True, repr=False)
class WordScores:
    """A text's words, which iterating over it gives."""

    text: str
    words: tuple[Word, ...]
    tokens: tuple[Token, ...]
    """All that were scored, those outside any word too."""
    start_token: str | None
    """The token that was put before the context or the text."""

    @property
    def logprob(self) -> float:
        """Of the words that have a score."""
        return math.fsum(word.logprob for word in self.words if not math.isnan(word.logprob))

    def to_dict(self) -> dict[str, Any]:
        words = [word.to_dict() for word in self.words]
        whole = {"text": self.text, "logprob": finite(self.logprob)}
        return {**whole, "start_token": self.start_token, "words": words}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self, by: Literal["word", "token"] = "word") -> list[dict[str, Any]]:
        """One for each word, or for each token."""
        if checks.one_of("by", by, ("word", "token")) == "token":
            return token_rows(self.tokens)
        has_entropy = any(token.entropy is not None for token in self.tokens)
        return [
            {"position": position, "word": word.text, "start": word.start, "end": word.end}
            | {"logprob": word.logprob, "surprisal": word.surprisal, "tokens": len(word.tokens)}
            | {"context_tokens": word.context_tokens}
            | ({"entropy": word.entropy} if has_entropy else {})
            for position, word in enumerate(self.words)
        ]

    def __iter__(self) -> Iterator[Word]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return (
            f"WordScores({shortened(self.text)}, logprob={self.logprob:.4f}, words={len(self)}, "
            f"start_token={self.start_token!r})"
        )

    def _repr_html_(self) -> str:
        pieces, end = [], 0
        for word in self.words:
            pieces += [
                (self.text[end : word.start], 0.0, ""),
                (word.text, 0.0 if math.isnan(word.logprob) else word.logprob, repr(word)),
            ]
            end = word.end
        return notebook.tinted(pieces, f"logprob {self.logprob:.4f} · {len(self)} words")


def word_scores_of(
    score: Score, places: Sequence[WordPlace], logprobs: Sequence[float]
) -> WordScores:
    words = tuple(
        Word(score.text[start:end], start, end, logprob, score.tokens[own.start : own.stop])
        for (start, end, own, _), logprob in zip(places, logprobs, strict=True)
    )
    return WordScores(score.text, words, score.tokens, score.start_token)

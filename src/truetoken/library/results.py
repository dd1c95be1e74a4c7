"""What the library returns."""

import math
from dataclasses import dataclass
from html import escape
from typing import Literal

from truetoken import types
from truetoken.service import Choice, Likelihood
from truetoken.service.scoring import perplexity
from truetoken.text.token_texts import spell
from truetoken.text.tokenizer import Tokenizer

_CHARS_IN_REPR = 200
_DARKEST_LOGPROB = -10.0


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    """A token, and what the model thought of it before any penalty, mask or temperature."""

    id: int
    bytes: bytes
    logprob: float
    rank: int
    """1 is the likeliest."""
    top_logprobs: tuple["Token", ...] = ()
    """The likeliest tokens at this place, best first."""

    @property
    def text(self) -> str:
        r"""A piece of a character is written `\xNN`."""
        return spell(self.bytes)

    def __repr__(self) -> str:
        return f"Token({self.text!r}, id={self.id}, logprob={self.logprob:.4f}, rank={self.rank})"


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, the parts with one `id` add up to one call."""

    id: str
    name: str
    arguments: str
    """A JSON object. A token limit may have cut it short."""


@dataclass(frozen=True, slots=True, repr=False)
class Completion:
    """Generated text, or the part of it that is new in a stream. `str()` gives the text."""

    text: str
    tokens: tuple[Token, ...]
    """One for each sampled token, EOS and stop tokens included."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    """None in every part of a stream but the last."""
    stop_reason: str | int | None
    """The stop string or id that ended it."""
    prompt_tokens: int
    seed: int
    """Pass it again to repeat the result."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def logprob(self) -> float:
        return math.fsum(token.logprob for token in self.tokens)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return (
            f"Completion({_short(self.text)}, finish_reason={self.finish_reason!r}, "
            f"logprob={self.logprob:.4f}, tokens={len(self.tokens)})"
        )

    def _repr_html_(self) -> str:
        return _html(self.tokens, f"logprob {self.logprob:.4f} · {self.finish_reason or 'partial'}")


@dataclass(frozen=True, slots=True, repr=False)
class Score:
    """How likely a continuation is."""

    text: str
    """The continuation as it was given, or the text of its ids."""
    logprob: float
    is_greedy: bool
    """Greedy decoding would give exactly these tokens."""
    tokens: tuple[Token, ...]

    @property
    def perplexity(self) -> float:
        return perplexity(self.logprob, len(self.tokens))

    def __repr__(self) -> str:
        return (
            f"Score({_short(self.text)}, logprob={self.logprob:.4f}, "
            f"is_greedy={self.is_greedy}, tokens={len(self.tokens)})"
        )

    def _repr_html_(self) -> str:
        return _html(self.tokens, f"logprob {self.logprob:.4f} · perplexity {self.perplexity:.4g}")


def completion_of(choice: Choice, tokenizer: Tokenizer) -> Completion:
    return Completion(
        text=choice.content,
        reasoning=choice.reasoning,
        tool_calls=tuple(ToolCall(call.id, call.name, call.text) for call in choice.tool_calls),
        tokens=tuple(_token(token.id, token.score, tokenizer) for token in choice.tokens),
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        prompt_tokens=len(choice.prompt.ids),
        seed=choice.seed,
    )


def score_of(continuation: object, result: Likelihood, tokenizer: Tokenizer) -> Score:
    if not isinstance(continuation, str):
        continuation = tokenizer.decode(result.ids, starts_text=False)
    tokens = tuple(_token(i, score, tokenizer) for i, score in zip(*result, strict=True))
    return Score(continuation, result.logprob, result.is_greedy, tokens)


def _token(token_id: int, score: types.TokenScore | None, tokenizer: Tokenizer) -> Token:
    assert score is not None
    top = tuple(Token(i, tokenizer.token_bytes(i), logprob, rank) for i, logprob, rank in score.top)
    return Token(token_id, tokenizer.token_bytes(token_id), score.logprob, score.rank, top)


def _short(text: str) -> str:
    return repr(text if len(text) <= _CHARS_IN_REPR else text[:_CHARS_IN_REPR] + "…")


def _html(tokens: tuple[Token, ...], caption: str) -> str:
    """The less likely a token, the darker its tint. The pieces of one character share a span."""
    spans, group = [], []
    for index, token in enumerate(tokens, 1):
        group.append(token)
        text = b"".join(piece.bytes for piece in group).decode(errors="replace")
        if text.endswith("\ufffd") and index < len(tokens):
            continue
        lowest = min(piece.logprob for piece in group)
        tint = f"rgba(240,110,40,{0.7 * min(lowest / _DARKEST_LOGPROB, 1):.2f})"
        tip = "\n".join(repr(t) for piece in group for t in (piece, *piece.top_logprobs))
        spans.append(f'<span style="background:{tint}" title="{escape(tip)}">{escape(text)}</span>')
        group = []
    body = f'<pre style="white-space:pre-wrap;margin:0">{"".join(spans)}</pre>'
    return f"<div>{body}<small>{caption}</small></div>"

"""What the library returns."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from truetoken.library import notebook
from truetoken.measure import units
from truetoken.measure.continuations import Likelihood
from truetoken.measure.offsets import token_ranges
from truetoken.measure.units import finite
from truetoken.service import Choice
from truetoken.text.token_texts import spell
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Alternative, TokenScore

_CHARS_IN_REPR = 200


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    """A token, and how likely the model found it."""

    id: int
    bytes: bytes
    logprob: float
    rank: int
    """1 is the likeliest."""
    top_logprobs: tuple["Token", ...] = ()
    """The likeliest tokens at this place, best first."""
    entropy: float | None = None
    """Of the distribution that it came from, in nats, if `entropy=True` asked for it."""
    listed_logprobs: tuple["Token", ...] = ()
    """The tokens of `logprob_token_ids` at this place, in that order."""
    start: int | None = field(default=None, compare=False)
    end: int | None = field(default=None, compare=False)
    """A scored token stands at its text's `[start:end]`. A character's pieces share its place."""
    context_tokens: int | None = field(default=None, compare=False)
    """How many other tokens the model saw when it scored this one."""

    @property
    def surprisal(self) -> float:
        """In bits."""
        return units.surprisal(self.logprob)

    @property
    def text(self) -> str:
        r"""A piece of a character is written `\xNN`."""
        return spell(self.bytes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "text": self.text,
            "bytes": list(self.bytes),
            "logprob": finite(self.logprob),
            "rank": self.rank,
            "entropy": self.entropy,
            "top_logprobs": [token.to_dict() for token in self.top_logprobs],
            "listed_logprobs": [token.to_dict() for token in self.listed_logprobs],
        } | self._place()

    def _place(self) -> dict[str, Any]:
        place = {"start": self.start, "end": self.end, "context_tokens": self.context_tokens}
        return {} if self.start is None else place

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

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to a chat's history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": list(map(asdict, self.tool_calls)),
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
            "prompt_tokens": self.prompt_tokens,
            "seed": self.seed,
            "logprob": finite(self.logprob),
            "tokens": [token.to_dict() for token in self.tokens],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One for each token."""
        return token_rows(self.tokens)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return (
            f"Completion({shortened(self.text)}, finish_reason={self.finish_reason!r}, "
            f"logprob={self.logprob:.4f}, tokens={len(self.tokens)})"
        )

    def _repr_html_(self) -> str:
        caption = f"logprob {self.logprob:.4f} · {self.finish_reason or 'partial'}"
        return notebook.tinted(_tinted_pieces(self.tokens), caption)


@dataclass(frozen=True, slots=True, repr=False)
class Score:
    """How likely a continuation is."""

    text: str
    """The continuation as it was given, or the text of its ids."""
    logprob: float
    is_greedy: bool
    """Greedy decoding would give exactly these tokens."""
    tokens: tuple[Token, ...]
    unscored: str = ""
    """The start of the text, if that went into the context's last token or follows nothing."""
    start_token: str | None = None
    """The token that was put before the context or the text."""

    @property
    def perplexity(self) -> float:
        return units.perplexity(self.logprob, len(self.tokens))

    @property
    def bits_per_byte(self) -> float:
        """Unlike perplexity, it can be compared between tokenizers."""
        return units.bits_per_byte(self.logprob, units.scored_bytes(self.text, self.unscored))

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "logprob": finite(self.logprob),
            "is_greedy": self.is_greedy,
            "perplexity": finite(self.perplexity),
            "bits_per_byte": finite(self.bits_per_byte),
            "unscored": self.unscored,
            "start_token": self.start_token,
            "tokens": [token.to_dict() for token in self.tokens],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One for each token."""
        return token_rows(self.tokens)

    def __repr__(self) -> str:
        return (
            f"Score({shortened(self.text)}, logprob={self.logprob:.4f}, "
            f"is_greedy={self.is_greedy}, tokens={len(self.tokens)})"
        )

    def _repr_html_(self) -> str:
        caption = f"logprob {self.logprob:.4f} · perplexity {self.perplexity:.4g}"
        return notebook.tinted(_tinted_pieces(self.tokens), caption)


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


def score_of(result: Likelihood, start_id: int | None, tokenizer: Tokenizer) -> Score:
    ranges = token_ranges(tokenizer, result.text, result.ids)
    tokens = tuple(
        _token(token_id, score, tokenizer, *place, length)
        for token_id, score, place, length in zip(
            result.ids, result.scores, ranges, result.context_lengths, strict=True
        )
    )
    start = None if start_id is None else spell(tokenizer.token_bytes(start_id))
    return Score(result.text, result.logprob, result.is_greedy, tokens, result.unscored, start)


def alternative_of(other: Alternative, tokenizer: Tokenizer) -> Token:
    return Token(other.id, tokenizer.token_bytes(other.id), other.logprob, other.rank)


def _token(token_id: int, score: TokenScore | None, tokenizer: Tokenizer, *place: int) -> Token:
    assert score is not None
    top, listed = (
        tuple(alternative_of(other, tokenizer) for other in others)
        for others in (score.top, score.listed)
    )
    data = tokenizer.token_bytes(token_id)
    return Token(token_id, data, score.logprob, score.rank, top, score.entropy, listed, *place)


def shortened(text: str) -> str:
    return repr(text if len(text) <= _CHARS_IN_REPR else text[:_CHARS_IN_REPR] + "…")


def token_rows(tokens: Sequence[Token]) -> list[dict[str, Any]]:
    return [
        {"position": position, "token": t.text, "id": t.id, "logprob": t.logprob, "rank": t.rank}
        | {"surprisal": t.surprisal, **t._place()}
        | ({} if t.entropy is None else {"entropy": t.entropy})
        for position, t in enumerate(tokens)
    ]


def _tinted_pieces(tokens: Sequence[Token]) -> Iterator[tuple[str, float, str]]:
    """For `notebook.tinted`. The tokens of one character make one piece."""
    group = []
    for index, token in enumerate(tokens, 1):
        group.append(token)
        text = b"".join(piece.bytes for piece in group).decode(errors="replace")
        if text.endswith("\ufffd") and index < len(tokens):
            continue
        tip = "\n".join(repr(t) for piece in group for t in (piece, *piece.top_logprobs))
        yield text, min(piece.logprob for piece in group), tip
        group = []

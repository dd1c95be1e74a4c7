"""Checks of types and ranges. Each returns the value in its plain form."""

import math
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any

from truetoken.cards import ModelCard
from truetoken.config import Limits
from truetoken.errors import ContextLengthError, InvalidRequestError, setting
from truetoken.text.tokenizer import Tokenizer, require_unicode
from truetoken.types import LengthPenalty

_MAX_INT = 2**63 - 1
_MAX_BAD_WORD_CHARS = 2**18  # of all bad words together
_MAX_FACTOR = 1e6  # keeps a scaled logit far from float32's ends


def refusal(name: str, wanted: str, value: object) -> InvalidRequestError:
    message = f"{name} must be {wanted}, not {reprlib.repr(value)}"
    return InvalidRequestError(message, name.partition(".")[0])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def integer(name: str, value: Any, low: int, high: int = _MAX_INT) -> int:
    if not (_is_number(value) and low <= value <= high and value == int(value)):
        is_open = high == _MAX_INT and not (_is_number(value) and value > high)
        span = f"of at least {low}" if is_open else f"from {low} to {high}"
        raise refusal(name, f"an integer {span}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if not (_is_number(value) and low <= value <= high):
        raise refusal(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def positive(name: str, value: Any, high: float) -> float:
    if not (_is_number(value) and 0 < value <= high):
        raise refusal(name, f"a number above 0 and at most {high:g}", value)
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refusal(name, "true or false", value)
    return value


def optional_boolean(name: str, value: Any) -> bool:
    """A switch that is off if it was left out."""
    return value is not None and boolean(name, value)


def one_of(name: str, value: Any, words: tuple[str, ...]) -> str:
    if value not in words:
        raise refusal(name, " or ".join(map(repr, words)), value)
    return str(value)


def unicode_text(name: str, value: str) -> str:
    require_unicode(value, name)
    return value


def items(name: str, value: Any, most: float = math.inf) -> Collection[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise refusal(name, "a list", value)
    if len(value) > most:
        raise InvalidRequestError(f"{name} has {len(value)} items; the limit is {most}", name)
    return value


def token_ids(name: str, value: Any, vocab_size: int, most: float = math.inf) -> tuple[int, ...]:
    ids = tuple(items(name, value, most))
    kinds = set(map(type, ids))
    if kinds == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    # There may be millions, so Python sees only one of each type, and then each value once.
    for token_id in chain(dict(zip(map(type, ids), ids, strict=True)).values(), _distinct(ids)):
        if not (_is_number(token_id) and 0 <= token_id < vocab_size and token_id == int(token_id)):
            raise InvalidRequestError(
                f"{name} holds {reprlib.repr(token_id)}, which is not a token id of this model "
                f"(0 to {vocab_size - 1})",
                name,
            )
    return tuple(map(int, ids))


def _distinct(values: Iterable[Any]) -> Iterator[Any]:
    """Yields each value once. It is lazy, since values of the wrong type may not be hashable."""
    yield from dict.fromkeys(values)


def require_in_vocabulary(
    name: str, ids: Sequence[int], card: ModelCard, tokenizer: Tokenizer
) -> None:
    """Refuses a token that the tokenizer has and the model's embedding lacks."""
    if (token_id := max(ids, default=0)) >= card.vocab_size:
        raise InvalidRequestError(
            f"{name} holds the token {tokenizer.decode([token_id])!r} (id {token_id}), which the "
            f"tokenizer knows but the model does not: its ids end at {card.vocab_size - 1}",
            name,
        )


def too_long(
    subject: str, num_tokens: int, card: ModelCard, param: str, remedy: str = ""
) -> ContextLengthError:
    """The refusal of an input that does not fit. `subject` is as "the input has at least"."""
    return ContextLengthError(
        f"This model's maximum context length is {card.context_len} tokens, but {subject} "
        f"{num_tokens} tokens. Shorten it{remedy}.",
        param,
        num_tokens=num_tokens,
        limit=card.context_len,
    )


@dataclass(frozen=True)
class Check:
    """The checks that options declare, for one model and one server's limits."""

    card: ModelCard
    limits: Limits

    def flag(self, name: str, value: Any) -> bool:
        return boolean(name, value)

    def count(self, name: str, value: Any) -> int:
        return integer(name, value, 0)

    def count_or_off(self, name: str, value: Any) -> int:
        return integer(name, value, -1)

    def kept_tokens(self, name: str, value: Any) -> int:
        return -1 if value == -1 else integer(name, value, 1)

    def room(self, name: str, value: Any) -> int:
        return integer(name, value, 0, self.card.context_len - 1)

    def choices(self, name: str, value: Any) -> int:
        return integer(name, value, 1, self.limits.max_choices)

    def seed(self, name: str, value: Any) -> int:
        return integer(name, value, -(2**63), 2**64 - 1)

    def alternatives(self, name: str, value: Any) -> int:
        asked, most = integer(name, value, -1), self.limits.max_logprobs
        count = self.card.vocab_size if asked == -1 else min(asked, self.card.vocab_size)
        if most is not None and count > most:
            raise refusal(name, f"from 0 to {most} (the server's {setting('max_logprobs')})", value)
        return count

    def fraction(self, name: str, value: Any) -> float:
        return number(name, value, 0, 1)

    def positive_fraction(self, name: str, value: Any) -> float:
        return positive(name, value, 1)

    def temperature(self, name: str, value: Any) -> float:
        return number(name, value, 0, _MAX_FACTOR)

    def factor(self, name: str, value: Any) -> float:
        return number(name, value, 1 / _MAX_FACTOR, _MAX_FACTOR)

    def penalty(self, name: str, value: Any) -> float:
        return number(name, value, -2, 2)

    def seconds(self, name: str, value: Any) -> float:
        return positive(name, value, 1e9)

    def text(self, name: str, value: Any) -> str:
        if not (isinstance(value, str) and 0 < len(value) <= self.limits.max_string_chars):
            raise refusal(name, f"text of 1 to {self.limits.max_string_chars} characters", value)
        return unicode_text(name, value)

    def long_text(self, name: str, value: Any) -> str:
        if not (isinstance(value, str) and len(value) <= self.limits.max_prompt_chars):
            raise refusal(name, f"text of at most {self.limits.max_prompt_chars} characters", value)
        return unicode_text(name, value)

    def stops(self, name: str, value: Any) -> tuple[str, ...]:
        """The distinct stop strings.

        Empty ones, which clients send for a blank field, are dropped.
        """
        texts = (
            [value] if isinstance(value, str) else items(name, value, self.limits.max_stop_strings)
        )
        return tuple(dict.fromkeys(self.text(name, text) for text in texts if text != ""))

    def words(self, name: str, value: Any) -> tuple[str, ...]:
        texts = [value] if isinstance(value, str) else items(name, value, self.limits.max_bad_words)
        words, most = tuple(dict.fromkeys(self.text(name, t) for t in texts)), _MAX_BAD_WORD_CHARS
        if (size := sum(map(len, words))) > most:
            raise InvalidRequestError(f"{name} has {size} characters; the limit is {most}", name)
        return words

    def ids(self, name: str, value: Any, most: float = math.inf) -> tuple[int, ...]:
        return tuple(dict.fromkeys(token_ids(name, value, self.card.vocab_size, most)))

    def few_ids(self, name: str, value: Any) -> tuple[int, ...]:
        return self.ids(name, value, self.limits.max_listed_token_ids)

    def biases(self, name: str, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise refusal(name, "a map from token ids to numbers", value)
        ids = token_ids(name, value.keys(), self.card.vocab_size)
        return {i: number(name, x, -100, 100) for i, x in zip(ids, value.values(), strict=True)}

    def length_penalty(self, name: str, value: Any) -> LengthPenalty:
        if not isinstance(value, LengthPenalty):
            raise refusal(name, "a LengthPenalty", value)
        return LengthPenalty(
            start_index=integer(f"{name}.start_index", value.start_index, 0),
            decay_factor=number(f"{name}.decay_factor", value.decay_factor, 1, 10),
        )

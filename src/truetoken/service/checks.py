"""The type and range of every option. Each check returns the value in its plain form."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from truetoken.config import Limits
from truetoken.errors import InvalidRequestError
from truetoken.service.options import FORMS, Structured
from truetoken.types import LengthPenalty

Check = Callable[[str, Any], Any]

_MAX_INT = 2**63 - 1
_MAX_CHOICES = 2**16  # of a structured output
_MAX_FACTOR = 1e6  # keeps a scaled logit far from float32's ends


@contextmanager
def field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors call options by a front end's own names: `{"max_tokens": "max_new_tokens"}`."""
    try:
        yield
    except InvalidRequestError as error:
        error.args = (re.sub(r"[\w-]+", lambda word: names.get(word[0], word[0]), str(error)),)
        error.param = error.param and names.get(error.param, error.param)
        raise


def _refusal(name: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}", name)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def integer(name: str, value: Any, low: int, high: int = _MAX_INT) -> int:
    if not (_is_number(value) and low <= value <= high and value == int(value)):
        is_open = high == _MAX_INT and not (_is_number(value) and value > high)
        span = f"of at least {low}" if is_open else f"from {low} to {high}"
        raise _refusal(name, f"an integer {span}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if not (_is_number(value) and low <= value <= high):
        raise _refusal(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def positive(name: str, value: Any, high: float) -> float:
    if not (_is_number(value) and 0 < value <= high):
        raise _refusal(name, f"a number above 0 and at most {high:g}", value)
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, "true or false", value)
    return value


def one_of(name: str, value: Any, words: tuple[str, ...]) -> str:
    if value not in words:
        raise _refusal(name, " or ".join(map(repr, words)), value)
    return str(value)


def unicode_text(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{name} holds half of a surrogate pair at character {error.start}"
        raise InvalidRequestError(message, name) from None
    return value


def short_text(name: str, value: Any, max_chars: int) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= max_chars):
        raise _refusal(name, f"text of 1 to {max_chars} characters", value)
    return unicode_text(name, value)


def items(name: str, value: Any, most: float = math.inf) -> Collection[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise _refusal(name, "a list", value)
    if len(value) > most:
        raise InvalidRequestError(f"{name} has {len(value)} items; the limit is {most}", name)
    return value


def short_texts(name: str, value: Any, most: int, max_chars: int) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else items(name, value, most)
    return tuple(dict.fromkeys(short_text(name, text, max_chars) for text in texts))


def token_ids(name: str, value: Any, vocab_size: int, most: float = math.inf) -> tuple[int, ...]:
    ids = tuple(items(name, value, most))
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    for token_id in ids:
        if not (_is_number(token_id) and 0 <= token_id < vocab_size and token_id == int(token_id)):
            raise InvalidRequestError(
                f"{name} holds {reprlib.repr(token_id)}, which is not a token id of this model "
                f"(0 to {vocab_size - 1})",
                name,
            )
    return tuple(map(int, ids))


def _token_set(name: str, value: Any, vocab_size: int, most: float = math.inf) -> tuple[int, ...]:
    return tuple(dict.fromkeys(token_ids(name, value, vocab_size, most)))


def _logit_bias(name: str, value: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _refusal(name, "a map from token ids to numbers", value)
    ids = token_ids(name, value.keys(), vocab_size)
    return {i: number(name, bias, -100, 100) for i, bias in zip(ids, value.values(), strict=True)}


def _length_penalty(name: str, value: Any) -> LengthPenalty:
    if not isinstance(value, LengthPenalty):
        raise _refusal(name, "a LengthPenalty", value)
    return LengthPenalty(
        start_index=integer(f"{name}.start_index", value.start_index, 0),
        decay_factor=number(f"{name}.decay_factor", value.decay_factor, 1, 10),
    )


def _structured(name: str, value: Any) -> Structured:
    """Types alone. Sizes and syntax are checked as the grammar is written and compiled."""
    if not isinstance(value, Structured):
        raise _refusal(name, "a Structured", value)
    given = {k: v for k, v in vars(value).items() if v is not None}
    for key, item in given.items():
        is_flag = key == "json_object" or key.startswith("disable_")
        if key not in ("json", "choice") and not isinstance(item, bool if is_flag else str):
            wanted = "true or false" if is_flag else "text"
            raise InvalidRequestError(f"{key} in {name} must be {wanted}", name)
        if isinstance(item, str):
            unicode_text(name, item)
    asked = {key for key, item in given.items() if item is not False or key == "json"}
    if len(forms := asked.intersection(FORMS)) != 1:
        raise InvalidRequestError(f"{name} needs exactly one of {', '.join(FORMS)}", name)
    if (styles := sorted(asked - forms)) and not forms & {"json", "json_object"}:
        raise InvalidRequestError(f"{styles[0]} in {name} applies to JSON alone", name)
    if value.disable_any_whitespace and value.whitespace_pattern:
        raise InvalidRequestError("disable_any_whitespace contradicts whitespace_pattern", name)
    if value.choice is None:
        return value
    choices = items(name, value.choice, _MAX_CHOICES)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise _refusal(name, "a choice among one or more texts", value.choice)
    return replace(value, choice=tuple(unicode_text(name, choice) for choice in choices))


def _num_alternatives(name: str, value: Any, vocab_size: int, most: int | None) -> int:
    asked = integer(name, value, -1)
    count = vocab_size if asked == -1 else min(asked, vocab_size)
    if most is not None and count > most:
        raise _refusal(name, f"from 0 to {most} (the server's --max-logprobs)", value)
    return count


def option_checks(vocab_size: int, limits: Limits) -> dict[str, Check]:
    """A check for each field of Options."""
    fraction = partial(number, low=0, high=1)
    penalty = partial(number, low=-2, high=2)
    count = partial(integer, low=0)
    choices = partial(integer, low=1, high=limits.max_choices)
    listed_ids = partial(_token_set, vocab_size=vocab_size, most=limits.max_listed_token_ids)
    texts = partial(short_texts, max_chars=limits.max_string_chars)
    alternatives = partial(_num_alternatives, vocab_size=vocab_size, most=limits.max_logprobs)
    return {
        "n": choices,
        "best_of": choices,
        "seed": partial(integer, low=-(2**63), high=2**64 - 1),
        "temperature": partial(number, low=0, high=_MAX_FACTOR),
        "top_k": partial(integer, low=-1),
        "top_p": fraction,
        "min_p": fraction,
        "typical_p": partial(positive, high=1),
        "repetition_penalty": partial(number, low=1 / _MAX_FACTOR, high=_MAX_FACTOR),
        "repetition_penalty_scope": partial(one_of, words=("all", "output")),
        "presence_penalty": penalty,
        "frequency_penalty": penalty,
        "length_penalty": _length_penalty,
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "allowed_token_ids": partial(_token_set, vocab_size=vocab_size),
        "bad_words": partial(texts, most=limits.max_bad_words),
        "structured": _structured,
        "max_tokens": count,
        "min_tokens": count,
        "max_time": partial(positive, high=1e9),
        "stop": partial(texts, most=limits.max_stop_strings),
        "stop_token_ids": listed_ids,
        "ignore_eos": boolean,
        "include_stop_str_in_output": boolean,
        "logprobs": alternatives,
        "prompt_logprobs": alternatives,
        "prompt_logprobs_start": count,
        "logprob_token_ids": listed_ids,
        "logprobs_mode": partial(one_of, words=("raw_logprobs", "processed_logprobs")),
        "echo": boolean,
        "skip_special_tokens": boolean,
        "add_special_tokens": boolean,
        "truncate_prompt_tokens": _num_kept_tokens,
        "truncation_side": partial(one_of, words=("left", "right")),
        "mean_gen_len": count,
        "cache_salt": partial(short_text, max_chars=limits.max_string_chars),
    }


def _num_kept_tokens(name: str, value: Any) -> int:
    return -1 if value == -1 else integer(name, value, 1)

"""Everything that a caller can ask for, whichever front end it came through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from truetoken.errors import InvalidRequestError, option
from truetoken.grammar.structured import FORMS, Structured
from truetoken.service.checks import Check, items, one_of, refusal, unicode_text
from truetoken.types import LengthPenalty

_MAX_CHOICES = 2**16  # of a structured output


def _structured(_: Check, name: str, value: Any) -> Structured:
    """Checks a Structured's types. Sizes and syntax are checked as its grammar is compiled."""
    if not isinstance(value, Structured):
        raise refusal(name, "a Structured", value)
    given = {k: v for k, v in vars(value).items() if v is not None}
    for key, item in given.items():
        is_flag = key == "json_object" or key.startswith("disable_")
        if key not in ("json", "choice") and not isinstance(item, bool if is_flag else str):
            wanted = "true or false" if is_flag else "text"
            raise InvalidRequestError(f"{key} in {option(name)} must be {wanted}", name)
        if isinstance(item, str):
            unicode_text(name, item)
    asked = {key for key, item in given.items() if item is not False or key == "json"}
    if len(forms := asked.intersection(FORMS)) != 1:
        raise InvalidRequestError(f"{name} needs exactly one of {', '.join(FORMS)}", name)
    if (styles := sorted(asked - forms)) and not forms & {"json", "json_object"}:
        raise InvalidRequestError(f"{styles[0]} in {option(name)} applies to JSON alone", name)
    if value.disable_any_whitespace and value.whitespace_pattern:
        raise InvalidRequestError("disable_any_whitespace contradicts whitespace_pattern", name)
    if value.choice is None:
        return value
    choices = items(name, value.choice, _MAX_CHOICES)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise refusal(name, "a choice among one or more texts", value.choice)
    return replace(value, choice=tuple(unicode_text(name, choice) for choice in choices))


def _word(_: Check, name: str, value: Any) -> str:
    """Checks that the value is one of the words of the option's Literal."""
    return one_of(name, value, get_args(get_args(DECLARED[name].type)[0]))


def _option(check: Callable[[Check, str, Any], Any], help: str | None, **more: Any) -> Any:
    """Declares an option and its check. With `help`, it is a field of OpenAI's routes too.

    A `server_default` may be set by generation_config.json and by the operator.
    """
    return field(default=None, metadata={"check": check, "help": help, **more})


def _defaultable(check: Callable[[Check, str, Any], Any], help: str) -> Any:
    return _option(check, help, server_default=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A call's options. None means left out, and values are unchecked until the call is prepared.

    An option reaches the sampler if `types.Sampling` has a field of its name.
    """

    n: int | None = _option(
        Check.choices, "Choices for each prompt. A choice's index is prompt * n + choice."
    )
    best_of: int | None = _option(
        Check.choices, "Samples so many, and returns the n with the best mean logprob, best first."
    )
    seed: int | None = _option(Check.seed, "Repeats a reply exactly. -1 is unseeded.")

    temperature: float | None = _defaultable(
        Check.temperature, "0 is greedy, with ties going to the lowest id."
    )
    top_k: int | None = _defaultable(Check.count_or_off, "0 and -1 are off.")
    top_p: float | None = _defaultable(
        Check.fraction, "The likeliest share that is sampled. 0 keeps the best token."
    )
    min_p: float | None = _defaultable(Check.fraction, "A floor, relative to the best token.")
    typical_p: float | None = _defaultable(Check.positive_fraction, "1 is off.")
    repetition_penalty: float | None = _defaultable(
        Check.factor,
        "Divides a seen token's positive logit, and multiplies a negative one. 1 is off.",
    )
    repetition_penalty_scope: Literal["all", "output"] | None = _defaultable(
        _word, "With output, repetition_penalty leaves the prompt's tokens alone."
    )
    presence_penalty: float | None = _defaultable(
        Check.penalty, "Subtracted once from the logit of each token that is in the output."
    )
    frequency_penalty: float | None = _defaultable(
        Check.penalty, "Subtracted from a token's logit for each time that it is in the output."
    )
    repeat_last_n: int | None = _defaultable(
        Check.count_or_off, "The three penalties count only so many of the last tokens. -1 is all."
    )
    length_penalty: LengthPenalty | None = _option(Check.length_penalty, None)
    logit_bias: Mapping[int, float] | None = _option(Check.biases, "From -100 to 100, by id.")
    allowed_token_ids: Sequence[int] | None = _option(Check.ids, "No other token is sampled.")
    bad_words: Sequence[str] | None = _defaultable(
        Check.words,
        "Bans the tokens of each word, with and without a leading space. The model "
        "can still spell the word with other tokens.",
    )
    structured: Structured | None = _option(_structured, None)

    max_tokens: int | None = _defaultable(Check.count_or_off, "0 samples nothing; -1 is no limit.")
    min_tokens: int | None = _defaultable(
        Check.count, "Until then, EOS and stop ids are masked and stop strings are not checked."
    )
    max_time: float | None = _defaultable(
        Check.seconds, "In seconds, counted from when the call is accepted."
    )
    stop: str | Sequence[str] | None = _defaultable(
        Check.stops,
        "Texts that end the output, also inside a token or in a skipped special "
        "token. The match that ends first wins, and then the longest.",
    )
    stop_token_ids: Sequence[int] | None = _defaultable(
        Check.few_ids, "Tokens that end the output."
    )
    ignore_eos: bool | None = _defaultable(Check.flag, "Goes on past an EOS token.")
    include_stop_str_in_output: bool | None = _defaultable(Check.flag, "Keeps the stop's text.")

    logprobs: int | None = _option(Check.alternatives, "Alternatives for each token; -1 is all.")
    prompt_logprobs: int | None = _option(
        Check.alternatives,
        "Alternatives for each token of the prompt; true is as many as logprobs.",
    )
    prompt_logprobs_start: int | None = _option(Check.count, None)  # earlier ones are not scored
    logprob_token_ids: Sequence[int] | None = _option(
        Check.few_ids,
        "Tokens that join every scored token's alternatives, whatever their rank. "
        "It turns logprobs on.",
    )
    entropy: bool | None = _option(Check.flag, None)  # of the distribution behind each score
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = _defaultable(
        _word,
        "The model's own logprobs, or those that were sampled from. A prompt's "
        "processed logprobs get a temperature above 0, and nothing else.",
    )

    suffix: str | None = _option(Check.long_text, None)  # the output is to stand in front of it
    echo: bool | None = _option(Check.flag, "Puts the prompt in front of the output.")
    skip_special_tokens: bool | None = _defaultable(
        Check.flag,
        "Leaves special tokens out of the output's text, by default. Echoed token "
        "ids keep theirs unless it is set to true.",
    )
    add_special_tokens: bool | None = _option(
        Check.flag,
        "Adds BOS and the like: by default to a text, not to a chat, and never to token ids.",
    )
    truncate_prompt_tokens: int | None = _option(
        Check.kept_tokens,
        "Keeps so many of the prompt's tokens, among them those that the tokenizer "
        "added. -1 is the context less one. echo still returns the whole text.",
    )
    truncation_side: Literal["left", "right"] | None = _option(
        _word, "The side that is cut off; by default, left."
    )
    mean_gen_len: int | None = _defaultable(
        Check.room,
        "Keeps so many tokens free for the reply, by dropping a chat's oldest turns "
        "and then the prompt's start. A server's default for it does not apply with "
        "echo, prompt_logprobs or suffix.",
    )
    # "off" forbids a default `mean_gen_len`. With "messages", it shortens messages and cuts no ids.
    auto_truncation: Literal["off", "messages"] | None = _option(_word, None)
    cache_salt: str | None = _option(Check.text, "Only equal salts share cached prefixes.")

    def given(self) -> dict[str, Any]:
        """The options that were not left out, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def checked(self, check: Check) -> dict[str, Any]:
        """As `given`, each in its plain form. Raises InvalidRequestError."""
        return {k: DECLARED[k].metadata["check"](check, k, v) for k, v in self.given().items()}


DECLARED = {declared.name: declared for declared in fields(Options)}

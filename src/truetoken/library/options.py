"""The library's keyword options, and the service's values for them. The service checks ranges."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, TypedDict

from truetoken.errors import InvalidRequestError
from truetoken.measure.continuations import ScoringRules
from truetoken.service import Chat, Options, Structured


class TokenOptions(TypedDict, total=False):
    """What is reported of each token, by every call. None means left out."""

    top_logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    entropy: bool | None
    temperature: float | None
    add_special_tokens: bool | None


class _PromptOptions(TokenOptions, total=False):
    truncate_prompt_tokens: int | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class ScoringOptions(_PromptOptions, total=False):
    """The keyword arguments of `score`, `score_choices` and `score_words`."""

    tokenize_apart: bool | None
    start_token: str | int | bool | None
    window: int | None
    stride: int | None
    within_word: bool | None


class GenerationOptions(_PromptOptions, total=False):
    """The keyword arguments of `generate`, `chat` and `stream`."""

    max_tokens: int | Iterable[int | None] | None  # for all the prompts, or one for each
    min_tokens: int | None
    max_time: float | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None

    seed: int | Iterable[int | None] | None  # likewise
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None

    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None

    suffix: str | None
    skip_special_tokens: bool | None
    truncation_side: Literal["left", "right"] | None
    mean_gen_len: int | None

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None


# The options that are fields of a Chat, with those fields' names.
CHAT_OPTIONS = {field.name: field.name for field in fields(Chat)}
CHAT_OPTIONS["chat_template_kwargs"] = "template_kwargs"
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "logprobs": "top_logprobs",
    "response_format": "json_schema",
}


def generation_options(given: Mapping[str, Any], n: int | None) -> Options:
    values = _option_values(given, GenerationOptions.__annotations__)
    constraints = {name: values.pop(name) for name in _CONSTRAINTS if name in values}
    return Options(**values, n=n, structured=_structured(constraints))


def constraint_name(given: Mapping[str, Any]) -> str:
    """The option that an error about structured output should name."""
    return next((name for name in _CONSTRAINTS if given.get(name) is not None), "structured")


def scoring_rules(
    given: Mapping[str, Any], known: type = ScoringOptions, **more: Any
) -> ScoringRules:
    values = _option_values(given, known.__annotations__)
    own = {
        field.name: values.pop(field.name) for field in fields(ScoringRules) if field.name in values
    }
    return ScoringRules(options=Options(**values), **own, **more)


def _option_values(given: Mapping[str, Any], known: Mapping[str, object]) -> dict[str, Any]:
    for name in given.keys() - known.keys():
        close = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        if name in ("correct_spaces", "spans"):
            hint = "; it belongs to score_words"
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    values = {k: v for k, v in given.items() if v is not None and k not in CHAT_OPTIONS}
    values["logprobs"] = values.pop("top_logprobs", 0)
    return values


def _structured(constraints: dict[str, Any]) -> Structured | None:
    if not constraints:
        return None
    (name, value), *others = constraints.items()
    if others:
        raise InvalidRequestError(f"give only one of {' and '.join(constraints)}", name)
    if name == "json_schema" and isinstance(value, type):
        import pydantic

        try:
            value = pydantic.TypeAdapter(value).json_schema()
        except pydantic.PydanticUserError:
            message = f"json_schema: Pydantic knows no schema for {value.__name__}"
            raise InvalidRequestError(message, name) from None
        # A class would drop any other key, and a small model can invent them without end.
        return Structured(json=value, disable_additional_properties=True)
    return Structured(**{_CONSTRAINTS[name]: value})

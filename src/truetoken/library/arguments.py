"""From the library's arguments to the service's values. The service checks their ranges."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from numbers import Integral
from typing import Any, Literal, TypedDict

from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import Chat, Options, PromptInput, Structured

Messages = Sequence[Mapping[str, Any]]


class ScoringOptions(TypedDict, total=False):
    """The keyword arguments of `score`. None means left out."""

    top_logprobs: int | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class GenerationOptions(ScoringOptions, total=False):
    """The keyword arguments of `generate`, `chat` and `stream`. None means left out."""

    max_tokens: int | None
    min_tokens: int | None
    max_time: float | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None

    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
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

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


# The options that are fields of a Chat, with those fields' names.
_CHAT_OPTIONS = {field.name: field.name for field in fields(Chat)}
_CHAT_OPTIONS["chat_template_kwargs"] = "template_kwargs"
CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "logprobs": "top_logprobs",
    "response_format": "json_schema",
}


def in_library_terms(options: Mapping[str, object] | None = None) -> AbstractContextManager[None]:
    """Makes errors name options and settings as the library's arguments."""
    given = (name for name in CONSTRAINTS if options and options.get(name) is not None)
    names = {"logprobs": "top_logprobs", "structured": next(given, "structured")}
    return field_names(names, flags=False)


def service_options(given: Mapping[str, Any], n: int | None) -> Options:
    values = _option_values(given, GenerationOptions.__annotations__)
    constraints = {name: values.pop(name) for name in CONSTRAINTS if name in values}
    return Options(**values, n=n, structured=_structured(constraints))


def scoring_options(given: Mapping[str, Any]) -> Options:
    return Options(**_option_values(given, ScoringOptions.__annotations__))


def _option_values(given: Mapping[str, Any], known: Mapping[str, object]) -> dict[str, Any]:
    for name in given.keys() - known.keys():
        close = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    values = {k: v for k, v in given.items() if v is not None and k not in _CHAT_OPTIONS}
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
    return Structured(**{CONSTRAINTS[name]: value})


def as_list(name: str, value: Any) -> list[Any]:
    """Takes what people have at hand: tuples, generators, arrays and data frames' columns."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"{name} must be a list, not {type(value).__name__}", name)
    return [item.tolist() if hasattr(item, "tolist") else item for item in value]


def read_inputs(
    name: str, value: Any, options: Mapping[str, Any]
) -> tuple[list[PromptInput], bool]:
    """Texts, token ids or chats, and whether `value` was one of them and not a list of them."""
    items = [value] if isinstance(value, str) else as_list(name, value)
    is_single = isinstance(value, str)
    if items and isinstance(items[0], Integral | Mapping):
        items, is_single = [items], True
    return [_input(name, index, item, options) for index, item in enumerate(items)], is_single


def _input(name: str, index: int, value: Any, options: Mapping[str, Any]) -> PromptInput:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        given = (name for name in _CHAT_OPTIONS if options.get(name) is not None)
        return Chat(messages=list(value), **{_CHAT_OPTIONS[name]: options[name] for name in given})
    if not isinstance(value, str | list | tuple):
        kind = type(value).__name__
        message = f"item {index}: {name} must be a text, token ids or messages, not {kind}"
        raise InvalidRequestError(message, name)
    for option in _CHAT_OPTIONS:
        if options.get(option):
            raise InvalidRequestError(f"{option} needs messages", option)
    return value


def read_chats(value: Any, options: Mapping[str, Any]) -> tuple[list[PromptInput], bool]:
    """As `read_inputs`, but a text is a user's message."""

    def as_chat(item: object) -> object:
        return [{"role": "user", "content": item}] if isinstance(item, str) else item

    items = as_list("messages", as_chat(value))
    if items and not isinstance(items[0], Mapping):
        items = list(map(as_chat, items))
    chats, is_single = read_inputs("messages", items, options)
    if not all(isinstance(chat, Chat) for chat in chats):
        message = 'messages must be a list of objects such as {"role": "user", "content": "Hi"}'
        raise InvalidRequestError(message, "messages")
    return chats, is_single

"""From the library's arguments to the service's values. The service checks their ranges."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, TypedDict

from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import Chat, Options, PromptInput, Service, Structured, checks

Messages = Sequence[Mapping[str, Any]]


class _CommonOptions(TypedDict, total=False):
    top_logprobs: int | None
    entropy: bool | None
    temperature: float | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class ScoringOptions(_CommonOptions, total=False):
    """The keyword arguments of `score` and `score_choices`. None means left out."""

    tokenize_apart: bool | None
    start_token: str | int | None
    window: int | None
    stride: int | None


class WordOptions(TypedDict, total=False):
    """The keyword arguments that `score_words` shares with `score`."""

    top_logprobs: int | None
    entropy: bool | None
    temperature: float | None
    start_token: str | int | None
    window: int | None
    stride: int | None


class GenerationOptions(_CommonOptions, total=False):
    """The keyword arguments of `generate`, `chat` and `stream`. None means left out."""

    max_tokens: int | None
    min_tokens: int | None
    max_time: float | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None

    seed: int | None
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
    reasoning_effort: str | None
    thinking_token_budget: int | None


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


@dataclass(frozen=True)
class ScoringRules:
    """The service's options, and those that decide which tokens it is given."""

    options: Options
    tokenize_apart: bool | None = None
    start_token: str | int | None = None
    window: int | None = None
    stride: int | None = None


def scoring_rules(given: Mapping[str, Any], known: type = ScoringOptions) -> ScoringRules:
    values = _option_values(given, known.__annotations__)
    own = {field.name: values.pop(field.name, None) for field in fields(ScoringRules)[1:]}
    if own["tokenize_apart"] is not None:
        checks.boolean("tokenize_apart", own["tokenize_apart"])
    return ScoringRules(Options(**values), **own)


async def start_ids(service: Service, token: str | int | None) -> tuple[int, ...]:
    """The one token that a whole text is scored after, from its own text or its id."""
    if token is None:
        return (await service.split("", [])).context
    name, tokenizer = "start_token", service.tokenizer
    if service.card.is_encoder_decoder:
        raise InvalidRequestError(f"{name} needs a decoder-only model", name)
    ids: Sequence[Any] = [token]
    if isinstance(token, str):
        ids = tokenizer.encode(checks.unicode_text(name, token), add_special_tokens=False)
        if len(ids) == 2 and tokenizer.has_dummy_space and tokenizer.decode(ids[1:]) == token:
            ids = ids[1:]
        if len(ids) != 1:
            raise InvalidRequestError(f"{name} must be one token; {token!r} has {len(ids)}", name)
    return checks.token_ids(name, ids, service.card.vocab_size)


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


def read_texts(name: str, value: Any) -> tuple[list[str], bool]:
    """As `read_inputs`, for texts alone."""
    texts = [value] if isinstance(value, str) else as_list(name, value)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            message = f"item {index}: {name} must be a text, not {type(text).__name__}"
            raise InvalidRequestError(message, name)
    return texts, isinstance(value, str)


def read_questions(value: Any, options: Mapping[str, Any]) -> list[tuple[PromptInput, list[Any]]]:
    questions = []
    for index, pair in enumerate(as_list("questions", value)):
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            message = f"item {index}: questions must be pairs of a context and its choices"
            raise InvalidRequestError(message, "questions")
        context = pair[0].tolist() if hasattr(pair[0], "tolist") else pair[0]
        choices = as_list(f"item {index}: choices", pair[1])
        questions.append((_input("context", index, context, options), choices))
    return questions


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

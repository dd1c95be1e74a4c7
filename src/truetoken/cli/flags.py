"""Flags that several commands share. A group is a function from its flags to one config."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, BadParameter, Option

from truetoken import config
from truetoken.config import EngineConfig, Limits, ServiceConfig
from truetoken.errors import LoadError, plain, setting

Command = Callable[..., None]

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_SEVERAL_VALUES = (
    "--served-model-name",
    "--api-key",
    "--allowed-hosts",
    "--allowed-origins",
    "--lora-modules",
)


def flag_groups(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Replaces each named parameter of a command with a group's flags, and passes its result."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = {
                name: group(**{flag: values.pop(flag) for flag in flags[name]})
                for name, group in groups.items()
            }
            command(**built, **values)

        parameters = [
            flag.replace(kind=_KEYWORD)
            for name, parameter in inspect.signature(command).parameters.items()
            for flag in (flags[name].values() if name in flags else [parameter])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return decorate


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Accepts vLLM's spellings: `--max_model_len`, and several values after one flag."""
    normal: list[str] = []
    repeated = None
    for argument in arguments:
        if argument.startswith("--" if repeated else "-"):  # a key may start with a dash
            flag, equals, value = argument.partition("=")
            flag = flag.replace("_", "-")
            repeated = flag if flag in _SEVERAL_VALUES and not equals else None
            normal.append(flag + equals + value)
        elif repeated and normal[-1] != repeated:
            normal += [repeated, argument]
        else:
            normal.append(argument)
    return normal


def parse_size(text: str) -> int:
    try:
        return config.parse_size(str(text))
    except ValueError as error:
        raise BadParameter(str(error)) from None


def _flag(declared: Field[Any]) -> inspect.Parameter:
    """The parameter from which Typer makes a setting's flag."""
    kind, about, default = config.setting_type(declared), declared.metadata, declared.default
    names, more = [], dict[str, Any]()
    if about["is_size"]:
        more = {"parser": parse_size, "metavar": "SIZE"}
    elif kind is int:
        more = {"min": 1}
    elif kind is bool:  # a switch, which turns the default round
        names, default = [plain(setting(declared.name, not default))], False
    elif isinstance(kind, tuple):
        kind = cast(Any, StrEnum)(declared.name, {w: w for w in (*about["synonyms"], *kind)})
    flag = (Argument if declared.name == "model" else Option)(*names, help=about["help"], **more)
    annotation: Any = Annotated[kind | None if default is None else kind, flag]
    return inspect.Parameter(declared.name, _KEYWORD, default=default, annotation=annotation)


def flags_of(*names: str, without: Sequence[str] = ()) -> Callable[..., EngineConfig]:
    """The group of flags for these settings of EngineConfig, or else for all but `without`."""
    known = {f.name: f for f in fields(EngineConfig) if f.metadata["help"]}

    def group(**values: Any) -> EngineConfig:
        for name, value in values.items():
            if isinstance(value, bool):
                values[name] = value != known[name].default
            elif isinstance(value, StrEnum):
                values[name] = known[name].metadata["synonyms"].get(value, value.value)
        return EngineConfig(**values)

    flags = [_flag(known[name]) for name in names or known if name not in without]
    group.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return group


engine_flags = flags_of()


def service_flags(
    served_model_name: Annotated[
        list[str] | None, Option(help="One or more names for the API; replies carry the first.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or the template itself.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, Option(help='Variables for the template: {"enable_thinking": false}', metavar="JSON")
    ] = "{}",
    tool_call_parser: Annotated[
        str | None, Option(help="The format of tool calls; by default the template's.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, Option(help="The format of reasoning; by default the template's.")
    ] = None,
    trust_special_tokens: Annotated[
        bool, Option("--trust-special-tokens", help="Read control tokens in messages as such.")
    ] = False,
    override_generation_config: Annotated[
        str, Option(help='Defaults for requests: {"temperature": 0.2}', metavar="JSON")
    ] = "{}",
    max_logprobs: Annotated[
        int, Option(help="The most alternatives for a token; -1 is no limit.", min=-1)
    ] = Limits.max_logprobs or -1,
) -> ServiceConfig:
    return ServiceConfig(
        served_model_names=tuple(dict.fromkeys(served_model_name or ())),
        chat_template=None if chat_template is None else _read_template(chat_template),
        default_chat_template_kwargs=_read_object(
            "--default-chat-template-kwargs",
            default_chat_template_kwargs,
            '{"enable_thinking": false}',
        ),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        trust_special_tokens=trust_special_tokens,
        override_generation_config=_read_object(
            "--override-generation-config", override_generation_config, '{"temperature": 0.2}'
        ),
        limits=Limits(max_logprobs=None if max_logprobs == -1 else max_logprobs),
    )


def _read_template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"--chat-template: cannot read {value}: {error.strerror}") from None
    except UnicodeError:
        raise LoadError(f"--chat-template: {value} is not UTF-8 text") from None


def _read_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise LoadError(f"{flag} must be an object: {example}")
    return settings

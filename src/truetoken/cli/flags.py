"""Flags that several commands share. A group is a function from its flags to one config."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from truetoken.config import EngineConfig, Limits, ServiceConfig
from truetoken.errors import LoadError

Command = Callable[..., None]

_SEVERAL_VALUES = ("--served-model-name", "--api-key", "--allowed-hosts", "--allowed-origins")
_SIZE_TEXT = r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?b|i)?|b)?"
_DEFAULTS = EngineConfig()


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
            flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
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
    """As in vLLM, `4k` is 4,000 and `4K` is 4,096. `4kB` and `4KiB` say which they mean."""
    match = re.fullmatch(_SIZE_TEXT, str(text), re.IGNORECASE | re.ASCII)
    if match is None:
        raise BadParameter(f"{text!r} is not a number or a size such as 4GiB")
    digits, prefix, unit = match.groups("")
    is_binary = "i" in unit.lower() if unit else prefix.isupper()
    power = " kmgt".index(prefix.lower())
    size = int(float(digits) * (1024 if is_binary else 1000) ** power)
    if size < 1:
        raise BadParameter("it must be at least 1")
    return size


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"


class Quantization(StrEnum):
    int8 = "int8"


class Backend(StrEnum):
    auto = "auto"
    native = "native"
    torch = "torch"


_SIZE: dict[str, Any] = {"parser": parse_size, "metavar": "SIZE"}


def engine_flags(
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")] = _DEFAULTS.model,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model.")] = None,
    dtype: Annotated[Dtype, Option(help="The arithmetic; auto is float32.")] = Dtype.auto,
    quantization: Annotated[Quantization | None, Option(help="Quantize weights at load.")] = None,
    backend: Annotated[Backend, Option(help="What runs the model.")] = Backend.auto,
    device: Annotated[str, Option(help="cpu, or a torch device such as cuda.")] = _DEFAULTS.device,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let a checkpoint run its own Python code.")
    ] = False,
    max_model_len: Annotated[
        int | None, Option(help="The context in tokens; by default the model's.", **_SIZE)
    ] = None,
    threads: Annotated[
        int | None, Option(help="By default, one for each usable core.", min=1)
    ] = None,
    max_num_seqs: Annotated[
        int, Option(help="The most sequences that run at once.", min=1)
    ] = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="The most tokens in one step.", **_SIZE)
    ] = None,
    max_queued_seqs: Annotated[
        int, Option(help="The most sequences admitted; more get a 429.", min=1)
    ] = _DEFAULTS.max_queued_seqs,
    kv_cache_memory: Annotated[
        int | None,
        Option(help="Bytes, or a size such as 4GiB; by default a share of what is free.", **_SIZE),
    ] = None,
    draft_model: Annotated[str | None, Option(help="A small model that drafts tokens.")] = None,
    no_speculation: Annotated[
        bool, Option("--no-speculation", help="Do not draft tokens.")
    ] = False,
) -> EngineConfig:
    return EngineConfig(
        model=model,
        revision=revision,
        dtype="bfloat16" if dtype is Dtype.bfloat16 else "float32",
        quantization=quantization.value if quantization else None,
        backend=backend.value,
        device=device,
        trust_remote_code=trust_remote_code,
        threads=threads,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_queued_seqs=max_queued_seqs,
        kv_cache_memory=kv_cache_memory,
        speculation=not no_speculation,
        draft_model=draft_model,
    )


def service_flags(
    served_model_name: Annotated[
        list[str] | None, Option(help="One or more names for the API; replies carry the first.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or the template itself.")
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
        trust_special_tokens=trust_special_tokens,
        override_generation_config=_read_overrides(override_generation_config),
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


def _read_overrides(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"--override-generation-config is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise LoadError('--override-generation-config must be an object: {"temperature": 0.2}')
    return settings

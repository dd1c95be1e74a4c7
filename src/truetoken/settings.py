"""Declares a setting as a dataclass field, from which every command makes the same flag."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from truetoken.errors import LoadError

REQUIRED: Any = MISSING  # the default of a setting that has none

_SIZE_TEXT = r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?b|i)?|b)?"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


class Topic(Enum):
    """The headings of `--help`, in their order."""

    COMMAND = "This command"
    FILES = "Reading and writing files"
    MODEL = "Choosing the model"
    ON_DEMAND = "Models on demand"
    NETWORK = "Listening"
    ACCESS = "Who may call"
    CHAT = "Chat templates and tools"
    REQUESTS = "Defaults for requests"
    ENGINE = "Speed and memory"
    ADAPTERS = "LoRA adapters"
    LIMITS = "Limits"
    VLLM = "Accepted for vLLM's sake"


@dataclass(frozen=True)
class Flag:
    """How a setting is given. What is left out here follows from the field's name and type.

    A bool is a switch that turns its default round, a tuple's flag may be repeated, and a Literal
    or an Enum takes its own words.
    """

    topic: Topic
    help: str
    names: tuple[str, ...] = ()
    metavar: str | None = None
    # Raises ValueError for a wrong text, or LoadError. A list is several items of a tuple.
    parse: Callable[[str], Any] | None = None
    synonyms: Mapping[str, Any] = field(default_factory=dict)  # more words, with their values
    remarks: Mapping[str, str] = field(default_factory=dict)  # why a word changes nothing
    low: float | None = None
    high: float | None = None
    is_positional: bool = False  # with `names`, it can be given either way
    takes_many: bool = False  # several values may follow the flag, as in vLLM
    variable: str | None = None  # an environment variable, read if the flag is left out


def flag(default: object, topic: Topic, help: str, *names: str, **details: Any) -> Any:
    """A dataclass field that is a flag too. A default that can be called makes the default."""
    metadata = {"flag": Flag(topic, help, names, **details)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag_of(declared: Field[Any]) -> Flag | None:
    return declared.metadata.get("flag")


def setting_type(declared: Field[Any]) -> Any:
    """A field's type without None or, for a Literal, the tuple of its words."""
    kind = declared.type
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    return get_args(kind) if get_origin(kind) is Literal else kind


def parse_size(text: str) -> int:
    """Reads a size. As in vLLM, `4k` is 4,000 and `4K` is 4,096; `4kB` and `4KiB` say which."""
    match = re.fullmatch(_SIZE_TEXT, text, re.IGNORECASE | re.ASCII)
    if match is None:
        raise ValueError(f"{text!r} is not a number or a size such as 4GiB")
    digits, prefix, unit = match.groups("")
    is_binary = "i" in unit.lower() if unit else prefix.isupper()
    power = " kmgt".index(prefix.lower())
    size = int(float(digits) * (1024 if is_binary else 1000) ** power)
    if size < 1:
        raise ValueError("it must be at least 1")
    return size


SIZE: dict[str, Any] = {"parse": parse_size, "metavar": "SIZE"}


def parse_duration(text: str) -> float:
    """Reads seconds, or a time as Go writes it, such as `1h30m`. A negative one is infinite."""
    number = r"(\d{1,18}(?:\.\d*)?|\.\d+)"
    part = rf"{number}({'|'.join(_SECONDS_IN)})"
    match = re.fullmatch(rf"([+-]?)(?:{number}|(?:{part}){{1,8}})", text.strip().lower(), re.ASCII)
    if match is None:
        raise ValueError(f"{text!r:.40} is not a time such as 90s, 5m or 1h30m")
    parts = re.findall(part, match[0]) or [(match[2], "s")]
    seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)
    return math.inf if match[1] == "-" and seconds else seconds


def parse_json_setting(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def read_text(path: str | Path) -> str:
    """The text of a file that a setting names. Raises LoadError."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise LoadError(f"{path} is not UTF-8 text") from None

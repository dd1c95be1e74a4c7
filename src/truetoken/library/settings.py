"""From the arguments of `LLM` to configurations, with each checked by its declared type."""

import datetime
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from truetoken.config import ClusterConfig, EngineConfig, ServiceConfig
from truetoken.errors import InvalidRequestError
from truetoken.service.checks import boolean, integer, one_of, refusal
from truetoken.settings import flag_of, parse_size, setting_type

# The arguments that a flag would have parsed, with their types and those types' names.
_PARSED = {
    "override_generation_config": (Mapping, "a dict"),
    "mm_processor_kwargs": (Mapping, "a dict"),
    "default_chat_template_kwargs": (Mapping, "a dict"),
    "chat_template_date": (datetime.date, "a date"),
}


def read_settings(
    arguments: Mapping[str, Any],
) -> tuple[EngineConfig, ServiceConfig, ClusterConfig]:
    """An argument that is None or missing has its default. Raises InvalidRequestError."""
    if "{" not in str(arguments.get("chat_template") or "{"):
        message = "chat_template must be the Jinja source itself, not a file's name"
        raise InvalidRequestError(message, "chat_template")
    return (
        EngineConfig(**_checked(EngineConfig, arguments)),
        ServiceConfig(**_checked(ServiceConfig, arguments)),
        ClusterConfig(**_checked(ClusterConfig, arguments)),
    )


def _checked(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for declared in fields(config):
        name, kind = declared.name, setting_type(declared)
        flag, value = flag_of(declared), arguments.get(name)
        if flag and isinstance(value, str | int):
            value = flag.synonyms.get(str(value), value)
        if value is None:
            continue
        if flag and flag.parse is parse_size and isinstance(value, str):
            try:
                value = parse_size(value)
            except ValueError as error:
                raise InvalidRequestError(f"{name}: {error}", name) from None
        if name in _PARSED:
            if not isinstance(value, _PARSED[name][0]):
                raise refusal(name, _PARSED[name][1], value)
            value = dict(value) if isinstance(value, Mapping) else value
        elif isinstance(kind, tuple):
            value = one_of(name, value, kind)
        elif kind is bool:
            value = boolean(name, value)
        elif kind is int:
            value = integer(name, value, 1)
        elif kind is str and not isinstance(value, str | os.PathLike):
            raise refusal(name, "text", value)
        values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return values

"""Formats of tool calls and of reasoning. Each file but `base` lists its own in `FORMATS`."""

import pkgutil
from functools import cache
from importlib import import_module

from truetoken.chat.formats.base import CallFormat, ReasoningFormat


def call_formats() -> list[CallFormat]:
    return [form for form in _all_formats() if isinstance(form, CallFormat)]


def reasoning_formats() -> list[ReasoningFormat]:
    return [form for form in _all_formats() if isinstance(form, ReasoningFormat)]


@cache
def _all_formats() -> list[object]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
    return [each for name in names for each in import_module(f"{__name__}.{name}").FORMATS]

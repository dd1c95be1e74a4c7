"""Checks a chat's tools, and which of them the reply may or must call."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from truetoken.chat.unknown_fields import ignored
from truetoken.errors import InvalidRequestError
from truetoken.grammar.property_types import PropertyTypes

NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
_MAX_TOOLS = 512


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool

    @cached_property
    def property_types(self) -> PropertyTypes:
        return PropertyTypes(self.parameters)


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolUse:
    tools: tuple[Tool, ...]  # those that may be called
    is_required: bool
    is_single: bool  # at most one call
    is_narrowed: bool  # the prompt shows more tools than may be called

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @property
    def needs_grammar(self) -> bool:
        is_strict = any(tool.is_strict for tool in self.tools)
        return self.is_required or self.is_single or self.is_narrowed or is_strict


def is_tool_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and 0 < len(name) <= 128 and bool(NAME_CHARACTERS.fullmatch(name))


def tool_use(given: object, choice: object, parallel: bool | None) -> ToolUse | None:
    """Reads OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None: no call is wanted."""
    tools: dict[str, Tool] = {}
    if not isinstance(given := given or (), list | tuple) or len(given) > _MAX_TOOLS:
        raise InvalidRequestError(f"tools must be a list of at most {_MAX_TOOLS}", "tools")
    for number, item in enumerate(given):
        tool = _read_tool(item, f"tools[{number}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError(f"tools names {tool.name!r} twice", "tools")
    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    mode, names, is_named = _read_choice(choice)
    if not tools:
        raise InvalidRequestError("tool_choice asks for a call, but tools is empty", "tool_choice")
    for name in names or ():
        if name not in tools:
            message = f"tool_choice names {reprlib.repr(name)}, which is not among tools"
            raise InvalidRequestError(message, "tool_choice")
    wanted = set(tools if names is None else names)
    allowed = tuple(tool for tool in tools.values() if tool.name in wanted)
    return ToolUse(
        tools=allowed,
        is_required=mode == "required",
        is_single=is_named or parallel is False,
        is_narrowed=len(allowed) < len(tools),
    )


def choice_warnings(choice: object) -> tuple[str, ...]:
    """Names the unknown keys of a `tool_choice` that `tool_use` has accepted."""
    if not isinstance(choice, Mapping):
        return ()
    warnings = ignored(choice, ("type", "function", "allowed_tools"), "tool_choice")
    function_keys = ("name", "description", "parameters", "strict")  # a whole tool names itself
    for key, known in (("function", function_keys), ("allowed_tools", ("mode", "tools"))):
        if isinstance(inner := choice.get(key), Mapping):
            warnings += ignored(inner, known, f"tool_choice.{key}")
    return warnings


def _read_tool(item: object, where: str) -> Tool:
    if isinstance(item, Mapping) and item.get("type", "function") != "function":
        message = f"{where} has the type {reprlib.repr(item['type'])}; only 'function' is supported"
        raise InvalidRequestError(message, "tools", "unsupported_parameter")
    function = item.get("function") if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping):
        raise InvalidRequestError(f"{where} must be an object with a function", "tools")
    name, parameters, strict = map(function.get, ("name", "parameters", "strict"))
    if not is_tool_name(name):
        fault = "name must be 1 to 128 letters, digits, or any of _-.:/"
    elif not isinstance(parameters, Mapping | None):
        fault = "parameters must be a JSON schema"
    elif not isinstance(strict, bool | None):
        fault = "strict must be true or false"
    else:
        return Tool(name, parameters or {"properties": {}}, bool(strict))
    raise InvalidRequestError(f"{where}.function.{fault}", "tools")


def _read_choice(choice: object) -> tuple[str, list[str] | None, bool]:
    """The mode, the names that it is limited to, and whether it names the one call to make."""
    match choice:
        case None | "auto" | "required":
            return str(choice or "auto"), None, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            return mode, list(map(_name_in, tools)), False
    return "required", [_name_in(choice)], True


def _name_in(choice: object) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            return name
    raise InvalidRequestError(
        "tool_choice must be 'none', 'auto', 'required', or an object that names a function, "
        f"not {reprlib.repr(choice)}",
        "tool_choice",
    )

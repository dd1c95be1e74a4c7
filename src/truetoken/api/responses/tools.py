"""Turns a request's tools into plain functions, and their calls back into its own kinds."""

import json
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from truetoken.api.turns import Json, fault, function_tool, objects, text_field

# A custom tool takes free text. To the model it is a function with this one parameter.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """What the caller calls a function that the model sees."""

    name: str
    namespace: str | None
    is_custom: bool


class Tools:
    def __init__(self, given: list[Json], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}
        self.echo: list[Json] = []  # for the response
        for tool, where in objects(given, "tools"):
            if tool.get("type") == "namespace":
                for inner, place in objects(tool.get("tools"), f"{where}.tools"):
                    self._add(inner, place, tool)
                self.echo.append(tool)
            elif self._add(tool, where, {}):
                keys = ("description", "parameters", "strict") * (tool["type"] == "function")
                self.echo.append(dict.fromkeys(keys) | tool)

    def choice(self, given: str | Json | None) -> Any:
        """`tool_choice` in the chat route's shape."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return self._named(given, "tool_choice")
        allowed = [self._named(*each) for each in objects(given.get("tools"), "tool_choice.tools")]
        if given.get("mode") == "none":
            return "none"
        return {"allowed_tools": {"mode": given.get("mode") or "auto", "tools": allowed}}

    def _named(self, tool: Json, where: str) -> Json:
        if tool.get("type") not in ("function", "custom"):
            raise fault(where, "can name only a function or a custom tool")
        return {"function": {"name": flat_name(tool, where)}}

    def _add(self, tool: Json, where: str, namespace: Json) -> bool:
        if (kind := text_field(tool, "type", where)) not in ("function", "custom"):
            self._warn(f"The tool {reprlib.repr(kind)} was left out: this server runs no tools.")
            return False
        name = flat_name(tool | {"namespace": namespace.get("name")}, where)
        self.origins[name] = Origin(tool["name"], namespace.get("name"), kind == "custom")
        texts = [namespace.get("description"), tool.get("description")]
        parameters = _FREE_TEXT if kind == "custom" else tool.get("parameters")
        match tool.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                texts.append(f"The input must fit this {syntax} grammar:\n{definition}")
                self._warn(f"The model sees the grammar of {name[:128]!r}, but is not held to it.")
        description = "\n\n".join(str(text) for text in texts if text is not None)
        shown = description if any(text is not None for text in texts) else None
        self.functions.append(function_tool(name, shown, parameters, tool.get("strict")))
        return True


def flat_name(item: Json, where: str) -> str:
    """Of a tool or a call: models know no namespaces."""
    name = text_field(item, "name", where)
    if not item.get("namespace"):
        return name
    return f"{text_field(item, 'namespace', where).rstrip('_')}__{name}"


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The one text among a call's arguments, whatever the model called it. Else all of them."""
    try:
        (text,) = json.loads(arguments).values()
        text.encode()
    except (ValueError, AttributeError):
        return arguments
    return str(text)

"""Turns a request's tools into plain functions, and their calls back into its own kinds."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from truetoken.api.common.conversation import ConversationReader
from truetoken.api.common.tool_set import Json, function_tool
from truetoken.api.openai.responses.client_tools import CLIENT_TOOLS
from truetoken.chat.json_fields import fault, object_field, objects, text_field
from truetoken.service.workers import stop_if_abandoned

# A custom tool takes free text. To the model it is a function with this one parameter.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NAMED = {"type", "name", "description", "defer_loading"}
_READ_KEYS = {
    "function": _NAMED | {"parameters", "strict"},
    "custom": _NAMED | {"format"},
    "namespace": _NAMED | {"tools"},
    "shell": {"type", "environment"},
    "tool_search": {"type", "execution", "description", "parameters"},
}


class Origin(NamedTuple):
    """The caller's own name and type for a tool that the model sees as a function."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # the type of the caller's tool


class Tools:
    def __init__(self, reader: ConversationReader) -> None:
        self._reader, self._set = reader, reader.tool_set
        self.origins: dict[str, Origin] = {}
        self._members: dict[str, dict[str, None]] = {}  # the functions of each namespace

    def declare(self, given: list[Json]) -> None:
        """Reads the request's own `tools`."""
        for tool, where in objects(given, "tools"):
            for function, is_deferred in self._functions(tool, where):
                self._set.declare_once(function, is_deferred=is_deferred)

    def arrive(self, tool: Json, where: str, *, may_defer: bool = False) -> None:
        """Reads a tool that the conversation brings."""
        for function, is_deferred in self._functions(tool, where):
            name = self._set.declare(function, is_deferred=is_deferred and may_defer)
            if not (is_deferred and may_defer):
                self._set.offer(name)

    def update(self, update: Json, where: str) -> None:
        """Applies the `tools` of a configuration update."""
        self._reader.name_others(update, ("add", "remove", "replace"), where)
        key = "add" if update.get("replace") is None else "replace"
        removed = dict.fromkeys(self._set.available_names if key == "replace" else ())
        self._set.count_copy(len(removed))
        for reference in objects(update.get("remove") or [], f"{where}.remove"):
            removed |= dict.fromkeys(self._referred(*reference))
        for entry, place in objects(update.get(key) or [], f"{where}.{key}"):
            if entry.get("reference") is None:
                found = self._functions(object_field(entry, "definition", place), place)
                names = [self._set.declare(function) for function, _ in found]
            else:
                names = self._referred(object_field(entry, "reference", place), place)
            for name in names:
                removed.pop(name, None)
                self._set.offer(name)
        for name in removed:
            self._set.withdraw(name)

    def choice(self, given: str | Json | None) -> Any:
        """`tool_choice` in the chat route's shape. Call it once the conversation has been read."""
        can_search = any(self.origins[n].kind == "tool_search" for n in self._set.available_names)
        if not can_search and self._set.list_deferred():
            self._reader.warn("defer_loading has no effect without a tool_search of the client's.")
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            allowed = [self._named(given, "tool_choice")]
        else:
            self._reader.name_others(given, ("type", "mode", "tools"), "tool_choice")
            listed = objects(given.get("tools"), "tool_choice.tools")
            allowed = [self._named(*each) for each in listed]
        if allowed:
            self._set.list_deferred(*(each["function"]["name"] for each in allowed))
        if given.get("type") != "allowed_tools":
            return allowed[0]
        mode = given.get("mode") or "auto"
        return "none" if mode == "none" else {"allowed_tools": {"mode": mode, "tools": allowed}}

    def _named(self, tool: Json, where: str) -> Json:
        self._reader.name_others(tool, ("type", "name", "namespace"), where)
        if (kind := text_field(tool, "type", where)) in CLIENT_TOOLS:
            return {"function": {"name": kind}}
        if kind not in ("function", "custom"):
            raise fault(where, "can name only a function, or another tool that the client runs")
        return {"function": {"name": flat_name(tool, where)}}

    def _referred(self, reference: Json, where: str) -> list[str]:
        """The declared functions that a reference stands for."""
        names = [kind := text_field(reference, "type", where)]
        if kind == "namespace":
            names = list(self._members.get(text_field(reference, "name", where), ()))
            self._set.count_copy(len(names))
        elif kind in ("function", "custom"):
            names = [flat_name(reference, where)]
        if not (names := [name for name in names if name in self._set]):
            self._reader.warn(f"{where} was ignored: it refers to no tool that was declared.")
        return names

    def _functions(self, tool: Json, where: str) -> Iterator[tuple[Json, bool]]:
        """Each function of a tool or a namespace, and whether it is deferred."""
        members, namespace = iter([(tool, where)]), dict[str, Any]()
        if tool.get("type") == "namespace":
            self._reader.name_others(tool, _READ_KEYS["namespace"], where)
            members = objects(tool.get("tools"), f"{where}.tools")
            namespace = {"name": text_field(tool, "name", where)}
            if tool.get("description") is not None:
                namespace["description"] = text_field(tool, "description", where)
        for member, place in members:
            stop_if_abandoned()
            self._set.count_copy(sum(map(len, namespace.values())))
            if function := self._function(member, place, namespace):
                yield function, bool(member.get("defer_loading") or tool.get("defer_loading"))

    def _function(self, tool: Json, where: str, namespace: Json) -> Json | None:
        kind = text_field(tool, "type", where)
        if kind not in ("function", "custom") and not _is_run_by_client(tool):
            hint = ' Only execution "client" is.' * (kind == "tool_search")
            self._reader.warn(
                f"The tool {reprlib.repr(kind)} was left out: it is not offered here.{hint}"
            )
            return None
        self._reader.name_others(tool, _READ_KEYS.get(kind, ("type",)), where)
        if own := CLIENT_TOOLS.get(kind):
            self.origins[kind] = Origin(kind, None, kind)
            self._reader.name_others(
                tool.get("environment") or {}, ("type",), f"{where}.environment"
            )
            # The client cannot read a call that does not fit our schema, so that one is enforced.
            parameters = tool.get("parameters") if kind == "tool_search" else None
            description = (kind == "tool_search" and tool.get("description")) or own.description
            return function_tool(kind, description, parameters or own.parameters, not parameters)
        name = flat_name({"name": tool.get("name"), "namespace": namespace.get("name")}, where)
        self.origins[name] = Origin(tool["name"], namespace.get("name"), kind)
        if namespace:
            self._members.setdefault(namespace["name"], {})[name] = None
        texts = [namespace.get("description"), tool.get("description")]
        parameters = _FREE_TEXT if kind == "custom" else tool.get("parameters")
        match tool.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                texts.append(f"The input must fit this {syntax} grammar:\n{definition}")
                warning = f"The model sees the grammar of {name[:128]!r}, but is not held to it."
                self._reader.warn(warning)
        description = "\n\n".join(str(text) for text in texts if text is not None)
        shown = description if any(text is not None for text in texts) else None
        return function_tool(name, shown, parameters, tool.get("strict"))


def _is_run_by_client(tool: Json) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
        case {"environment": environment} if environment is not None:
            is_local = isinstance(environment, dict) and environment.get("type") == "local"
            return is_local and tool["type"] == "shell"
    return tool["type"] in CLIENT_TOOLS


def echoed_tools(given: list[Json]) -> list[Json]:
    """The tools that a response repeats: those that were used, a function with all of its keys."""
    keys = dict.fromkeys(("description", "parameters", "strict"))
    return [
        keys | tool if tool["type"] == "function" else tool
        for tool in given
        if tool["type"] in ("function", "custom", "namespace") or _is_run_by_client(tool)
    ]


def flat_name(item: Json, where: str) -> str:
    """A tool's or a call's name with its namespace in front, since models know no namespaces."""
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

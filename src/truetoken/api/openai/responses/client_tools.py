"""Tools that OpenAI defines and the client runs. To the model, each is an ordinary function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from truetoken.api.common.tool_set import Json

_TEXT: Json = {"type": "string"}
_TEXTS: Json = {"type": "array", "items": _TEXT, "minItems": 1}
_PATCH_HELP = (
    "Creates, updates or deletes one file. To create it, start each line of diff with +. To "
    "update it, write hunks that open with a line @@, and start each of their lines with a space "
    "(unchanged), - (removed) or + (added). To delete it, leave diff out."
)


class ClientTool(NamedTuple):
    description: str
    parameters: Json
    key: str  # the field of a call's item that holds the arguments
    # Makes that field from arguments that may be missing, as they are when a call begins.
    write: Callable[[Json], Json]
    more_fields: Json


def _object(required: list[str], **properties: Json) -> Json:
    shape = {"type": "object", "properties": properties, "required": required}
    return shape | {"additionalProperties": False}


def _patch(arguments: Json) -> Json:
    operation: dict[str, Any] = {"type": "update_file", "path": "", "diff": ""} | arguments
    if operation["type"] == "delete_file":
        del operation["diff"]
    return operation


CLIENT_TOOLS = {
    "shell": ClientTool(
        "Runs shell commands, one after another, and returns their output.",
        _object(["commands"], commands=_TEXTS, timeout_ms={"type": "integer", "minimum": 1}),
        "action",
        lambda arguments: (
            {"commands": [], "timeout_ms": None, "max_output_length": None} | arguments
        ),
        {"environment": None},
    ),
    "local_shell": ClientTool(
        "Runs one program, given as its name and its arguments, and returns its output.",
        _object(["command"], command=_TEXTS, working_directory=_TEXT),
        "action",
        lambda arguments: {"type": "exec", "command": [], "env": {}} | arguments,
        {},
    ),
    "apply_patch": ClientTool(
        _PATCH_HELP,
        _object(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
        "operation",
        _patch,
        {},
    ),
    "tool_search": ClientTool(
        "Finds more tools, which can then be called.",
        _object(["query"], query=_TEXT),
        "arguments",
        dict,
        {"execution": "client"},
    ),
}


def client_tool_of(item_type: str) -> str | None:
    """The tool whose call or output an item of this type is."""
    name = item_type.removesuffix("_output").removesuffix("_call")
    return name if name != item_type and name in CLIENT_TOOLS else None


def arguments_of(name: str, field: Json) -> Json:
    """A call's arguments as the model wrote them, without what `write` filled in."""
    filled_in = CLIENT_TOOLS[name].write({})
    required = CLIENT_TOOLS[name].parameters["required"]
    return {k: v for k, v in field.items() if k in required or v != filled_in.get(k)}

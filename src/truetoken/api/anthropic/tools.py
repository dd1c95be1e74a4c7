"""Turns Anthropic's tools into plain functions, those that it defines itself included."""

import json
import reprlib

from truetoken.api.common.conversation import ConversationReader
from truetoken.api.common.tool_set import Json, function_tool
from truetoken.chat.json_fields import text_field

_READ_KEYS = {"type", "name", "strict", "defer_loading", "input_examples", "cache_control"}
_CUSTOM_KEYS = _READ_KEYS | {"description", "input_schema", "eager_input_streaming"}

_TEXT: Json = {"type": "string"}
_ON_FILES: Json = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": {"type": "integer"}},
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": {"type": "integer"},
    "insert_text": _TEXT,
}
_EDITS = ["view", "create", "str_replace", "insert"]
_EDITS_HELP = (
    "view shows the file or folder at path, or the lines of view_range. create writes file_text. "
    "str_replace puts new_str in place of old_str, which must occur once. insert puts insert_text "
    "after the line insert_line."
)
# The client runs these. Their types end in a date, and they come with no description or schema.
_CLIENT_TOOLS: dict[str, tuple[str, Json]] = {
    "bash": (
        "Runs a command in a lasting shell and returns its output, or restarts that shell.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": (
        f"Reads and edits files. {_EDITS_HELP}",
        {"command": _TEXT | {"enum": _EDITS}, **_ON_FILES},
    ),
    "memory": (
        f"Keeps notes between conversations, in files under /memories. {_EDITS_HELP} "
        "delete removes path, and rename moves old_path to new_path.",
        {
            "command": _TEXT | {"enum": [*_EDITS, "delete", "rename"]},
            **_ON_FILES,
            "old_path": _TEXT,
            "new_path": _TEXT,
        },
    ),
}


def read_tool(tool: Json, where: str, reader: ConversationReader) -> Json | None:
    """The function that the model sees, or None for a tool that is not offered here."""
    kind = str(tool.get("type") or "custom")
    if kind == "custom":
        reader.name_others(tool, _CUSTOM_KEYS, where)
        description, schema = tool.get("description"), tool.get("input_schema")
    elif own := _CLIENT_TOOLS.get(kind.rpartition("_")[0]):
        reader.name_others(tool, _READ_KEYS, where)
        required = [] if kind.startswith("bash") else ["command"]
        description, schema = own[0], {"type": "object", "properties": own[1], "required": required}
    else:
        reader.warn(f"The tool {reprlib.repr(kind)} was left out: it is not offered here.")
        return None
    if examples := tool.get("input_examples"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        description = f"{description}\n\n{shown}" if description else shown
    return function_tool(text_field(tool, "name", where), description, schema, tool.get("strict"))


def is_hosted_search(tool: Json) -> bool:
    return str(tool.get("type")).startswith("tool_search_tool")

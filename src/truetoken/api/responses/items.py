"""Reads input items, and the output items of earlier responses, as messages."""

import reprlib
from collections.abc import Callable
from dataclasses import replace

from truetoken.api.responses.tools import custom_arguments, flat_name
from truetoken.api.turns import Json, fault, objects, text_field
from truetoken.service import Message, ToolCall

_TEXT_KEYS = dict.fromkeys(
    ("input_text", "output_text", "text", "summary_text", "reasoning_text"), "text"
) | {"refusal": "refusal"}
_MAX_JOINED = 1024  # items in one message; the next one starts another


def add_item(messages: list[Message], item: Json, where: str, warn: Callable[[str], None]) -> None:
    """The reasoning, text and calls of one reply are separate items, and make one message."""
    match item.get("type") or "message":
        case "message":
            role, text = text_field(item, "role", where), _text(item, "content", where)
            _add(messages, Message(role=role, content=text))
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            if item.get(key):
                messages.append(Message(role="assistant", reasoning=_text(item, key, where)))
        case "function_call" | "custom_tool_call" as kind:
            if kind == "function_call":
                arguments = text_field(item, "arguments", where)
            else:
                arguments = custom_arguments(text_field(item, "input", where))
            call_id, name = text_field(item, "call_id", where), flat_name(item, where)
            call = ToolCall(id=call_id, name=name, arguments=arguments)
            _add(messages, Message(role="assistant", tool_calls=(call,)))
        case "function_call_output" | "custom_tool_call_output":
            call_id, text = text_field(item, "call_id", where), _text(item, "output", where)
            messages.append(Message(role="tool", content=text, tool_call_id=call_id))
        case str(kind) if kind.endswith(("_call", "_output")):
            warn(f"Items of the type {reprlib.repr(kind)} were left out: they are a hosted tool's.")
        case kind:
            raise fault(where, f"has the type {reprlib.repr(kind)}, which is not supported")


def _add(messages: list[Message], new: Message) -> None:
    last = messages[-1] if messages else Message(role="")
    is_same_reply = last.content is None or new.content is None or bool(last.tool_calls)
    if (
        last.role == new.role == "assistant"
        and is_same_reply
        and len(last.tool_calls) < _MAX_JOINED
    ):
        content = (last.content or "") + (new.content or "") or last.content
        messages[-1] = replace(last, content=content, tool_calls=last.tool_calls + new.tool_calls)
    else:
        messages.append(new)


def _text(item: Json, key: str, where: str) -> str:
    if not isinstance(item.get(key), list):
        return text_field(item, key, where)
    texts = []
    for part, place in objects(item[key], f"{where}.{key}"):
        if (kind := text_field(part, "type", place)) not in _TEXT_KEYS:
            raise fault(place, f"has the type {reprlib.repr(kind)}; only text is supported")
        texts.append(text_field(part, _TEXT_KEYS[kind], place))
    return "\n".join(texts)

"""Reads Anthropic's messages, whose content is a list of blocks."""

import json
import reprlib
from collections.abc import Iterator

from truetoken.api.turns import Json, fault, objects, text_field
from truetoken.service import Message, ToolCall

# Claude Code puts this line first. It changes with each request, and would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def read_system(system: object) -> list[Message]:
    texts = [text for text in _texts(system, "system") if not text.startswith(_BILLING_HEADER)]
    return [Message(role="system", content="\n".join(texts))] if any(texts) else []


def read_turn(given: Json, where: str) -> Iterator[Message]:
    """A user's turn gives a message for each tool's result, and then one for its own text."""
    role = text_field(given, "role", where)
    texts, thoughts, calls, has_results = [], [], [], False
    for block, place in _blocks(given.get("content"), f"{where}.content"):
        match block.get("type"), role:
            case "tool_result", "user":
                has_results = True
                text = "\n".join(_texts(block.get("content") or "", f"{place}.content"))
                if block.get("is_error") and not text.startswith("Error"):
                    text = f"Error: {text}"
                call_id = text_field(block, "tool_use_id", place)
                yield Message(role="tool", content=text, tool_call_id=call_id)
            case "tool_use", "assistant":
                if not isinstance(block.get("input"), dict):
                    raise fault(f"{place}.input", "must be an object")
                call_id, name = (text_field(block, key, place) for key in ("id", "name"))
                arguments = json.dumps(block["input"], ensure_ascii=False)
                calls.append(ToolCall(id=call_id, name=name, arguments=arguments))
            case "thinking", "assistant":
                thoughts.append(text_field(block, "thinking", place))
            case "redacted_thinking", "assistant":
                pass  # only its maker can read it
            case _:
                texts.append(_text(block, place))
    if texts or not has_results:
        yield Message(
            role=role,
            content="\n".join(texts) if texts or not calls else None,
            reasoning="\n".join(thoughts) or None,
            tool_calls=tuple(calls),
        )


def _blocks(content: object, where: str) -> Iterator[tuple[Json, str]]:
    return objects(
        [{"type": "text", "text": content}] if isinstance(content, str) else content, where
    )


def _texts(content: object, where: str) -> list[str]:
    return [_text(*each) for each in _blocks(content, where)]


def _text(block: Json, where: str) -> str:
    if block.get("type") != "text":
        kind = reprlib.repr(block.get("type"))
        raise fault(where, f"has the type {kind}, which is not supported there")
    return text_field(block, "text", where)

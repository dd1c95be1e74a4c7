"""Reads Anthropic's messages, whose content is a list of blocks."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from truetoken.api.anthropic.tools import is_hosted_search, read_tool
from truetoken.api.common.body import Body
from truetoken.api.common.conversation import ConversationReader
from truetoken.api.common.tool_set import Json
from truetoken.chat.content import ContentPart, is_question, read_content
from truetoken.chat.json_fields import fault, object_field, objects, text_field
from truetoken.service import Message, MessageToolCall
from truetoken.service.workers import stop_if_abandoned

# Claude Code puts this first. It changes with each request, and would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*\w+=[^;\s]*;?)+\s*")
_READ_KEYS = {
    kind: {"type", "cache_control", *keys.split()}
    for kind, keys in {
        "text": "text parsed_output",
        "thinking": "thinking signature",
        "tool_use": "id name input caller",
        "tool_result": "tool_use_id content is_error status",
        "mcp_tool_use": "id name input server_name",
        "mcp_tool_result": "tool_use_id content is_error",
        "document": "source title context",
        "search_result": "source title content",
        "tool_reference": "tool_name",
        "tool_addition": "tool",
        "tool_removal": "tool",
        "compaction": "content encrypted_content signature tool_changes",
    }.items()
}
_NOT_TEXT = ("image", "document", "container_upload")
# Like the results of hosted tools, these mean something only to the server that made them.
_HOSTED_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_listing", "fallback")


class BlockReader(ConversationReader):
    def __init__(self, body: Body, max_chars: int) -> None:
        super().__init__(body, max_chars)
        self._has_hosted_search = False
        self._until_next_user: list[int] = []  # places of system messages that a user's will end
        self._ended: set[int] = set()

    def read_head(self, system: object, tools: object) -> None:
        """Reads the request's `system` and `tools`."""
        for tool, where in objects(tools, "tools"):
            self._has_hosted_search |= is_hosted_search(tool)
            if function := read_tool(tool, where, self):
                self.tool_set.declare_once(function, is_deferred=bool(tool.get("defer_loading")))
        self.add_note(*(_BILLING_HEADER.sub("", text) for text in self._texts(system, "system")))

    def read_turns(self, turns: object) -> None:
        for turn, where in objects(turns, "messages"):
            stop_if_abandoned()
            self.begin_message(role := text_field(turn, "role", where))
            if role == "system":
                self._read_system_turn(turn, where)
                continue
            self.name_others(turn, ("role", "content"), where)
            if role == "user":
                self._ended.update(self._until_next_user)
                self._until_next_user.clear()
            self.messages += self._messages(role, turn.get("content"), f"{where}.content")

    def read_reply(self, content: list[Json]) -> None:
        """Reads a stored reply of ours, which goes on from an assistant's last message."""
        self.begin_message("assistant")
        (reply,) = self._messages("assistant", content, "content")
        if is_prefill(self.messages):
            begun = self.messages.pop().content or ""
            reply = replace(reply, content=begun + (reply.content or "") or reply.content)
        self.messages.append(reply)

    def finish(self) -> None:
        super().finish()
        self.messages = [m for place, m in enumerate(self.messages) if place not in self._ended]
        can_load = self.tool_set.listed and not self._has_hosted_search
        if not can_load and self.tool_set.list_deferred():
            self.warn("defer_loading has no effect without a search tool of the client's.")

    def _read_system_turn(self, turn: Json, where: str) -> None:
        self.name_others(turn, ("role", "content", "clear_at", "output_config"), where)
        self.read_effort(turn, "output_config", where)
        texts = self._texts(turn.get("content") or [], f"{where}.content")
        texts = [_BILLING_HEADER.sub("", text) for text in texts]
        if any(texts) and turn.get("clear_at") == "next_user_message":
            self._until_next_user.append(len(self.messages))
        self.add_note(*texts)

    def _messages(self, role: str, content: object, where: str) -> Iterator[Message]:
        """A message for each tool's result, and then one for the turn's own text."""
        parts = list(self._blocks(content, where))
        has_results = any(part.kind == "tool_result" for part in parts)
        asks = is_question(role, follows_tool_result=has_results)
        texts, thoughts, calls = list[str](), list[str](), list[MessageToolCall]()

        def own_message() -> Message:
            message = Message(
                role=role,
                content="\n".join(texts) if texts or not calls else None,
                reasoning="\n".join(thoughts) or None,
                tool_calls=tuple(calls),
            )
            for each in (texts, thoughts, calls):
                each.clear()
            return message

        for part in parts:
            block, place = part.fields, part.where
            match part.kind, role:
                case "tool_result", "user":
                    yield self._result(block, place)
                case "mcp_tool_result", "assistant":
                    has_results = True
                    yield from [own_message()] if calls else []
                    yield self._result(block, place)
                case "tool_use" | "mcp_tool_use", "assistant":
                    arguments = json.dumps(object_field(block, "input", place), ensure_ascii=False)
                    call_id, name = (text_field(block, key, place) for key in ("id", "name"))
                    calls.append(MessageToolCall(id=call_id, name=name, arguments=arguments))
                case "thinking", "assistant":
                    thoughts.append(text_field(block, "thinking", place))
                case _:
                    text = self._text(part, is_asked_about=asks)
                    texts += [] if text is None else [text]
        if texts or calls or not has_results:
            yield own_message()

    def _result(self, block: Mapping[str, Any], where: str) -> Message:
        text = "\n".join(self._texts(block.get("content") or "", f"{where}.content"))
        has_failed = block.get("is_error") or block.get("status") == "failed"
        if has_failed and not text.startswith("Error"):
            text = f"Error: {text}"
        elif block.get("status") == "running":
            text += "\nThe tool is still running."
        return Message(
            role="tool", content=text, tool_call_id=text_field(block, "tool_use_id", where)
        )

    def _blocks(self, content: object, where: str) -> Iterator[ContentPart]:
        for part in read_content(content, where):
            if part.kind in _READ_KEYS:
                self.name_others(part.fields, _READ_KEYS[part.kind], part.where)
            yield part

    def _texts(self, content: object, where: str, *, is_asked_about: bool = False) -> list[str]:
        parts = self._blocks(content, where)
        texts = (self._text(part, is_asked_about=is_asked_about) for part in parts)
        return [text for text in texts if text is not None]

    def _text(self, part: ContentPart, *, is_asked_about: bool) -> str | None:
        """What the model reads of a block, if anything."""
        block, where = part.fields, part.where
        match block:
            case {"type": "text"}:
                return part.text
            case {"type": "document", "source": {"type": "text"} as source}:
                return _titled(block, [text_field(source, "data", f"{where}.source")])
            case {"type": "document", "source": {"type": "content"} as source}:
                inner, place = source.get("content"), f"{where}.source.content"
                return _titled(block, self._texts(inner, place, is_asked_about=is_asked_about))
            case {"type": "search_result"}:
                texts = self._texts(block.get("content"), f"{where}.content")
                return _titled(block, [f"Source: {text_field(block, 'source', where)}", *texts])
            case {"type": "browser_state"}:
                return json.dumps({k: v for k, v in block.items() if k != "cache_control"})
            case {"type": "tool_reference"}:
                self._offer(name := text_field(block, "tool_name", where), where)
                return f"Found the tool {name}."
            case {"type": "tool_addition" | "tool_removal"}:
                self._change_tools(block, where)
                return None
            case {"type": "compaction"}:
                changes = self._texts(block.get("tool_changes") or [], f"{where}.tool_changes")
                summary = text_field(block, "content", where) if block.get("content") else ""
                return "\n".join([summary, *changes]) or None
        if (kind := part.kind) in _NOT_TEXT:
            return self.line_for(part, is_asked_about=is_asked_about)
        if kind in _HOSTED_BLOCKS or kind.endswith("_tool_result"):
            self.warn(f"Blocks of the type {reprlib.repr(kind)} were left out: none is made here.")
            return None
        raise fault(where, f"has the type {reprlib.repr(kind)}, which is not supported there")

    def _change_tools(self, block: Mapping[str, Any], where: str) -> None:
        tool, where = object_field(block, "tool", where), f"{where}.tool"
        match block["type"], tool.get("type"):
            case "tool_addition", "tool_definition":
                if function := read_tool(object_field(tool, "definition", where), where, self):
                    self.tool_set.offer(self.tool_set.declare(function))
            case "tool_addition", "tool_reference":
                self._offer(text_field(tool, "name", where), where)
            case "tool_removal", "tool_reference":
                self.tool_set.withdraw(text_field(tool, "name", where))
            case _:
                self.warn(f"{where} was ignored: it is no reference to a tool of the client's.")

    def _offer(self, name: str, where: str) -> None:
        if name in self.tool_set:
            self.tool_set.offer(name)
        else:
            self.warn(f"{where} refers to {reprlib.repr(name)}, which is not among tools.")


def is_prefill(messages: list[Message]) -> bool:
    """Whether the last message is the start of the reply."""
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls


def _titled(block: Mapping[str, Any], texts: list[str]) -> str:
    heads = (str(block[key]) for key in ("title", "context") if block.get(key))
    return "\n".join([*heads, *texts])

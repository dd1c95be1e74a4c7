"""Reads input items, and the output items of earlier responses, as messages."""

import base64
import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truetoken.api.common.body import Body
from truetoken.api.common.conversation import ConversationReader
from truetoken.api.common.tool_set import Json
from truetoken.api.openai.responses.client_tools import CLIENT_TOOLS, arguments_of, client_tool_of
from truetoken.api.openai.responses.tools import Tools, custom_arguments, flat_name
from truetoken.chat.content import is_question, read_content
from truetoken.chat.json_fields import fault, object_field, objects, text_field
from truetoken.service import Message, MessageToolCall

_TEXT_FILE = re.compile(r"data:text/[^,]{0,100};base64,")
# What a reply's item says of itself, or an SDK adds to it. None of it is meant for the model.
_ABOUT_AN_ITEM = {"type", "id", "status", "call_id", "caller", "created_by", "parsed_arguments"}
_ABOUT_A_PART = {"type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"}
_READ_KEYS = {
    kind: _ABOUT_AN_ITEM | set(keys.split())
    for kind, keys in {
        "message": "role content",
        "reasoning": "summary content encrypted_content",
        "function_call": "name namespace arguments",
        "custom_tool_call": "name namespace input",
        "function_call_output": "name namespace output",
        "custom_tool_call_output": "name output",
        "shell_call": "action environment",
        "shell_call_output": "output max_output_length",
        "local_shell_call": "action",
        "local_shell_call_output": "output",
        "apply_patch_call": "operation",
        "apply_patch_call_output": "output",
        "tool_search_call": "arguments execution",
        "tool_search_output": "tools execution",
        "mcp_call": "name server_label arguments output error",
        "additional_tools": "role tools",
        "configuration_update": "reasoning text tools",
        "current_time_reminder": "current_time",
    }.items()
}
# Like hosted tools' calls and outputs, these mean something only to the server that made them.
_HOSTED_ITEMS = (
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("program", "reasoning_deadline"),
)


@dataclass
class _Reply:
    """An assistant's message in the making: its reasoning, text and calls are separate items."""

    reasoning: str | None = None
    texts: list[str] = field(default_factory=list)
    calls: list[MessageToolCall] = field(default_factory=list)


class ItemReader(ConversationReader):
    def __init__(self, body: Body, max_chars: int) -> None:
        super().__init__(body, max_chars)
        self.tools = Tools(self)
        self.format: Json | None = None  # as the conversation itself last set it
        self._reply: _Reply | None = None

    def read(self, item: Json, where: str) -> None:
        kind = text_field(item, "type", where) if item.get("type") else "message"
        if kind in _READ_KEYS:
            self.name_others(item, _READ_KEYS[kind], where)
        match kind:
            case "message":
                self._read_message(item, where)
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                if item.get(key):
                    self._end_reply()
                    self._open_reply().reasoning = self._text(item, key, where)
                elif item.get("encrypted_content"):
                    self.warn(
                        f"{where}.encrypted_content was left out: only its maker can read it."
                    )
            case "function_call":
                self._add_call(item, flat_name(item, where), text_field(item, "arguments", where))
            case "custom_tool_call":
                arguments = custom_arguments(text_field(item, "input", where))
                self._add_call(item, flat_name(item, where), arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, self._text(item, "output", where))
            case "mcp_call":
                self._add_call(item, flat_name(item, where), text_field(item, "arguments", where))
                self._add_result(item, str(item.get("output") or item.get("error") or ""))
            case _ if (name := client_tool_of(kind)) and kind in _READ_KEYS:
                self._read_client_item(name, item, where)
            case "additional_tools":
                for each in objects(item.get("tools"), f"{where}.tools"):
                    self.tools.arrive(*each, may_defer=True)
            case "configuration_update":
                self._read_update(item, where)
            case "current_time_reminder":
                self.add_note(f"The time is now {text_field(item, 'current_time', where)}.")
            case "compaction":
                self.add_note(self.stand_in("compacted history", where, is_asked_about=False))
            case _ if kind.endswith(("_call", "_output")) or kind in _HOSTED_ITEMS:
                self.warn(
                    f"Items of the type {reprlib.repr(kind)} were left out: no tool is hosted."
                )
            case _:
                raise fault(where, f"has the type {reprlib.repr(kind)}, which is not supported")

    def add_note(self, *lines: str) -> None:
        self._end_reply()
        super().add_note(*lines)

    def finish(self) -> None:
        self._end_reply()
        super().finish()

    def _read_message(self, item: Json, where: str) -> None:
        self.begin_message(role := text_field(item, "role", where))
        follows_result = not self._reply and [m.role for m in self.messages[-1:]] == ["tool"]
        asks = is_question(role, follows_tool_result=follows_result)
        text = self._text(item, "content", where, is_asked_about=asks)
        if role != "assistant" or (self._reply and self._reply.texts and not self._reply.calls):
            self._end_reply()
        if role == "assistant":
            self._open_reply().texts.append(text)
        else:
            self.messages.append(Message(role=role, content=text))

    def _read_client_item(self, name: str, item: Json, where: str) -> None:
        if item["type"].endswith("_call"):
            arguments = arguments_of(name, object_field(item, CLIENT_TOOLS[name].key, where))
            self._add_call(item, name, json.dumps(arguments, ensure_ascii=False))
        elif name == "tool_search":
            found = list(objects(item.get("tools"), f"{where}.tools"))
            for each in found:
                self.tools.arrive(*each)
            names = ", ".join(str(tool.get("name") or tool["type"]) for tool, _ in found)
            self._add_result(item, f"Found: {names or 'nothing'}")
        elif name == "shell":
            runs = objects(item.get("output"), f"{where}.output")
            self._add_result(item, "\n".join(self._shell_output(*each) for each in runs))
        else:
            text = self._text(item, "output", where) if item.get("output") else ""
            failed = item.get("status") == "failed"
            self._add_result(item, f"Error: {text}" if failed else text or "Done.")

    def _shell_output(self, run: Json, where: str) -> str:
        self.name_others(run, ("stdout", "stderr", "outcome", "created_by"), where)
        texts = [text_field(run, key, where) for key in ("stdout", "stderr") if run.get(key)]
        code = object_field(run, "outcome", where).get("exit_code")
        ending = "The command timed out." if code is None else f"Exit code: {code}"
        return "\n".join([*(text.removesuffix("\n") for text in texts), ending])

    def _read_update(self, item: Json, where: str) -> None:
        self.read_effort(item, "reasoning", where)
        if item.get("text") is not None:
            self.format = object_field(object_field(item, "text", where), "format", f"{where}.text")
        if item.get("tools") is not None:
            self.tools.update(object_field(item, "tools", where), f"{where}.tools")

    def _add_call(self, item: Json, name: str, arguments: str) -> None:
        self._open_reply().calls.append(
            MessageToolCall(id=_call_id(item), name=name, arguments=arguments)
        )

    def _add_result(self, item: Json, text: str) -> None:
        self._end_reply()
        self.messages.append(Message(role="tool", content=text, tool_call_id=_call_id(item)))

    def _open_reply(self) -> _Reply:
        self.begin_message("assistant")
        self._reply = self._reply or _Reply()
        return self._reply

    def _end_reply(self) -> None:
        if reply := self._reply:
            text, calls = "".join(reply.texts) if reply.texts else None, tuple(reply.calls)
            self.messages.append(
                Message(role="assistant", content=text, reasoning=reply.reasoning, tool_calls=calls)
            )
        self._reply = None

    def _text(self, item: Json, key: str, where: str, *, is_asked_about: bool = False) -> str:
        if not isinstance(item.get(key), list):
            return text_field(item, key, where)
        texts = []
        for part in read_content(item[key], f"{where}.{key}"):
            if (text := part.text) is not None:
                self.name_others(part.fields, {*_ABOUT_A_PART, *part.text_keys}, part.where)
            elif part.kind == "input_file" and (text := _text_of_file(part.fields)) is not None:
                self.name_others(part.fields, _ABOUT_A_PART | {"filename", "file_data"}, part.where)
            else:
                text = self.line_for(part, is_asked_about=is_asked_about)
            texts.append(text)
        return "\n".join(texts)


def _call_id(item: Json) -> str | None:
    """The item's `call_id`, or else its `id`, as in the output of a local shell's call."""
    found = item.get("call_id") or item.get("id")
    return None if found is None else str(found)


def _text_of_file(part: Mapping[str, Any]) -> str | None:
    """The name and the content of a file that was sent inline, if it is text."""
    if not (head := _TEXT_FILE.match(data := str(part.get("file_data")))):
        return None
    try:
        text = base64.b64decode(data[head.end() :], validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    return f"{part['filename']}\n{text}" if part.get("filename") else text

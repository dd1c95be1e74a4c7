"""Fits a conversation to one template: its roles, its shapes, and what it does about tools."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, product
from typing import Any

from truetoken.chat.format import CallFormat
from truetoken.chat.formats.hermes import END_RESULT, HERMES, RESULT
from truetoken.chat.jinja import Template
from truetoken.chat.messages import SYSTEM_ROLES, Message, ToolCall
from truetoken.chat.parsers import Parsers
from truetoken.errors import InvalidRequestError

Fields = dict[str, Any]  # a message as a template reads it
Mark = Callable[[Any], Any]  # keeps control-token text in a caller's data from becoming the token

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# Signs of call formats that we cannot read, and whose templates would teach them to the model.
_FOREIGN = ("<function=", "<arg_key>", "<|channel|>", "tool▁call", "<|tool_call")
_INSTRUCTIONS = """\
You can call functions. Each line between these tags describes one:
<tools>
%s
</tools>
To call a function, %s"""
_HOW_IN_HERMES = """\
write its name and arguments as JSON between tags, once for each call:
<tool_call>
{"name": <function name>, "arguments": <arguments as a JSON object>}
</tool_call>"""
_EXAMPLE = ToolCall(name="function_name", arguments={"parameter_name": "value"})


class Dialect:
    """Where the template would not show tools, calls or results, they are written as text."""

    def __init__(self, template: Template, mark: Mark, parsers: Parsers) -> None:
        self.template, self._mark, source = template, mark, template.source
        has_tools = "tools" in template.variables
        found = parsers.calls(source) if has_tools or parsers.tool_call_parser else None
        is_foreign = found is None and any(sign in source for sign in _FOREIGN)
        self.calls, self.reasoning = found or HERMES, parsers.reasoning(source)
        self.shows_tools = has_tools and not is_foreign
        self._shows_calls = "tool_calls" in source and not is_foreign
        if self._shows_calls and not has_tools:  # it may name calls only to refuse them
            self._shows_calls = any(map(self._shows_result_of, (True, False)))

    def message_variants(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]] | None
    ) -> Iterator[list[Fields]]:
        """The ways to write the same conversation, the usual one first. All of them are marked.

        Most templates want a call's arguments as an object, and some as text. Some cannot do
        without a content, and Llama 3's takes one call to a message.
        """
        messages = [self._with_known_role(m, f"messages[{n}]") for n, m in enumerate(messages)]
        messages = self.calls.adapt(messages)
        if any(m.role == "tool" for m in messages) and not self._shows_results:
            messages = _with_results_as_text(messages)
        if any(m.role in SYSTEM_ROLES for m in messages[1:]) and self._drops_later_systems:
            messages = _with_systems_first(messages)
        if tools and not self.shows_tools:
            messages = _with_tools(messages, tools, self.calls)
        parsings = (True, False) if any(m.tool_calls for m in messages) else (True,)
        fillings = (False, True) if any(m.content is None for m in messages) else (False,)
        seen = []
        for arranged in _arrangements(messages):
            for chat in (arranged, _one_call_each(arranged)):
                if chat not in seen:
                    seen.append(chat)
                    for parses, fills in product(parsings, fillings):
                        yield [self._fields(message, parses, fills) for message in chat]

    @cached_property
    def _shows_results(self) -> bool:
        """A template that shows tools and no calls, as Granite's and SmolLM3's do, usually does."""
        if self._shows_calls or not self.shows_tools:
            return self._shows_calls
        return self._shows_result_of(parses_arguments=True)

    def _shows_result_of(self, parses_arguments: bool) -> bool:
        call = _call_fields(_EXAMPLE, parses_arguments)
        chat: list[Fields] = [
            {"role": role, "content": f"({role})"} for role in ("user", "assistant", "tool")
        ]
        chat[1]["tool_calls"] = [call]
        return "(tool)" in (self.template.probe(chat) or "")

    @cached_property
    def _drops_later_systems(self) -> bool:
        roles = ("system", "user", "assistant", "system", "user")
        text = self.template.probe([{"role": r, "content": f"({n})"} for n, r in enumerate(roles)])
        return text is None or "(0)" not in text or "(3)" not in text

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models show a content only if it is a list."""
        texts = (
            self.template.probe([{"role": "user", "content": content}]) or ""
            for content in ("(probe)", [{"type": "text", "text": "(probe)"}])
        )
        return ["(probe)" in text for text in texts] == [False, True]

    def as_content(self, message: Fields) -> Fields:
        """The message, with its text in the shape that the template reads."""
        if "content" not in message or not self._needs_parts:
            return message
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def _with_known_role(self, message: Message, where: str) -> Message:
        # Templates paste the role between pieces of their own, which could form a control token.
        if message.role not in _ROLES and message.role not in self.template.roles:
            roles = ", ".join(dict.fromkeys((*_ROLES, *sorted(self.template.roles))))
            fault = f"{where} has the role {reprlib.repr(message.role)}; use one of {roles}."
            raise InvalidRequestError(fault, "messages")
        if message.role == "developer" and "developer" not in self.template.constants:
            return replace(message, role="system")
        return message

    def _fields(self, message: Message, parses_arguments: bool, fills_content: bool) -> Fields:
        calls = [_call_fields(call, parses_arguments) for call in message.tool_calls]
        fields = {
            "role": message.role,
            "content": (message.content or "") if fills_content else message.content,
            # Some templates ask only whether the key is there.
            "tool_calls": calls if calls and self._shows_calls else None,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning),
            **message.extra,
        }
        marked: Fields = self._mark({k: v for k, v in fields.items() if v is not None})
        if message.tool_calls and not self._shows_calls:
            form = self.calls
            blocks = (
                form.opener + self._mark(b) + form.closer for b in form.write(message.tool_calls)
            )
            marked["content"] = "\n".join(filter(None, (marked.get("content"), *blocks)))
        return marked


def tool_variants(tools: list[Fields] | None) -> list[list[Fields] | None]:
    """Some templates cannot do without a description or parameters."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    filled = tools and [
        tool
        | {
            "function": tool["function"]
            | {k: tool["function"].get(k) or v for k, v in usual.items()}
        }
        for tool in tools
    ]
    return [tools] if filled == tools else [tools, filled]


def _call_fields(call: ToolCall, parses_arguments: bool) -> Fields:
    function = {"name": call.name, "arguments": call.value if parses_arguments else call.text}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Then for templates that want roles to alternate, one system message, or none at all."""
    yield messages
    yield _merged(messages)
    yield (messages := _merged(_with_systems_first(messages)))
    if messages[0].role in SYSTEM_ROLES:
        yield _merged([replace(messages[0], role="user"), *messages[1:]])


def _merged(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one message. Each tool's result keeps its own."""
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        merged += run if role == "tool" or len(run) == 1 else [_joined(run)]
    return merged


def _joined(messages: list[Message]) -> Message:
    reasoning = "\n\n".join(str(m.reasoning) for m in messages if m.reasoning)
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning=reasoning or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )


def _with_systems_first(messages: list[Message]) -> list[Message]:
    systems = [message for message in messages if message.role in SYSTEM_ROLES]
    others = [message for message in messages if message.role not in SYSTEM_ROLES]
    return [replace(_joined(systems), role="system"), *others] if systems else others


def _with_tools(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat
) -> list[Message]:
    example = f"write it like this:\n{form.opener}{form.write([_EXAMPLE])[0]}{form.closer}"
    lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    text = _INSTRUCTIONS % (lines, _HOW_IN_HERMES if form is HERMES else example)
    first, *rest = messages
    if first.role in SYSTEM_ROLES:
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message(role="system", content=text), *messages]


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of tools' results becomes one message of the user's."""
    written: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"{RESULT}\n{result.content}\n{END_RESULT}" for result in group)
            written.append(Message(role="user", content="\n".join(results)))
        else:
            written += group
    return written


def _one_call_each(messages: list[Message]) -> list[Message]:
    split = []
    for message in messages:
        split.append(replace(message, tool_calls=message.tool_calls[:1]))
        split += (Message(role=message.role, tool_calls=(c,)) for c in message.tool_calls[1:])
    return split

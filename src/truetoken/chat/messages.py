"""Puts chat messages into the shapes that templates are written for."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from truetoken.chat.jinja import Template
from truetoken.errors import InvalidRequestError

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


def prepare(messages: Sequence[Mapping[str, Any]], template: Template) -> list[Message]:
    """Checked copies, without null fields, in the roles and content type that `template` knows."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    return [_prepare(message, f"messages[{n}]", template) for n, message in enumerate(messages)]


def message_variants(messages: list[Message]) -> Iterator[list[Message]]:
    """The ways to write the same messages, the usual one first.

    Most templates want a tool call's arguments as an object, where OpenAI sends JSON text. Some
    want the text, some cannot do without a content, and Llama 3's takes one call to a message.
    """
    seen: list[list[Message]] = []
    for chat in ([_parse_arguments(message) for message in messages], messages):
        for spelling in (
            chat,
            [message | {"content": message.get("content", "")} for message in chat],
        ):
            if spelling not in seen:
                seen.append(spelling)
                yield spelling
    if any(len(message.get("tool_calls", ())) > 1 for message in messages):
        yield from message_variants(
            [part for message in messages for part in _one_call_each(message)]
        )


def append_to_last(messages: list[Message], text: str) -> list[Message]:
    """The messages, with `text` at the end of the last one's content."""
    content = messages[-1].get("content")
    if isinstance(content, str):
        content += text
    elif content:
        content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + text}]
    else:
        message = "continue_final_message needs a last message that has content."
        raise InvalidRequestError(message, "continue_final_message")
    return [*messages[:-1], {**messages[-1], "content": content}]


def text_of(message: Mapping[str, Any]) -> str:
    """The content of a message that `prepare` has accepted."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(_texts_of(content, "a message"))


def turn_starts(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """A turn is a user's message and all that answers it, so no call is parted from its result."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def without_turns_before(
    messages: Sequence[Mapping[str, Any]], start: int
) -> list[Mapping[str, Any]]:
    """The messages from `start` on, behind the system messages that came earlier."""
    return [*(m for m in messages[:start] if m["role"] in SYSTEM_ROLES), *messages[start:]]


def _prepare(given: object, where: str, template: Template) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role.", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    # Templates paste the role between pieces of their own, which could spell a control token.
    if message["role"] not in _ROLES and message["role"] not in template.roles:
        known = ", ".join(dict.fromkeys((*_ROLES, *sorted(template.roles))))
        role = reprlib.repr(message["role"])
        raise InvalidRequestError(f"{where} has the role {role}; use one of {known}.", "messages")
    if message["role"] == "developer" and "developer" not in template.constants:
        message["role"] = "system"
    _check_calls(message, where)
    content = message.get("content")
    if content is None and message["role"] != "assistant":
        raise InvalidRequestError(f"{where} has no content.", "messages")
    if content is not None and not isinstance(content, str):
        texts = _texts_of(content, where)
        parts = [{"type": "text", "text": text} for text in texts]
        message["content"] = parts if parts and template.reads_parts else "".join(texts)
    # Templates and clients disagree on this field's name.
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _check_calls(message: Message, where: str) -> None:
    if "function_call" in message:
        raise InvalidRequestError(f"{where} has a function_call; use tool_calls.", "messages")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list | tuple) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) for call in calls
    ):
        fault = f"{where}.tool_calls must be a list of objects, each with a function."
        raise InvalidRequestError(fault, "messages")
    if not calls:  # some templates ask only whether the key is there
        message.pop("tool_calls", None)


def _one_call_each(message: Message) -> list[Message]:
    first, *others = [{"tool_calls": [call]} for call in message.get("tool_calls", ())] or [{}]
    return [message | first, *({"role": message["role"], **other} for other in others)]


def _texts_of(content: object, where: str) -> list[str]:
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where}.content must be text or a list of parts.", "messages")
    texts = []
    for number, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                message = f"{where}.content[{number}] is no text part; only text is supported."
                raise InvalidRequestError(message, "messages")
    return texts


def _parse_arguments(message: Message) -> Message:
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return message
    return message | {"tool_calls": [_parse_call(call) for call in calls]}


def _parse_call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text or "{}")
            except ValueError:
                return call
            if isinstance(arguments, dict):
                return {**call, "function": {**function, "arguments": arguments}}
    return call

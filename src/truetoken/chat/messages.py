"""A conversation as typed values, and how OpenAI's message objects are read into them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truetoken.errors import InvalidRequestError

SYSTEM_ROLES = ("system", "developer")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients differ, as templates do
_READ_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", *_REASONING_KEYS})


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str | None = None
    name: str
    arguments: str | Mapping[str, Any]  # JSON text, or the object

    @property
    def text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments or "{}"
        return json.dumps(self.arguments, ensure_ascii=False)

    @property
    def value(self) -> str | Mapping[str, Any]:
        """The arguments as an object, or their text if it holds none."""
        try:
            value = json.loads(self.text) if isinstance(self.arguments, str) else self.arguments
        except ValueError:
            return self.arguments
        return value if isinstance(value, Mapping) else self.arguments

    @property
    def items(self) -> list[tuple[str, Any]]:
        return list(value.items()) if isinstance(value := self.value, Mapping) else []


@dataclass(frozen=True, kw_only=True)
class Message:
    role: str
    content: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool's message answers
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name`; the template gets it


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, and how the template is to render it. Mappings have OpenAI's chat shapes."""

    messages: Sequence[Message | Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None  # under "none" the model sees no tools
    parallel_tool_calls: bool | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # left out: yes, unless the last message goes on
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None  # -1 is no limit
    date: datetime.date | None = None  # what the template prints as today


def left_out(kind: str) -> str:
    """The line that stands for content which the model cannot take, such as an `image`."""
    return f"[{kind} left out: this model reads only text]"


def read_messages(given: Sequence[object]) -> list[Message]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    return [read_message(message, f"messages[{n}]") for n, message in enumerate(given)]


def read_message(given: object, where: str = "a message") -> Message:
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role.", "messages")
    fields = {key: value for key, value in given.items() if value is not None}
    if "function_call" in fields:
        raise InvalidRequestError(f"{where} has a function_call; use tool_calls.", "messages")
    if "content" not in fields and fields["role"] != "assistant":
        raise InvalidRequestError(f"{where} has no content.", "messages")
    return Message(
        role=fields["role"],
        content=_read_content(fields["content"], where) if "content" in fields else None,
        reasoning=next((fields[key] for key in _REASONING_KEYS if key in fields), None),
        tool_calls=_read_calls(fields.get("tool_calls", ()), where),
        tool_call_id=fields.get("tool_call_id"),
        extra={key: value for key, value in fields.items() if key not in _READ_KEYS},
    )


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """A turn is a user's message and all that answers it, so no call is parted from its result."""
    return [index for index, message in enumerate(messages) if message.role == "user"]


def without_turns_before(messages: Sequence[Message], start: int) -> list[Message]:
    """The messages from `start` on, behind the system messages that came earlier."""
    return [*(m for m in messages[:start] if m.role in SYSTEM_ROLES), *messages[start:]]


def _read_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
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
    return "\n".join(texts)


def _read_calls(calls: Any, where: str) -> tuple[ToolCall, ...]:
    if not isinstance(calls, list | tuple) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) for call in calls
    ):
        fault = f"{where}.tool_calls must be a list of objects, each with a function."
        raise InvalidRequestError(fault, "messages")
    return tuple(
        ToolCall(
            id=call.get("id"),
            name=call["function"].get("name") or "",
            arguments=call["function"].get("arguments") or "{}",
        )
        for call in calls
    )

"""Rearranges a conversation for templates that would refuse it, or drop a part of it.

A change depends only on a message and its neighbours. A chat that grows therefore keeps the tokens
of its earlier turns, and with them its place in the cache.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from truetoken.chat.formats.base import CallFormat
from truetoken.chat.formats.hermes import END_RESULT, HERMES, RESULT
from truetoken.chat.messages import SYSTEM_ROLES, Message, MessageToolCall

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
_EXAMPLE = MessageToolCall(name="function_name", arguments={"parameter_name": "value"})
# For templates that insist on a turn of each side. Some of them refuse an empty one.
_ASSISTANTS_TURN = Message(role="assistant", content="Noted.")
_USERS_TURN = Message(role="user", content="Begin.")


def fallbacks(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the conversation, and then forms of it for ever stricter templates."""
    yield messages
    yield merged(messages)
    yield (messages := _with_missing_turns(merged(with_later_systems_as_text(messages))))
    yield merged(with_system_as_user(messages))


def merged(messages: list[Message]) -> list[Message]:
    """Joins neighbouring messages of one role. Tools' results are never joined."""
    found: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        found += run if role == "tool" else [_joined(run)]
    return found


def num_leading_systems(messages: Sequence[Message]) -> int:
    return len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages)))


def with_one_leading_system(messages: list[Message]) -> list[Message]:
    if (count := num_leading_systems(messages)) < 2:
        return messages
    return [replace(_joined(messages[:count]), role="system"), *messages[count:]]


def with_later_systems_as_text(
    messages: list[Message], is_kept: Callable[[str], bool] = lambda role: False
) -> list[Message]:
    """Turns each system message after the start into tagged text, in the same place.

    It becomes a user's message or, after a tool's result, the end of that. A user's message there
    would begin a new turn, at which templates rewrite the last one without its reasoning.
    """
    count = num_leading_systems(messages)
    runs = [[message] for message in messages[:count]]
    for message in messages[count:]:
        if message.role not in SYSTEM_ROLES or is_kept(message.role):
            runs.append([message])
            continue
        text = replace(message, role="user", content=f"<system>\n{message.content}\n</system>")
        if runs[-1][0].role == "tool":
            runs[-1].append(text)
        else:
            runs.append([text])
    return list(map(_joined, runs))


def with_system_as_user(messages: list[Message], *, in_last: bool = False) -> list[Message]:
    """Moves the leading system messages to the start of the first user's message, or the last."""
    if not (count := num_leading_systems(messages)):
        return messages
    systems, rest = messages[:count], messages[count:]
    users = [n for n, message in enumerate(rest) if message.role == "user"]
    if not users or (users[0] and not in_last):
        return [replace(_joined(systems), role="user"), *rest]
    at = users[-1 if in_last else 0]
    user = replace(rest[at], content=_joined([*systems, rest[at]]).content)
    return [*rest[:at], user, *rest[at + 1 :]]


def with_tools_as_text(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat
) -> list[Message]:
    how = _HOW_IN_HERMES if form is HERMES else f"write it like this:\n{form.write([_EXAMPLE])}"
    text = _INSTRUCTIONS % ("\n".join(json.dumps(t, ensure_ascii=False) for t in tools), how)
    first, *rest = messages
    if first.role in SYSTEM_ROLES:
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Message(role="system", content=text), *messages]


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    def written(message: Message) -> Message:
        text = "\n".join(filter(None, (message.content, form.write(message.tool_calls))))
        return replace(message, content=text, tool_calls=())

    return [written(message) if message.tool_calls else message for message in messages]


def with_results_as_text(messages: list[Message], *, only_orphans: bool = False) -> list[Message]:
    """Turns each run of tools' results into one user's message. An orphan follows no call."""
    written: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result and not (only_orphans and written and written[-1].tool_calls):
            results = (f"{RESULT}\n{result.content}\n{END_RESULT}" for result in group)
            written.append(Message(role="user", content="\n".join(results)))
        else:
            written += group
    return written


def with_text_apart_from_calls(messages: list[Message]) -> list[Message]:
    apart = []
    for message in messages:
        if message.content and message.tool_calls:
            calls = Message(role=message.role, tool_calls=message.tool_calls)
            apart += [replace(message, tool_calls=()), calls]
        else:
            apart.append(message)
    return apart


def _with_missing_turns(messages: list[Message]) -> list[Message]:
    """Inserts placeholders so that the user speaks first, and again only after a text answer."""
    whole: list[Message] = []
    for message in with_one_leading_system(messages):
        last = whole[-1] if whole and whole[-1].role not in SYSTEM_ROLES else None
        if last is None and message.role not in (*SYSTEM_ROLES, "user"):
            whole.append(_USERS_TURN)
        elif last and message.role == "user" and (last.role == "tool" or last.tool_calls):
            whole.append(_ASSISTANTS_TURN)
        whole.append(message)
    return whole


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    reasoning = "\n\n".join(str(m.reasoning) for m in messages if m.reasoning)
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning=reasoning or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )

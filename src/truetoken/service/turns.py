"""Drops the oldest turns of a chat that has outgrown the context, and shortens long messages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import add

from truetoken.chat.messages import SYSTEM_ROLES, Message, MessageToolCall

# Dropping changes the start of the prompt, so all that stays is read again. Large steps make that
# rare, and this share still leaves a quarter of the room to the newest turns.
_STEP_SHARE = 0.75
# The lengths to which messages are cut. They are fixed, so that later requests cut them alike.
_LENGTHS = [int(200 * 1.1**step) for step in range(100)]
_GAP = "\n[text left out, to fit the context]\n"
_ASK, _ANSWER = Message(role="user", content="a"), Message(role="assistant", content="a")
_ROUND = (
    Message(role="assistant", tool_calls=(MessageToolCall(id="a", name="a", arguments="{}"),)),
    Message(role="tool", content="a", tool_call_id="a"),
)


def recent_turns(
    messages: Sequence[Message],
    room: int,
    chat_length: Callable[[list[Message]], int],
    text_length: Callable[[str], int],
) -> list[Message]:
    """The messages without as many steps of old turns as it takes to fit `room` tokens.

    The steps are laid out from the chat's start, so that each request of a growing chat finds the
    same ones and shares its prefix with the last. System messages stay, as does the last question.
    """
    first = next((n for n, m in enumerate(messages) if m.role not in SYSTEM_ROLES), len(messages))
    head = [*messages[:first], _ASK]
    fixed = chat_length(head)
    # What the template adds to each message, and to each call with its result.
    per_message, per_call = max(chat_length([*head, _ANSWER, _ASK]) - fixed, 0) // 2, 0
    if any(message.tool_calls for message in messages):
        per_call = max(chat_length([*head, *_ROUND]) - fixed - 2 * per_message, 0)
    sizes = [
        (per_message + per_call * len(m.tool_calls) + text_length(_text_of(m)))
        * (m.role not in SYSTEM_ROLES)
        for m in messages
    ]
    # Templates keep the reasoning before a call, but only until the user speaks again.
    thoughts = (
        text_length(str(m.reasoning)) if m.reasoning and m.tool_calls else 0 for m in messages
    )
    fewest = [0, *accumulate(sizes)]  # the tokens before each message, roughly
    most = [0, *accumulate(map(add, sizes, thoughts))]
    *starts, last = _steps(messages, most, _STEP_SHARE * (room - fixed))
    starts = [start for start in starts if fewest[-1] - fewest[start] <= 2 * room]
    found = bisect_left(starts, True, key=lambda start: chat_length(_from(messages, start)) <= room)
    return _from(messages, [*starts, last][found])


def without_middles(
    messages: list[Message], room: int, chat_length: Callable[[list[Message]], int]
) -> list[Message] | None:
    """Cuts the longest messages' middles until the chat fits. None if that is not enough."""

    def cut(length: int) -> list[Message]:
        return [
            replace(m, content=m.content[: length // 2] + _GAP + m.content[-length // 2 :])
            if m.content and not m.images and len(m.content) > length + len(_GAP)
            else m
            for m in messages
        ]

    longest = max(len(message.content or "") for message in messages)
    lengths = _LENGTHS[: bisect_left(_LENGTHS, longest)]
    num_fitting = bisect_left(lengths, True, key=lambda length: chat_length(cut(length)) > room)
    return cut(lengths[num_fitting - 1]) if num_fitting else None


def _steps(messages: Sequence[Message], before: list[int], step: float) -> Iterator[int]:
    """Where the chat may begin: at its start, after each step, and at last at its newest part."""
    yield (last := 0)
    start = 0
    for start, end in _parts(messages, before, step):
        if before[end] - before[last] > step and before[start] > before[last]:
            yield (last := start)
    # The sizes are estimates, so even a turn that seemed small may have to come apart.
    rounds = _rounds(messages, start, len(messages))
    yield from (at for at in (start, *rounds[-1:]) if at > last)


def _parts(
    messages: Sequence[Message], before: list[int], step: float
) -> Iterator[tuple[int, int]]:
    """The runs of messages that go together, so that no call is parted from its result.

    A turn is a user's message and all that answers it. One that is larger than a step, as an
    agent's is, comes apart after each round of results.
    """
    turns = [n for n, message in enumerate(messages) if message.role == "user"]
    for start, end in pairwise([*turns, len(messages)]):
        is_large = before[end] - before[start] > step
        yield from pairwise([start, *(_rounds(messages, start, end) if is_large else ()), end])


def _rounds(messages: Sequence[Message], start: int, end: int) -> list[int]:
    """The indexes of the messages at which the assistant goes on after tools' results."""
    spoken = (n for n in range(start, end) if messages[n].role not in SYSTEM_ROLES)
    pairs = ((n, messages[before].role, messages[n].role) for before, n in pairwise(spoken))
    return [n for n, *roles in pairs if roles == ["tool", "assistant"]]


def _from(messages: Sequence[Message], start: int) -> list[Message]:
    """The messages from `start` on, behind the system messages and the question of their turn."""
    users = [n for n, message in enumerate(messages[: start + 1]) if message.role == "user"]
    return [
        message
        for n, message in enumerate(messages)
        if n >= start or message.role in SYSTEM_ROLES or n in users[-1:]
    ]


def _text_of(message: Message) -> str:
    return (message.content or "") + "".join(call.name + call.text for call in message.tool_calls)

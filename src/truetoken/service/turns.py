"""Drops the oldest turns of a chat that has outgrown the context."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from truetoken.chat.messages import SYSTEM_ROLES, Message

# Dropping changes the start of the prompt, so all that stays is read again. Large steps make that
# rare, and this share still leaves a quarter of the room to the newest turns.
_STEP_SHARE = 0.75
_ASK, _ANSWER = Message(role="user", content="a"), Message(role="assistant", content="a")


def recent_turns(
    messages: Sequence[Message],
    room: int,
    chat_length: Callable[[list[Message]], int],
    text_length: Callable[[str], int],
) -> list[Message]:
    """The messages without as many steps of old turns as it takes to fit `room` tokens.

    The steps are laid out from the chat's start, so that each request of a growing chat finds the
    same ones and shares its prefix with the last. System messages stay, as does the last turn.
    """
    first = next((n for n, m in enumerate(messages) if m.role not in SYSTEM_ROLES), len(messages))
    fixed = chat_length([*messages[:first], _ASK])
    each = max(chat_length([*messages[:first], _ASK, _ANSWER, _ASK]) - fixed, 0) // 2
    sizes = (0 if m.role in SYSTEM_ROLES else each + text_length(_text_of(m)) for m in messages)
    before = [0, *accumulate(sizes)]  # the tokens before each message, roughly
    kept = list(messages)
    starts = list(_steps(messages, before, _STEP_SHARE * (room - fixed)))
    for start in starts:
        # Rendering what is far too long would multiply the steps by the messages.
        if before[-1] - before[start] <= 2 * room or start == starts[-1]:
            kept = _from(messages, start)
            if chat_length(kept) <= room:
                break
    return kept


def _steps(messages: Sequence[Message], before: list[int], step: float) -> Iterator[int]:
    """Where the chat may begin: at its start, after each step, and at last at its newest part."""
    yield (last := 0)
    start = 0
    for start, end in _parts(messages, before, step):
        if before[end] - before[last] > step and before[start] > before[last]:
            yield (last := start)
    if start != last:
        yield start


def _parts(
    messages: Sequence[Message], before: list[int], step: float
) -> Iterator[tuple[int, int]]:
    """The runs of messages that go together, so that no call is parted from its result.

    A turn is a user's message and all that answers it. One that is larger than a step, as an
    agent's is, comes apart after each round of results.
    """
    turns = [n for n, message in enumerate(messages) if message.role == "user"]
    for start, end in pairwise([*turns, len(messages)]):
        rounds, has_results = [], False
        for at in range(start, end) if before[end] - before[start] > step else ():
            if messages[at].role == "assistant" and has_results:
                rounds.append(at)
            has_results = messages[at].role == "tool" or (
                has_results and messages[at].role in SYSTEM_ROLES
            )
        yield from pairwise([start, *rounds, end])


def _from(messages: Sequence[Message], start: int) -> list[Message]:
    """The messages from `start` on, behind the system messages and the question of their turn."""
    users = [n for n, message in enumerate(messages[: start + 1]) if message.role == "user"]
    return [
        message
        for n, message in enumerate(messages)
        if n >= start or message.role in SYSTEM_ROLES or n in users[-1:]
    ]


def _text_of(message: Message) -> str:
    """Without the reasoning, which most templates drop from earlier turns."""
    return (message.content or "") + "".join(call.name + call.text for call in message.tool_calls)

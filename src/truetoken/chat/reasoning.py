"""Splits a model's thinking from its answer, in text that arrives in pieces."""

from enum import Enum, auto

from truetoken.text.markers import END_THINK, THINK, unfinished_length

GAP = "\n\n"  # between the thinking and the answer


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OFF = auto()
    MAY_OPEN = auto()  # the reply may begin with <think>
    OPEN = auto()  # the prompt has written <think> already


def thinking_after(prompt: str) -> Thinking:
    """For a prompt that awaits a reply, from a template that knows thinking."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return Thinking.OPEN
    return Thinking.OFF if end.endswith(END_THINK) else Thinking.MAY_OPEN


class ThinkingSplitter:
    """The tags belong to neither part, nor do the newlines next to them."""

    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._held = ""
        self._has_thought = False
        self._gap_left = 0
        self._num_chars = 0
        self._end = 0

    def is_thinking_at(self, offset: int) -> bool:
        """Whether that character is part of the thinking or its tags, as far as is known."""
        return self._state is Thinking.OPEN or offset < self._end

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """What is now sure to be thinking, and what is sure to be the answer."""
        self._num_chars += len(text)
        text, self._held, thought = self._held + text, "", ""
        if self._state is Thinking.MAY_OPEN:
            start = text.lstrip()
            if start.startswith(THINK):
                self._state, text = Thinking.OPEN, start.removeprefix(THINK)
            elif THINK.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = Thinking.OFF
        if self._state is Thinking.OPEN:
            thought, text = self._think(text, is_last)
        while self._gap_left and text:
            self._gap_left = self._gap_left - 1 if text[0] == "\n" else 0
            text = text.removeprefix("\n")
        return thought, text

    def _think(self, text: str, is_last: bool) -> tuple[str, str]:
        if not self._has_thought:
            text = text.lstrip("\n")
        thought, tag, rest = text.partition(END_THINK)
        if tag:
            self._state, self._gap_left = Thinking.OFF, len(GAP)
            self._end = self._num_chars - len(rest)
            return thought.rstrip("\n"), rest
        if not is_last:
            thought = text[: len(text) - unfinished_length(text, END_THINK)].rstrip("\n")
            self._held = text[len(thought) :]
        self._has_thought = self._has_thought or bool(thought)
        return thought, ""

"""The typed parts of a reply. Front ends render them, and never parse."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple


class TextPart(NamedTuple):
    text: str


class ReasoningPart(NamedTuple):
    text: str


class CallPart(NamedTuple):
    """A tool call or, in a stream, more of its arguments."""

    number: int  # among the calls of its choice
    id: str
    name: str
    is_first: bool
    text: str  # the arguments, as JSON; a limit may have cut them short


ReplyPart = TextPart | ReasoningPart | CallPart


def join_parts(parts: Iterable[ReplyPart]) -> tuple[ReplyPart, ...]:
    """Joins neighbouring parts that belong to one text, one reasoning or one call."""
    runs = (list(run) for _, run in groupby(parts, lambda part: (type(part), part[:-1][:1])))
    return tuple(run[0]._replace(text="".join(part.text for part in run)) for run in runs)

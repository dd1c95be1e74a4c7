"""Reads a chat reply's text as thinking, content and tool calls. It knows no wire format."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from truetoken.chat.reasoning import Thinking, ThinkingSplitter
from truetoken.chat.tool_calls import CallFinder, CallPiece, CallRules
from truetoken.types import Finish, OutputToken


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply may hold besides plain text."""

    thinking: Thinking = Thinking.OFF
    calls: CallRules | None = None

    @property
    def is_plain(self) -> bool:
        return self.thinking is Thinking.OFF and self.calls is None


class ReplyPart(NamedTuple):
    """A reply's parts add up to what one part gives for its whole text."""

    reasoning: str
    content: str
    calls: tuple[CallPiece, ...]  # at most one piece of each call


class ReplyReader:
    """Reads one choice, whole or part by part."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._splitter = ThinkingSplitter(reply_format.thinking)
        self._finder = CallFinder(reply_format.calls) if reply_format.calls else None
        self._undecided: list[int] = []  # offsets of tokens that may yet turn out to be thinking
        self.reasoning_tokens = 0  # so far, tags included

    @property
    def num_calls(self) -> int:
        return self._finder.num_calls if self._finder else 0

    def push(self, text: str, tokens: Iterable[OutputToken], finish: Finish | None) -> ReplyPart:
        is_last = finish is not None
        reasoning, content = self._splitter.push(text, is_last=is_last)
        self._undecided += [token.offset for token in tokens]
        if reasoning or content or is_last:
            self.reasoning_tokens += sum(map(self._splitter.is_thinking_at, self._undecided))
            self._undecided = []
        if self._finder is None:
            return ReplyPart(reasoning, content, ())
        is_cut = finish not in (None, Finish.EOS_TOKEN)
        content, pieces = self._finder.push(content, is_last=is_last, is_cut=is_cut)
        return ReplyPart(reasoning, content, join_pieces(pieces))


def join_pieces(pieces: Iterable[CallPiece]) -> tuple[CallPiece, ...]:
    """One piece for each call."""
    joined: dict[int, CallPiece] = {}
    for piece in pieces:
        if first := joined.get(piece.number):
            joined[piece.number] = first._replace(arguments=first.arguments + piece.arguments)
        else:
            joined[piece.number] = piece
    return tuple(joined.values())

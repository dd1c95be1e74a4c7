"""What a format of tool calls or of reasoning must say. `formats/` has a file for each."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from truetoken.chat import formats
from truetoken.chat.messages import Message, ToolCall
from truetoken.chat.scanner import Reading, Scanner, Sink
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter

if TYPE_CHECKING:
    from truetoken.chat.reply import CallCollector


class CallFormat(ABC):
    """How one family of models writes its tool calls."""

    names: tuple[str, ...]  # vLLM's names for its parser
    opener: str = ""  # the tag that begins a call anywhere in a reply, if there is one
    closer: str = ""
    # A reply that starts with one of these may be a call too. Without an opener, a grammar uses
    # the first, which is one character.
    starts: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # its other tags that a tokenizer may have as special tokens

    @abstractmethod
    def detect(self, template: str) -> bool:
        """Whether the chat template with this source is for this format."""

    @abstractmethod
    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        """All of a reply's calls, after the first opener."""

    @abstractmethod
    def parse(self, text: Scanner, calls: "CallCollector") -> Reading[None]:
        """Reads from an opener or one of `starts` up to the closer. Raises MalformedError."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        """What goes between each opener and its closer, if the template leaves calls out."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history as this format's templates need it."""
        return messages


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Reasoning between two tags, at the start of a reply."""

    names: tuple[str, ...]  # vLLM's names for its parser
    opener: str
    closer: str
    efforts: tuple[str, ...] = ()  # the only ones that the model knows, if its template takes any
    gap: str = ""  # the line breaks between the closer and the answer
    answer_opener: str = ""  # comes before an answer, and not before a call
    markers: tuple[str, ...] = ()  # its other tags that a tokenizer may have as special tokens

    def detect(self, template: str) -> bool:
        return self.opener in template or self.closer in template

    def grammar(self, writer: GrammarWriter, is_open: bool) -> str:
        """All that comes before the calls or the answer. `is_open`: the prompt has the opener."""
        rest = writer.text_through(self.closer)
        # Models differ in their gap. It is fixed only if the answer may itself begin with one.
        # It is one lexeme, since free text that begins with spaces would win over a shorter one.
        if self.gap:
            gap = writer.literal(self.gap)
            rest += f" {gap}" if writer.may_start_with_space else rf" /\n{{1,{len(self.gap)}}}/?"
        # Lazy, so that free text cannot claim the opener as its own beginning.
        opener = writer.rule(writer.literal(self.opener), is_lazy=True)
        return rest if is_open else f"({opener} {rest})?"

    def parse(self, text: Scanner, is_open: bool, reasoning: Sink, answer: Sink) -> Reading[int]:
        """Reads past the reasoning, and returns the offset at which it ended: 0 without any."""
        if not is_open:
            spaces = yield from text.run()
            if not (yield from text.accept(self.opener)):
                answer(spaces)
                return 0
        while (yield from text.accept("\n")):
            pass
        yield from text.until(self.closer, sink=reasoning, trim="\n")
        yield from text.run()
        is_closed = yield from text.accept(self.closer)
        return text.offset + (not is_closed)  # an EOS inside the reasoning belongs to it


def call_formats() -> list[CallFormat]:
    return [form for form in _all_formats() if isinstance(form, CallFormat)]


def reasoning_formats() -> list[ReasoningFormat]:
    return [form for form in _all_formats() if isinstance(form, ReasoningFormat)]


@cache
def _all_formats() -> list[object]:
    names = (module.name for module in pkgutil.iter_modules(formats.__path__))
    return [each for name in names for each in import_module(f"{formats.__name__}.{name}").FORMATS]

"""What a format of tool calls or of reasoning must define."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truetoken.chat.calls import CallCollector
from truetoken.chat.messages import Message, MessageToolCall
from truetoken.chat.scanner import Reading, Scanner, Sink
from truetoken.grammar.writer import GrammarWriter, SyntaxWriter, in_any_space
from truetoken.types import ReasoningMarkers

Arguments = Mapping[str, str]  # by a tool's name, the grammar of its arguments


class CallFormat(ABC):
    """How one family of models writes its tool calls."""

    names: tuple[str, ...]  # vLLM's names for its parser
    opener: str = ""  # the tag that the template teaches, if there is one
    after_opener: str = ""  # follows the opener in a call, and not where a text only mentions it
    closer: str = ""
    other_tags: tuple[str, ...] = ()  # like the opener, these begin a call anywhere in a reply
    starts: tuple[str, ...] = ()  # a reply that starts with one of these may be a call too
    markers: tuple[str, ...] = ()  # its other tags that a tokenizer may have as special tokens
    result_tags: tuple[str, ...] = ()  # what opens and closes a tool's result
    has_parallel_calls = True

    @property
    def tags(self) -> tuple[str, ...]:
        return (self.opener, *self.other_tags) if self.opener else self.other_tags

    @property
    def openings(self) -> tuple[str, ...]:
        return self.tags + self.starts

    @property
    def opener_in_history(self) -> str:
        """What the templates write before a call, which `restore` looks for."""
        return self.opener

    @property
    def syntax(self) -> SyntaxWriter | None:
        """Writes the grammar of arguments that are not JSON."""
        return None

    @abstractmethod
    def detect(self, template: str) -> bool:
        """Whether the chat template with this source is for this format."""

    @abstractmethod
    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        """The grammar of a reply's calls after the first opener, as the template writes them."""

    @abstractmethod
    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        """For each of `tags`, what `parse` takes after it, up to and including the closer."""

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        """The calls that `parse` takes at the start of a reply with none of `tags`."""
        return []

    @abstractmethod
    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        """Reads from one of `openings` up to the closer. Raises MalformedError."""

    @abstractmethod
    def write(self, calls: Sequence[MessageToolCall]) -> str:
        """Writes one message's calls with their tags, for a template that leaves calls out."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history as this format's templates need it."""
        return messages

    def restore(self, before: str, after: str, text: str, call: MessageToolCall) -> tuple[str, str]:
        """Makes a rendered call what the model wrote, by putting `text` in front of it.

        `before` and `after` are the prompt on each side of the start of the call's name.
        """
        head, opener, rest = before.rpartition(self.opener)
        return head + text + opener + rest, after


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

    def outline(self, is_open: bool) -> ReasoningMarkers:
        """What the engine needs to tell the answer from the reasoning, as `parse` does."""
        return ReasoningMarkers(self.opener, self.closer, is_open, self.gap)

    def opening_grammar(self, writer: GrammarWriter, is_text_free: bool) -> str:
        """The opener's grammar. It is lazy, so that free text cannot begin with the opener."""
        if is_text_free:
            return writer.opening(in_any_space(self.opener))
        return writer.rule(writer.literal(self.opener), is_lazy=True)

    def closing_grammar(self, writer: GrammarWriter) -> str:
        """The grammar of all that lies between the opener and the calls or the answer."""
        rest = writer.text_through(self.closer)
        # Models differ in their gap. It is fixed only if the answer may itself begin with one.
        # It is one lexeme, since free text that begins with spaces would win over a shorter one.
        if self.gap:
            gap = writer.literal(self.gap)
            rest += f" {gap}" if writer.may_start_with_space else rf" /\n{{1,{len(self.gap)}}}/?"
        return rest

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

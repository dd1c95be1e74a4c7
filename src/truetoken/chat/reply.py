"""Reads a reply's text as reasoning, text and tool calls.

A first parser splits off the reasoning, and feeds the rest to a second that finds the calls. A
third watches the reasoning for calls that end the reply.
"""

import math
from collections.abc import Callable, Iterable

from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import CallFormat
from truetoken.chat.parts import ReasoningPart, ReplyPart, TextPart, join_parts
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.scanner import SPACES, MalformedError, Reading, Scanner, UnfinishedError
from truetoken.types import Finish, OutputToken


class ReplyReader:
    """Parses one choice's text into parts. A malformed call stays text, unchanged."""

    def __init__(self, form: ReplyFormat, call_id: Callable[[int], str]) -> None:
        self._reply, self._thought, self._answer = Scanner(), Scanner(), Scanner()
        self._parts: list[ReplyPart] = []
        rules = form.calls
        self._calls = _collector(rules, self._answer, self._parts, call_id) if rules else None
        self._reasoning_parser = self._read_reasoning(form)
        self._thought_parser = self._read_thought(form)
        self._answer_parser = self._read_answer(rules)
        self._thought_pieces: list[str] = []
        self._answer_pieces: list[str] = []
        self._num_held = 0  # characters of reasoning that may yet turn out to be a call
        self._is_cut = False
        self._reasoning_end: int | None = None  # an offset; unknown until the answer begins
        self._undecided: list[int] = []  # offsets of tokens that may yet turn out to be reasoning
        self.reasoning_tokens = 0  # so far, tags included
        # A call may begin in the prefill. Its text, however, is the caller's and is not sent back.
        self._answer_pieces.append(form.prefill)
        self._prefill_text = ""
        if form.prefill:
            alone = ReplyReader(ReplyFormat(calls=rules), call_id).push(
                form.prefill, (), Finish.EOS_TOKEN
            )
            self._prefill_text = "".join(part.text for part in alone if isinstance(part, TextPart))

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.num_calls and not self._calls.current)

    def push(
        self, text: str, tokens: Iterable[OutputToken], finish: Finish | None
    ) -> tuple[ReplyPart, ...]:
        """The parts that are now certain. They add up to the parts of the whole text."""
        is_last, self._is_cut = finish is not None, finish not in (None, Finish.EOS_TOKEN)
        self._reply.feed(text, is_last=is_last)
        next(self._reasoning_parser, None)
        thought = "".join(self._thought_pieces)
        self._num_held += len(thought)
        self._thought.feed(thought, is_last=self._reasoning_end is not None)
        next(self._thought_parser, None)
        self._count_reasoning(tokens)
        self._answer.feed("".join(self._answer_pieces), is_last=is_last)
        next(self._answer_parser, None)
        parts = join_parts(self._parts)
        self._parts.clear()
        self._thought_pieces.clear()
        self._answer_pieces.clear()
        return parts

    def _count_reasoning(self, tokens: Iterable[OutputToken]) -> None:
        self._undecided += [token.offset for token in tokens]
        if (end := self._reasoning_end) is not None:
            self.reasoning_tokens += sum(at < end for at in self._undecided)
            self._undecided = []
        elif self._parts:
            certain = self._reply.offset - self._num_held if self._num_held else math.inf
            self.reasoning_tokens += sum(at < certain for at in self._undecided)
            self._undecided = [at for at in self._undecided if at >= certain]

    def _read_reasoning(self, form: ReplyFormat) -> Reading[None]:
        text, answer, end = self._reply, self._answer_pieces.append, 0
        if form.reasoning:
            end = yield from form.reasoning.parse(
                text, form.is_reasoning_open, self._thought_pieces.append, answer
            )
        self._reasoning_end = end
        for line_break in form.reasoning.gap if form.reasoning and end else "":
            yield from text.accept(line_break)
        yield from text.until(sink=answer)

    def _read_thought(self, form: ReplyFormat) -> Reading[None]:
        """Passes the reasoning on. Whole calls at the end of an unclosed one go to the answer."""
        text, tags = self._thought, form.tags_in_reasoning
        while (yield from text.until(*tags, sink=self._add_reasoning, trim="\n" if tags else "")):
            assert form.calls is not None
            with text.recording() as pieces:
                ends_with_calls = yield from _ends_with_calls(text, form.calls, tags)
            written, end = "".join(pieces), self._reasoning_end or 0
            # The reasoning's parser gives an end past the text if it found no closer.
            if ends_with_calls and end > self._reply.offset and not self._is_cut:
                self._answer_pieces.append(written)
                self._reasoning_end = self._reply.offset - len(written)
            else:
                self._add_reasoning(written)

    def _read_answer(self, rules: CallRules | None) -> Reading[None]:
        text, calls = self._answer, self._calls
        if rules is None or calls is None:
            yield from text.until(sink=self._add_text)
            return
        form = rules.format
        # An answer that is held to a form may itself begin as an untagged call does.
        is_tagged_only = rules.has_answer_form and not rules.use.is_required
        openings = form.tags if is_tagged_only else form.openings
        while True:
            yield from text.run()
            if opening := (yield from text.peek(*openings)):
                calls.opening = form.openings.index(opening)
                calls.is_meant_as_call = opening in form.tags or rules.use.is_required
                try:
                    yield from _read_calls(text, form, calls)
                    continue
                except MalformedError as error:
                    if isinstance(error, UnfinishedError) and self._keeps_unfinished(calls):
                        return
                    calls.current = None
            # A grammar lets nothing but tags and spaces follow the calls.
            elif calls.num_calls and (rules.is_constrained or (yield from text.at_end())):
                return
            self._add_text(text.drain())
            tags = () if rules.has_answer_form else form.tags
            if not (yield from text.until(*tags, sink=self._add_text, trim=SPACES)):
                return
            text.drain()

    def _keeps_unfinished(self, calls: CallCollector) -> bool:
        """Whether text that ends inside a call counts as a call, and not as text."""
        if calls.current and (self._is_cut or calls.is_constrained):
            calls.release()
            return True
        # Before a name, or after a whole call of a list, only the format's own words are left.
        if calls.is_constrained:
            return calls.is_meant_as_call or bool(calls.num_calls)
        return bool(calls.num_calls and not calls.current and self._is_cut)

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._num_held -= len(text)
            self._parts.append(ReasoningPart(text))

    def _add_text(self, text: str) -> None:
        if self._prefill_text:
            known = min(len(text), len(self._prefill_text))
            if text[:known] != self._prefill_text[:known]:
                known = next(n for n in range(known) if text[n] != self._prefill_text[n])
            self._prefill_text = self._prefill_text[known:] if known == len(text) else ""
            text = text[known:]
        if text:
            self._parts.append(TextPart(text))


def _collector(
    rules: CallRules, text: Scanner, parts: list[ReplyPart], call_id: Callable[[int], str]
) -> CallCollector:
    return CallCollector(rules.use, text, parts, call_id, is_constrained=rules.is_constrained)


def _read_calls(text: Scanner, form: CallFormat, calls: CallCollector) -> Reading[None]:
    """Reads from an opening past its closer, which a model may leave out."""
    yield from form.parse(text, calls)
    yield from text.run()
    try:
        yield from text.expect(form.closer)
    except UnfinishedError:
        pass
    except MalformedError:
        return
    text.drain()


def _ends_with_calls(text: Scanner, rules: CallRules, tags: tuple[str, ...]) -> Reading[bool]:
    """Whether all the rest is whole calls. If not, this reads only as far as that shows."""
    calls = _collector(rules, text, [], str)
    yield from text.run()
    while (yield from text.peek(*tags)):
        calls.is_meant_as_call = True
        try:
            yield from _read_calls(text, rules.format, calls)
        except MalformedError:
            return False
        yield from text.run()
    return (yield from text.at_end())

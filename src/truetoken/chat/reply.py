"""Reads a reply's text as reasoning, text and tool calls.

A first parser splits off the reasoning, and feeds the rest to a second that finds the calls.
"""

import json
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile

from truetoken.chat.format import CallFormat, ReasoningFormat
from truetoken.chat.parts import CallPart, Part, Reasoning, Text, join_parts
from truetoken.chat.scanner import MalformedError, Reading, Scanner, UnfinishedError
from truetoken.chat.tools import Tool, ToolUse
from truetoken.types import Finish, OutputToken


@dataclass(frozen=True)
class CallRules:
    format: CallFormat
    use: ToolUse
    has_answer_form: bool = False  # a reply without calls must fit a form, so text cannot lead

    @property
    def is_constrained(self) -> bool:
        """A grammar shapes the calls, so they cannot be malformed and are passed on early."""
        return self.has_answer_form or self.use.needs_grammar


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply may hold besides plain text."""

    reasoning: ReasoningFormat | None = None
    is_reasoning_open: bool = False  # the prompt has written the opener
    max_reasoning_tokens: int | None = None
    calls: CallRules | None = None
    prefill: str = ""  # the answer so far, in a message that the reply continues
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parsers must see as text


def _strict_json(pieces: list[str]) -> object:
    return json.loads("".join(pieces), parse_constant=int)  # which refuses NaN and Infinity


class CallCollector:
    """Takes the calls that a format's parser finds. Its methods raise MalformedError."""

    def __init__(
        self, rules: CallRules, text: Scanner, parts: list[Part], call_id: Callable[[int], str]
    ) -> None:
        self.is_constrained = rules.is_constrained
        self._tools = {tool.name: tool for tool in rules.use.tools}
        self._text, self._parts, self._call_id = text, parts, call_id
        self._held: list[str] = []
        self.current: CallPart | None = None  # the call that is not yet whole
        self.num_calls = 0

    def open(self, name: object) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise MalformedError
        self.current = CallPart(self.num_calls, self._call_id(self.num_calls), name, True, "")
        self._held = []
        self.add("")
        return self._tools[name]

    def add(self, arguments: str) -> None:
        """More of the JSON text of the open call's arguments."""
        self._held.append(arguments)
        if self.is_constrained:
            self.release()

    def add_json(self, value: object) -> None:
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
            text.encode()  # an escape may have made half of a surrogate pair
        except (TypeError, ValueError, RecursionError):
            raise MalformedError from None
        self.add(text)

    def close(self) -> None:
        """The call is whole, and the text that was read so far belongs to it."""
        try:
            if not (self.is_constrained or isinstance(_strict_json(self._held), dict)):
                raise MalformedError
        except (ValueError, RecursionError):
            raise MalformedError from None
        self.release()
        self.current = None
        self._text.drain()

    def release(self) -> None:
        """Passes on what there is of the open call."""
        assert self.current is not None
        self._parts.append(self.current._replace(text="".join(self._held)))
        self.num_calls += self.current.is_first
        self.current, self._held = self.current._replace(is_first=False), []


class ReplyReader:
    """Reads one choice. What is no well-formed call of a known tool stays text, unchanged."""

    def __init__(self, form: ReplyFormat, call_id: Callable[[int], str]) -> None:
        self._reply, self._answer = Scanner(), Scanner()
        self._parts: list[Part] = []
        rules = form.calls
        self._calls = CallCollector(rules, self._answer, self._parts, call_id) if rules else None
        self._reasoning_parser = self._read_reasoning(form)
        self._answer_parser = self._read_answer(rules)
        self._answer_pieces: list[str] = []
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
            self._prefill_text = "".join(part.text for part in alone if isinstance(part, Text))

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.num_calls and not self._calls.current)

    def push(
        self, text: str, tokens: Iterable[OutputToken], finish: Finish | None
    ) -> tuple[Part, ...]:
        """The parts that are now certain. They add up to the parts of the whole text."""
        is_last, self._is_cut = finish is not None, finish not in (None, Finish.EOS_TOKEN)
        self._reply.feed(text, is_last=is_last)
        next(self._reasoning_parser, None)
        self._undecided += [token.offset for token in tokens]
        if self._parts or self._reasoning_end is not None:
            end = self._reasoning_end
            self.reasoning_tokens += sum(end is None or at < end for at in self._undecided)
            self._undecided = []
        self._answer.feed("".join(self._answer_pieces), is_last=is_last)
        next(self._answer_parser, None)
        parts = join_parts(self._parts)
        self._parts.clear()
        self._answer_pieces.clear()
        return parts

    def _read_reasoning(self, form: ReplyFormat) -> Reading[None]:
        text, answer, end = self._reply, self._answer_pieces.append, 0
        if form.reasoning:
            end = yield from form.reasoning.parse(
                text, form.is_reasoning_open, self._add_reasoning, answer
            )
        self._reasoning_end = end
        for line_break in form.reasoning.gap if form.reasoning and end else "":
            yield from text.accept(line_break)
        yield from text.until(sink=answer)

    def _read_answer(self, rules: CallRules | None) -> Reading[None]:
        text, calls = self._answer, self._calls
        if rules is None or calls is None:
            yield from text.until(sink=self._add_text)
            return
        form = rules.format
        openers = [form.opener] if form.opener else []
        starts = openers + list(form.starts)
        starts = starts[:1] if rules.is_constrained else starts
        while True:
            yield from text.run()
            if (yield from text.peek(*starts)):
                try:
                    yield from form.parse(text, calls)
                    yield from self._skip_closer(form.closer)
                    continue
                except MalformedError as error:
                    if isinstance(error, UnfinishedError) and self._keeps_unfinished(calls):
                        return
                    calls.current = None
            # A grammar lets nothing but tags and spaces follow the calls.
            elif calls.num_calls and (rules.is_constrained or (yield from text.at_end())):
                return
            self._add_text(text.drain())
            tags = () if rules.has_answer_form else openers
            if not (yield from text.until(*tags, sink=self._add_text, trim=string.whitespace)):
                return
            text.drain()

    def _skip_closer(self, closer: str) -> Reading[None]:
        yield from self._answer.run()
        try:
            yield from self._answer.expect(closer)
        except UnfinishedError:
            pass
        except MalformedError:
            return
        self._answer.drain()

    def _keeps_unfinished(self, calls: CallCollector) -> bool:
        """Whether text that ends inside a call counts as a call, and not as text."""
        if calls.current and (self._is_cut or calls.is_constrained):
            calls.release()
            return True
        # Before a name, or after a whole call of a list, only the format's own words are left.
        is_between_calls = calls.num_calls and not calls.current and self._is_cut
        return bool(calls.is_constrained or is_between_calls)

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))

    def _add_text(self, text: str) -> None:
        if self._prefill_text:
            pairs = zip(text, self._prefill_text, strict=False)
            known = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            self._prefill_text = self._prefill_text[known:] if known == len(text) else ""
            text = text[known:]
        if text:
            self._parts.append(Text(text))

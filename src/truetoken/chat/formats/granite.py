"""Granite 3: a JSON list of calls after `<|tool_call|>`, and Granite 3.2's two headings."""

from collections.abc import Sequence

from truetoken.chat import json_calls
from truetoken.chat.calls import CallCollector, CallStyle
from truetoken.chat.formats.base import Arguments, CallFormat, ReasoningFormat
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.writer import GrammarWriter, spaced

_PLAIN_TAG, _END_PLAIN_TAG = "<tool_call>", "</tool_call>"


class Granite(CallFormat):
    names = ("granite",)
    opener = "<|tool_call|>"
    # Granite 3.1 writes this tag more often than the one that its template names.
    other_tags = (_PLAIN_TAG,)
    starts = ("[", "{")

    def detect(self, template: str) -> bool:
        return self.opener in template and "<|start_of_role|>" in template

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        return json_calls.list_grammar(writer, arguments, is_single)

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        calls = json_calls.AnySpelling(writer, arguments, is_single).call_or_list
        return {self.opener: calls, _PLAIN_TAG: f"{calls} {spaced(_END_PLAIN_TAG)}?"}

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        spelling = json_calls.AnySpelling(writer, arguments, is_single)
        return [spelling.untagged_list(), spelling.untagged_call()]

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        tag = yield from text.accept(*self.tags)
        yield from json_calls.parse(text, calls)
        yield from text.run()
        if tag == _PLAIN_TAG and (yield from text.accept(_END_PLAIN_TAG)):
            text.drain()

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        number = CallStyle.of(calls[0].id).opening
        tag = self.tags[number] if number < len(self.tags) else ""
        return f"{tag}[{', '.join(map(json_calls.write, calls))}]"


class Headings(ReasoningFormat):
    def detect(self, template: str) -> bool:
        return self.opener in template and self.closer in template


FORMATS = (
    Granite(),
    Headings(
        names=("granite",),
        opener="Here is my thought process:",
        closer="Here is my response:",
        gap="\n\n",
    ),
)

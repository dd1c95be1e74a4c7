"""Granite 3: a JSON list of calls after `<|tool_call|>`, and Granite 3.2's two headings."""

from collections.abc import Mapping, Sequence

from truetoken.chat import json_calls
from truetoken.chat.format import CallFormat, ReasoningFormat
from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter


class Granite(CallFormat):
    names = ("granite",)
    opener = "<|tool_call|>"
    # A caller's system message replaces the one that names the tag, and the model then varies it.
    starts = ("<tool_call>", "[")

    def detect(self, template: str) -> bool:
        return self.opener in template and "<|start_of_role|>" in template

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        return json_calls.list_grammar(writer, tools, is_single)

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(self.opener, self.starts[0])
        yield from json_calls.parse(text, calls)

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return [f"[{', '.join(map(json_calls.write, calls))}]"]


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

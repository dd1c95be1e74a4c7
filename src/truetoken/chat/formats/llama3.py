"""`{"name": ..., "parameters": ...}` as the whole reply: Llama 3.1 to 3.3."""

from collections.abc import Mapping, Sequence

from truetoken.chat import json_calls
from truetoken.chat.format import CallFormat
from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter

_PYTHON_TAG = "<|python_tag|>"  # it may come before a call, and means nothing


class Llama3(CallFormat):
    names = ("llama3_json", "llama4_json")
    starts = ("{", _PYTHON_TAG)

    def detect(self, template: str) -> bool:
        signs = ("ipython'", 'ipython"', _PYTHON_TAG, '", "parameters": ', 'name, "parameters": ')
        is_other = any(tag in template for tag in ("<tool_call>", "<|message|>"))
        return not is_other and any(sign in template for sign in signs)

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        call = json_calls.grammar(writer, tools, "parameters")
        return writer.series(call, "; ", is_single=is_single)

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(_PYTHON_TAG)
        yield from json_calls.parse(text, calls)
        yield from text.run()
        if (yield from text.accept(";")):
            text.drain()

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return ["; ".join(json_calls.write(call, "parameters") for call in calls)]


FORMATS = (Llama3(),)

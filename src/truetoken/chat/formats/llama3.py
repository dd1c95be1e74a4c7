"""`{"name": ..., "parameters": ...}` as the whole reply: Llama 3.1 to 3.3."""

from collections.abc import Sequence

from truetoken.chat import json_calls
from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.writer import GrammarWriter, spaced

_PYTHON_TAG = "<|python_tag|>"
_KEY = "parameters"


class Llama3(CallFormat):
    names = ("llama3_json", "llama4_json")
    other_tags = (_PYTHON_TAG,)
    starts = ("{",)

    def detect(self, template: str) -> bool:
        signs = ("ipython'", 'ipython"', _PYTHON_TAG, '", "parameters": ', 'name, "parameters": ')
        is_other = any(tag in template for tag in ("<tool_call>", "<|message|>"))
        return not is_other and any(sign in template for sign in signs)

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        call = json_calls.grammar(writer, arguments, _KEY)
        return writer.series(call, "; ", is_single=is_single)

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        spelling = json_calls.AnySpelling(writer, arguments, is_single, _KEY)
        return {_PYTHON_TAG: f"{spelling.call_or_list} {_more(spelling, is_single)}"}

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        spelling = json_calls.AnySpelling(writer, arguments, is_single, _KEY)
        return [f"{spelling.untagged_call()} {_more(spelling, is_single)}"]

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(_PYTHON_TAG)
        yield from json_calls.parse(text, calls, _KEY)
        yield from text.run()
        if (yield from text.accept(";")):
            text.drain()

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return "; ".join(json_calls.write(call, _KEY) for call in calls)


def _more(spelling: json_calls.AnySpelling, is_single: bool) -> str:
    return "" if is_single else f"({spaced(';')}? {spelling.call})*"


FORMATS = (Llama3(),)

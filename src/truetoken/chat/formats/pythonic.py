"""Calls written as Python, `[f(key="text"), g()]`: LFM, Olmo 3, and Llama 3.2's and 4's prompts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from truetoken.chat import literals
from truetoken.chat.format import CallFormat
from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import Reading, Scanner
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.alternatives import Node
from truetoken.grammar.schemas import Schema
from truetoken.grammar.syntax import Syntax
from truetoken.grammar.writer import GrammarWriter


class Pythonic(CallFormat):
    """A list of calls as the whole reply. No template tells of it, so it must be chosen."""

    names: tuple[str, ...] = ("pythonic", "llama4_pythonic")
    starts: tuple[str, ...] = ("[",)
    brackets, separator = ("[", "]"), ", "

    def detect(self, template: str) -> bool:
        return False

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        call = " | ".join(
            f"{writer.literal(f'{name}(')} {writer.json(schema, _Keywords.write)}"
            for name, schema in tools.items()
        )
        calls = writer.series(call, self.separator, is_single=is_single)
        before, after = self.brackets
        return f"{writer.literal(before)} {calls} {writer.literal(after + self.closer)}"

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(self.opener)
        yield from text.run()
        is_list = yield from text.accept("[")
        while True:
            yield from text.run()
            name = yield from text.run(NAME_CHARACTERS)
            yield from text.expect("(")
            calls.open(name)
            yield from literals.read_members(text, calls.add, literals.read_python_string, "=)")
            calls.close()
            yield from text.run()
            yield from text.accept(",")
            yield from text.run()
            if (yield from text.accept("]") if is_list else text.peek("<")) or (
                yield from text.at_end()
            ):
                text.drain()
                return

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        def written(call: ToolCall) -> str:
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.items)
            return f"{call.name}({', '.join(pairs)})"

        return [self.separator.join(map(written, calls)).join(self.brackets)]


class Lfm(Pythonic):
    names = ("lfm2",)
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"

    def detect(self, template: str) -> bool:
        # The first templates show tools, and never a call.
        return any(
            sign in template for sign in (self.opener, "<|tool_list_start|>", "List of tools: [")
        )


class Olmo3(Pythonic):
    names = ("olmo3",)
    opener, closer = "<function_calls>", "</function_calls>"
    starts = ()
    brackets, separator = ("", ""), "\n"

    def detect(self, template: str) -> bool:
        return self.opener in template and "<functions>" in template


class _Keywords(Syntax):
    def arguments(self, node: Node) -> str:
        return f'{self.members(node, ("", "="), self._value, ", ")} ")"'

    def key(self, name: str) -> str:
        return name if literals.BARE_KEY.fullmatch(name) else json.dumps(name)

    def _value(self, schema: Any) -> str:
        cases = self.cases(schema)
        return " | ".join(v for case in cases for v in (self.json(case), *self.python_words(case)))


FORMATS = (Lfm(), Olmo3(), Pythonic())

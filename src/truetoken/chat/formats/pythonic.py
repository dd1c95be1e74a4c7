"""Calls written as Python, `[f(key="text"), g()]`: LFM, Olmo 3, and Llama 3.2's and 4's prompts."""

import json
from collections.abc import Sequence
from typing import Any

from truetoken.chat import literals
from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import Reading, Scanner
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.alternatives import SchemaNode
from truetoken.grammar.syntax import Syntax
from truetoken.grammar.writer import SOME_SPACE, GrammarWriter, SyntaxWriter, in_any_space, spaced


class Pythonic(CallFormat):
    """A list of calls as the whole reply. No template reveals it, so the operator must name it."""

    names: tuple[str, ...] = ("pythonic", "llama4_pythonic")
    starts: tuple[str, ...] = ("[",)
    brackets, separator = ("[", "]"), ", "

    @property
    def syntax(self) -> SyntaxWriter:
        return _Keywords.write

    def detect(self, template: str) -> bool:
        return False

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        calls = writer.series(_call(writer, arguments), self.separator, is_single=is_single)
        before, after = self.brackets
        return f"{writer.literal(before)} {calls} {writer.literal(after + self.closer)}"

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        if not self.opener:
            return {}
        calls = " ".join(_first_and_more(writer, arguments, is_single))
        return {
            self.opener: f"({spaced('[')} {calls} {spaced(']')} | {calls}) {spaced(self.closer)}"
        }

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        if not self.starts:
            return []
        first = " | ".join(
            f"{writer.opening(in_any_space('[', f'{n}('))} {v}" for n, v in arguments.items()
        )
        _, more = _first_and_more(writer, arguments, is_single)
        closer = f"{spaced(self.closer)}?" if self.closer else ""
        return [f"({first}) {more} {spaced(']')} {closer}"]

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

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        def written(call: MessageToolCall) -> str:
            pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.value.items())
            return f"{call.name}({', '.join(pairs)})"

        return (
            self.opener + self.separator.join(map(written, calls)).join(self.brackets) + self.closer
        )


def _call(writer: GrammarWriter, arguments: Arguments) -> str:
    return " | ".join(f"{writer.literal(f'{name}(')} {value}" for name, value in arguments.items())


def _first_and_more(
    writer: GrammarWriter, arguments: Arguments, is_single: bool
) -> tuple[str, str]:
    """The grammars of one call and of those that follow it, spaced freely."""
    call = writer.rule(f"{SOME_SPACE}? ({_call(writer, arguments)})")
    return call, "" if is_single else f"({spaced(',')}? {call})*"


class Lfm(Pythonic):
    names = ("lfm2",)
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"
    result_tags = ("<|tool_response_start|>", "<|tool_response_end|>")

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
    def arguments(self, node: SchemaNode) -> str:
        return f'{self.members(node, ("", "="), self._value, ", ")} ")"'

    def key(self, name: str) -> str:
        return name if literals.BARE_KEY.fullmatch(name) else json.dumps(name)

    def _value(self, schema: Any) -> str:
        cases = self.cases(schema)
        return " | ".join(v for case in cases for v in (self.json(case), *self.python_words(case)))


FORMATS = (Lfm(), Olmo3(), Pythonic())

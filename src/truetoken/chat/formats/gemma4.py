"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>}<tool_call|>`, and its thought channel."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from truetoken.chat import literals
from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat, ReasoningFormat
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import Reading, Scanner, Sink
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.alternatives import SchemaNode
from truetoken.grammar.syntax import Syntax
from truetoken.grammar.writer import SOME_SPACE, GrammarWriter, SyntaxWriter, quote, spaced

_QUOTE = '<|"|>'


class Gemma4(CallFormat):
    names = ("gemma4",)
    opener, closer = "<|tool_call>", "<tool_call|>"
    markers = (_QUOTE,)
    result_tags = ("<|tool_response>", "<tool_response|>")

    @property
    def syntax(self) -> SyntaxWriter:
        return _Arguments.write

    def detect(self, template: str) -> bool:
        return self.opener in template and self.closer in template

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        call = " | ".join(f"{writer.literal(f'call:{n}')} {v}" for n, v in arguments.items())
        end = writer.literal(self.closer)
        return writer.series(f"({call}) {end}", self.opener, is_single=is_single)

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        call = " | ".join(f"{writer.literal(f'call:{n}')} {v}" for n, v in arguments.items())
        return {self.opener: f"{SOME_SPACE}? ({call}) {spaced(self.closer)}"}

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.expect(self.opener)
        yield from text.run()
        yield from text.expect("call:")
        name = yield from text.run(NAME_CHARACTERS)
        yield from text.expect("{")
        calls.open(name)
        yield from literals.read_members(text, calls.add, _read_string, ":}")
        calls.close()

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return "".join(
            f"{self.opener}call:{call.name}{_written(call.value)}{self.closer}" for call in calls
        )


def _read_string(text: Scanner, out: Sink) -> Reading[bool]:
    if not (yield from text.accept(_QUOTE)):
        if text.ends_inside(_QUOTE):
            yield from text.expect(_QUOTE)
        return False
    out('"')
    yield from text.until(_QUOTE, sink=lambda piece: out(literals.escaped(piece)))
    yield from text.expect(_QUOTE)
    out('"')
    return True


def _key(name: str) -> str:
    return name if literals.BARE_KEY.fullmatch(name) else _written(name)


def _written(value: Any) -> str:
    match value:
        case str():
            return f"{_QUOTE}{value}{_QUOTE}"
        case Mapping():
            return (
                "{" + ",".join(f"{_key(key)}:{_written(item)}" for key, item in value.items()) + "}"
            )
        case list():
            return f"[{','.join(map(_written, value))}]"
    return json.dumps(value)


class _Arguments(Syntax):
    def arguments(self, node: SchemaNode) -> str:
        return f'"{{" {self.members(_in_key_order(node), ("", ":"), self._value, ",")} "}}"'

    def key(self, name: str) -> str:
        return _key(name)

    def _value(self, schema: Any) -> str:
        return self.rule(
            json.dumps(schema), lambda: " | ".join(map(self._case, self.cases(schema)))
        )

    def _case(self, node: SchemaNode) -> str:
        match node["type"]:
            case "string":
                return self.terminal(
                    f"{quote(_QUOTE)} {self.raw_string(node, _QUOTE)} {quote(_QUOTE)}"
                )
            case "object" | "array" if "enum" in node:
                return " | ".join(quote(_written(value)) for value in node["enum"])
            case "object":
                return self.arguments(node)
            case "array":
                return f'"[" {self.items(node, self._value, ",")} "]"'
        return self.json(node)


def _in_key_order(node: SchemaNode) -> SchemaNode:
    """Sorts a schema's properties as the template does, and as the model has learned to.

    A grammar in another order would make the model skip some.
    """
    properties = node.get("properties", {})
    return node | {
        "properties": {key: properties[key] for key in sorted(properties, key=str.lower)}
    }


FORMATS = (
    Gemma4(),
    ReasoningFormat(
        names=("gemma4",), opener="<|channel>thought", closer="<channel|>", markers=("<|channel>",)
    ),
)

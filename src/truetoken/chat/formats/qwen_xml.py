"""`<tool_call><function=f><parameter=k>...`: Qwen3-Coder, Qwen3.5 and later, Nemotron 3.

A value has no quotes, so only the tool's schema tells the text `1` from the number.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from truetoken.chat.format import CallFormat
from truetoken.chat.literals import escaped, python_as_json
from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import MalformedError, Reading, Scanner, Sink
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.alternatives import Node
from truetoken.grammar.property_types import PropertyTypes
from truetoken.grammar.schemas import Schema
from truetoken.grammar.syntax import Syntax
from truetoken.grammar.writer import GrammarWriter, quote

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_KEY = re.compile(r"[^>\n]*")
# Where a parameter may be a string or this type, these texts are read as the type.
_LOOKS_LIKE = {
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
    "object": r"\{(?s:.*)\}",
    "array": r"\[(?s:.*)\]",
}


class QwenXml(CallFormat):
    names = ("qwen3_xml", "qwen3_coder")
    opener, closer = "<tool_call>", "</tool_call>"
    starts = (_FUNCTION,)

    def detect(self, template: str) -> bool:
        return all(tag in template for tag in (self.opener, _FUNCTION, _PARAMETER))

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        heads = (writer.literal(f"\n{_FUNCTION}{name}>\n") for name in tools)
        bodies = (writer.json(schema, _Parameters.write) for schema in tools.values())
        call = " | ".join(map(" ".join, zip(heads, bodies, strict=True)))
        end = writer.literal(f"\n{self.closer}")
        calls = writer.series(f"({call}) {end}", f"\n{self.opener}", is_single=is_single)
        return calls if is_single else f'{calls} "\\n"?'

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(self.opener)
        yield from text.run()
        yield from text.expect(_FUNCTION)
        name = yield from text.run(NAME_CHARACTERS)
        yield from text.expect(">")
        types = PropertyTypes(calls.open(name).parameters)
        calls.add("{")
        separator = ""
        yield from text.run()
        while (yield from text.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
            key = yield from text.run(_KEY)
            yield from text.expect(">")
            calls.add(f'{separator}"{escaped(key)}": ')
            separator = ", "
            if (allowed := types.of(key)) == {"string"}:
                calls.add('"')
                yield from _read_text(text, lambda piece: calls.add(escaped(piece)))
                calls.add('"')
            else:
                pieces: list[str] = []
                yield from _read_text(text, pieces.append)
                calls.add(_as_json("".join(pieces), allowed))
        calls.add("}")
        calls.close()

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        def parameter(key: str, value: object) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return f"{_PARAMETER}{key}>\n{text}\n{_END_PARAMETER}\n"

        bodies = ("".join(parameter(*item) for item in call.items) for call in calls)
        return [
            f"\n{_FUNCTION}{call.name}>\n{body}{_END_FUNCTION}\n"
            for call, body in zip(calls, bodies, strict=True)
        ]


def _read_text(text: Scanner, out: Sink) -> Reading[None]:
    """One line break at each end belongs to the tags. All other whitespace is the value's."""
    yield from text.accept("\n")
    while True:
        yield from text.until(f"\n{_END_PARAMETER}", _END_PARAMETER, sink=out)
        tag = yield from text.expect(f"\n{_END_PARAMETER}", _END_PARAMETER)
        spaces = yield from text.run()
        if (yield from text.peek(_PARAMETER, _END_FUNCTION)) or text.ends_inside(
            _PARAMETER, _END_FUNCTION
        ):
            return
        out(tag + spaces)  # the value only mentions the tag


def _as_json(text: str, types: set[str]) -> str:
    looks_typed = any(re.fullmatch(_LOOKS_LIKE[kind], text) for kind in types - {"string"})
    if looks_typed or "string" not in types:
        with suppress(MalformedError):  # some of the templates write Python's literals
            return python_as_json(text)
    return f'"{escaped(text)}"'


class _Parameters(Syntax):
    def arguments(self, node: Node) -> str:
        members = self.members(node, (_PARAMETER, ">\n"), self._value, "")
        return f"{members} {quote(_END_FUNCTION)}"

    def key(self, name: str) -> str:
        if not _KEY.fullmatch(name):
            raise ValueError("a tag cannot hold this name")
        return name

    def _value(self, schema: Any) -> str:
        end = quote(f"\n{_END_PARAMETER}\n")
        cases = [{"type": "string"}] if schema in ({}, True) else self.cases(schema)
        kinds = {case["type"].replace("integer", "number") for case in cases} - {"string"}
        typed = " | ".join(f"/{_LOOKS_LIKE[kind]}/" for kind in sorted(kinds))
        options = []
        for case in cases:
            if case["type"] == "string":
                text = self.raw_string(case, _END_PARAMETER) + (f" & ~({typed})" if typed else "")
                options.append(self.terminal(f"({text}) {end}"))
            else:
                options += (
                    f"{value} {end}" for value in (self.json(case), *self.python_words(case))
                )
        return " | ".join(options)


FORMATS = (QwenXml(),)

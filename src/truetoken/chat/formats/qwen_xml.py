"""`<tool_call><function=f><parameter=k>...`: Qwen3-Coder, Qwen3.5 and later, Nemotron 3.

A value has no quotes, so only the tool's schema tells the text `1` from the number.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat
from truetoken.chat.formats.hermes import END_RESULT, RESULT
from truetoken.chat.literals import escaped, python_as_json
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import MalformedError, Reading, Scanner, Sink
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.alternatives import SchemaNode
from truetoken.grammar.syntax import Syntax
from truetoken.grammar.writer import GrammarWriter, SyntaxWriter, quote, spaced

_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_AFTER_A_VALUE = (_PARAMETER, _END_FUNCTION, _END_CALL)
# Under a grammar no value holds these, so a model that forgets the closing tag is led to it.
_NOT_IN_A_VALUE = (_END_PARAMETER, "\n<parameter", "\n</function")
_KEY = re.compile(r"[^>\n]*")
_NAME = re.compile(r"[^<>\n]*")  # of a tag inside a value, where another tag may follow at once
# Where a parameter may be a string or this type, these texts are read as the type.
_LOOKS_LIKE = {
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
    "object": r"\{(?s:.*)\}",
    "array": r"\[(?s:.*)\]",
}
# A grammar must know a string from such a value before its closing tag, since llguidance's lexer
# never steps back.
_BEGINS_LIKE = {
    **{kind: rf"({regex})(\n(?s:.*))?" for kind, regex in _LOOKS_LIKE.items()},
    "object": r"\{(?s:.*)",
    "array": r"\[(?s:.*)",
}


class QwenXml(CallFormat):
    names = ("qwen3_xml", "qwen3_coder")
    opener, after_opener, closer = _CALL, "\n", _END_CALL
    other_tags = (_FUNCTION,)
    result_tags = (RESULT, END_RESULT)

    @property
    def syntax(self) -> SyntaxWriter:
        return _Parameters.write

    def detect(self, template: str) -> bool:
        return all(tag in template for tag in (self.opener, _FUNCTION, _PARAMETER))

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        heads = (writer.literal(f"\n{_FUNCTION}{name}>\n") for name in arguments)
        call = " | ".join(map(" ".join, zip(heads, arguments.values(), strict=True)))
        end = writer.literal(f"\n{self.closer}")
        calls = writer.series(f"({call}) {end}", f"\n{self.opener}", is_single=is_single)
        return calls if is_single else f'{calls} "\\n"?'

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        heads = (writer.literal(f"{name}>\n") for name in arguments)
        call = writer.rule(" | ".join(map(" ".join, zip(heads, arguments.values(), strict=True))))
        end = spaced(self.closer)
        return {self.opener: f"{spaced(_FUNCTION)} {call} {end}", _FUNCTION: f"{call} {end}?"}

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.accept(self.opener)
        yield from text.run()
        yield from text.expect(_FUNCTION)
        name = yield from text.run(NAME_CHARACTERS)
        yield from text.expect(">")
        types = calls.open(name).property_types
        values = _ValueReader(text, types.names, takes_slips=not calls.is_constrained)
        calls.add("{")
        separator = ""
        yield from text.run()
        key = yield from values.next_key()
        while key is not None:
            calls.add(f'{separator}"{escaped(key)}": ')
            separator = ", "
            if (allowed := types.of(key)) == {"string"}:
                calls.add('"')
                key = yield from values.read(key, lambda piece: calls.add(escaped(piece)))
                calls.add('"')
            else:
                pieces: list[str] = []
                key = yield from values.read(key, pieces.append)
                calls.add(_as_json("".join(pieces), allowed))
        calls.add("}")
        calls.close()

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        def parameter(key: str, value: object) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return f"{_PARAMETER}{key}>\n{text}\n{_END_PARAMETER}\n"

        bodies = ("".join(parameter(*item) for item in call.value.items()) for call in calls)
        return "\n".join(
            f"{_CALL}\n{_FUNCTION}{call.name}>\n{body}{_END_FUNCTION}\n{_END_CALL}"
            for call, body in zip(calls, bodies, strict=True)
        )


class _ValueReader:
    """Finds where each value of one call ends.

    Nothing in a value is escaped, so a tag there may be quoted, or may show that the model left
    out a closing tag. Where both readings stay possible, the call is malformed.
    """

    def __init__(self, text: Scanner, listed: Collection[str], *, takes_slips: bool) -> None:
        self._text, self._listed, self._takes_slips = text, listed, takes_slips
        self._seen: set[str] = set()
        self._has_slipped = False

    def next_key(self) -> Reading[str | None]:
        """Reads the next parameter's tag, or the call's end, which may lack `</function>`."""
        if (yield from self._text.peek(_END_CALL)):
            return None
        if (yield from self._text.expect(*_AFTER_A_VALUE)) != _PARAMETER:
            return None
        key = yield from self._text.run(_KEY)
        yield from self._text.expect(">")
        return key

    def read(self, key: str, out: Sink) -> Reading[str | None]:
        """Reads the value of `key`, and returns the next key.

        One line break at each end belongs to the tags. All other whitespace is the value's.
        """
        text, num_quoted = self._text, 0  # quoted parameters that are still open
        _refuse_if(self._takes_slips and key in self._seen)  # two calls may have run together
        self._seen.add(key)
        has_own_lines = bool((yield from text.accept("\n")))
        names_a_due_key = False
        slips = (_PARAMETER, _END_FUNCTION, _FUNCTION) if self._takes_slips else ()
        tags = [_END_PARAMETER, *(f"\n{tag}" for tag in (_END_PARAMETER, *slips))]
        tags += slips[:1] if has_own_lines else slips
        # An empty value's line break has been read already.
        tag = first = yield from text.accept(*slips)
        while True:
            if not tag:
                yield from text.until(*tags, sink=out)
                tag = yield from text.expect(*tags)
            is_placed = bool(first) or tag.startswith("\n") or not has_own_lines  # as a real tag is
            if tag.endswith(_FUNCTION):  # the value quotes a whole call
                rest = (yield from text.through(_END_FUNCTION)) + _END_FUNCTION
            elif tag.endswith(_PARAMETER):
                name = yield from text.run(_NAME)
                rest = name + (yield from text.accept(">"))
                is_due = name not in self._seen and (name in self._listed or not self._listed)
                names_a_due_key |= is_due
                if rest != name and (not has_own_lines or (yield from text.peek("\n"))):
                    if is_due and is_placed:
                        self._has_slipped = True
                        return name
                    num_quoted += is_due or is_placed
            elif tag.endswith(_END_FUNCTION):
                rest = (yield from text.run()) + (yield from text.accept(_END_CALL))
                rest += yield from text.run()
                if (yield from text.at_end()) or (yield from text.peek(_CALL)):
                    _refuse_if(num_quoted > 0)
                    return None
            else:
                rest = yield from text.run()
                if (yield from text.peek(*_AFTER_A_VALUE)) or text.ends_inside(*_AFTER_A_VALUE):
                    _refuse_if(num_quoted > 0 or (names_a_due_key and not is_placed))
                    return (yield from self.next_key())
                is_doubled = rest.endswith("\n") and (yield from text.accept(_END_PARAMETER))
                # This may close what was taken for a slip, or may be one tag too many.
                _refuse_if(not num_quoted and bool(self._has_slipped or is_doubled))
                num_quoted = max(num_quoted - 1, 0)
                if is_doubled:
                    out(tag + rest[:-1])
                    tag, first = f"\n{_END_PARAMETER}", ""
                    continue
            out(tag + rest)
            tag = first = ""


def _refuse_if(is_ambiguous: bool) -> None:
    if is_ambiguous:
        raise MalformedError


def _as_json(text: str, types: set[str]) -> str:
    looks_typed = any(re.fullmatch(_LOOKS_LIKE[kind], text) for kind in types - {"string"})
    if looks_typed or "string" not in types:
        with suppress(MalformedError):  # some of the templates write Python's literals
            return python_as_json(text)
    return f'"{escaped(text)}"'


class _Parameters(Syntax):
    def arguments(self, node: SchemaNode) -> str:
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
        typed = " | ".join(f"/{_BEGINS_LIKE[kind]}/" for kind in sorted(kinds))
        options = []
        for case in cases:
            if case["type"] == "string":
                text = self.raw_string(case, *_NOT_IN_A_VALUE) + (f" & ~({typed})" if typed else "")
                options.append(self.terminal(f"({text}) {end}"))
            else:
                options += (
                    f"{value} {end}" for value in (self.json(case), *self.python_words(case))
                )
        return " | ".join(options)


FORMATS = (QwenXml(),)

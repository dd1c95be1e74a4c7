"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`, or before 2025 a JSON list; and `[THINK]`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from truetoken.chat import json_calls
from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat, ReasoningFormat
from truetoken.chat.messages import Message, MessageToolCall
from truetoken.chat.scanner import Reading, Scanner
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.writer import SOME_SPACE, GrammarWriter

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID = re.compile(r"[A-Za-z0-9]{9}")


class Mistral(CallFormat):
    names = ("mistral",)
    opener = "[TOOL_CALLS]"
    markers = (_ARGS, _CALL_ID)
    result_tags = ("[TOOL_RESULTS]", "[/TOOL_RESULTS]")

    def detect(self, template: str) -> bool:
        return self.opener in template and _ARGS in template

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        return writer.series(_named_call(writer, arguments), self.opener, is_single=is_single)

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        listed = json_calls.AnySpelling(writer, arguments, is_single).call_or_list
        return {self.opener: f"{SOME_SPACE}? ({_named_call(writer, arguments)}) | {listed}"}

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.expect(self.opener)
        yield from text.run()
        if not (name := (yield from text.run(NAME_CHARACTERS))):
            yield from json_calls.parse(text, calls)
            return
        if (yield from text.expect(_ARGS, _CALL_ID)) == _CALL_ID:
            yield from text.through(_ARGS)
        yield from json_calls.parse_arguments(text, calls, name)

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return "".join(f"{self.opener}{call.name}{_ARGS}{call.text}" for call in calls)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Rewrites calls' ids to nine letters and digits, which several templates insist on."""
        return [
            replace(
                message,
                tool_calls=tuple(replace(c, id=_short(c.id)) for c in message.tool_calls),
                tool_call_id=_short(message.tool_call_id) if message.role == "tool" else None,
            )
            for message in messages
        ]


class MistralList(Mistral):
    def detect(self, template: str) -> bool:
        return self.opener in template and _ARGS not in template

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        return f'" "? {json_calls.list_grammar(writer, arguments, is_single)}'

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return f"{self.opener}[{', '.join(map(json_calls.write, calls))}]"


def _named_call(writer: GrammarWriter, arguments: Arguments) -> str:
    middle = f"({writer.literal(_CALL_ID)} /{_ID.pattern}/)? {writer.literal(_ARGS)}"
    return " | ".join(f"{writer.literal(n)} {middle} {value}" for n, value in arguments.items())


def _short(call_id: object) -> str:
    text = str(call_id)
    return text if _ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


FORMATS = (
    Mistral(),
    MistralList(),
    ReasoningFormat(names=("mistral",), opener="[THINK]", closer="[/THINK]"),
)

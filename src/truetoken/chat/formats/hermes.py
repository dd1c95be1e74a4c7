"""`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen 2.5 and 3, SmolLM3, Granite 4."""

from collections.abc import Mapping, Sequence

from truetoken.chat import json_calls
from truetoken.chat.format import CallFormat
from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter

RESULT, END_RESULT = "<tool_response>", "</tool_response>"
_FENCE = "```json"


class Hermes(CallFormat):
    names = ("hermes", "granite4")
    opener, closer = "<tool_call>", "</tool_call>"
    starts = ("{", _FENCE)  # as Qwen2.5-Coder writes its calls

    def detect(self, template: str) -> bool:
        return self.opener in template and not ("<function=" in template or "<arg_key>" in template)

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        end = writer.literal(f"\n{self.closer}")
        call = f'"\\n" ({json_calls.grammar(writer, tools)}) {end}'
        calls = writer.series(call, f"\n{self.opener}", is_single=is_single)
        # A model that sets out to invent the result must not be steered into one more call.
        return calls if is_single else f'{calls} ("\\n" {writer.literal(RESULT)}?)?'

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        opener = yield from text.accept(self.opener, _FENCE)
        yield from json_calls.parse(text, calls)
        if opener == _FENCE:
            yield from text.run()
            if (yield from text.accept("```")):
                text.drain()

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return [f"\n{json_calls.write(call)}\n" for call in calls]


HERMES = Hermes()
FORMATS = (HERMES,)

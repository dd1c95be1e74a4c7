"""`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen 2.5 and 3, SmolLM3, Granite 4."""

from collections.abc import Sequence

from truetoken.chat import json_calls
from truetoken.chat.calls import CallCollector
from truetoken.chat.formats.base import Arguments, CallFormat
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import Reading, Scanner
from truetoken.grammar.writer import GrammarWriter, spaced

RESULT, END_RESULT = "<tool_response>", "</tool_response>"
_FENCE, _END_FENCE = "```json", "```"


class Hermes(CallFormat):
    names = ("hermes", "granite4")
    opener, closer = "<tool_call>", "</tool_call>"
    after_opener = "\n"
    result_tags = (RESULT, END_RESULT)
    starts = ("{", _FENCE)  # as Qwen2.5-Coder writes its calls

    def detect(self, template: str) -> bool:
        return self.opener in template and not ("<function=" in template or "<arg_key>" in template)

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        end = writer.literal(f"\n{self.closer}")
        call = f'"\\n" ({json_calls.grammar(writer, arguments)}) {end}'
        calls = writer.series(call, f"\n{self.opener}", is_single=is_single)
        # A model that sets out to invent the result must not be steered into one more call.
        return calls if is_single else f'{calls} ("\\n" {writer.literal(RESULT)}?)?'

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        spelling = json_calls.AnySpelling(writer, arguments, is_single)
        return {self.opener: f"{spelling.call_or_list} {spaced(self.closer)}"}

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        spelling = json_calls.AnySpelling(writer, arguments, is_single)
        end = spaced(_END_FENCE)
        fenced = f"{spaced(_FENCE)} {spelling.call_or_list} {end}"
        more = "" if is_single else f"({spelling.call} | {fenced})*"
        return [
            f"{spelling.untagged_call()} {spaced(self.closer)}? {more}",
            f"{spelling.untagged_after(_FENCE)} {end} {more}",
        ]

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        opener = yield from text.accept(self.opener, _FENCE)
        yield from json_calls.parse(text, calls)
        if opener == _FENCE:
            yield from text.run()
            if (yield from text.accept(_END_FENCE)):
                text.drain()

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return "\n".join(f"{self.opener}\n{json_calls.write(c)}\n{self.closer}" for c in calls)


HERMES = Hermes()
FORMATS = (HERMES,)

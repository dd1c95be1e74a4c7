"""Harmony, gpt-oss's format: a reply is a series of messages, each on a channel.

The reasoning parser reads every header. It passes a call on behind one form of header, since the
model may name the function before the channel or after it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

from truetoken.chat import json_calls
from truetoken.chat.calls import CallCollector, CallStyle
from truetoken.chat.formats.base import Arguments, CallFormat, ReasoningFormat
from truetoken.chat.messages import Message, MessageToolCall
from truetoken.chat.scanner import Reading, Scanner, Sink
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.writer import GrammarWriter, escape
from truetoken.types import ReasoningMarkers

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_JSON = " <|constrain|>json"
_MARKERS = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>")
_CALL = f"{_CHANNEL}commentary to=functions."
_HEADER_STARTS = (_START, _CHANNEL, " to=")
_ANY_TYPE = f"/( ?{escape('<|constrain|>')} ?json| json| code)?{escape(_MESSAGE)}/"
# The number of the header that models write. The template names the function before the channel.
_CHANNEL_FIRST = 1
_TEMPLATES_HEADER = re.compile(r"([^<]*)<\|channel\|>commentary json(?=<\|message\|>)")
_RECIPIENT = re.compile(r"to=(functions\.)?([\w.:/-]+)")


def _is_harmony(template: str) -> bool:
    return all(tag in template for tag in (_START, _CHANNEL, _MESSAGE))


class HarmonyCalls(CallFormat):
    names = ("openai",)
    opener = _CALL
    markers = _MARKERS
    has_parallel_calls = False  # a call ends the reply

    @property
    def opener_in_history(self) -> str:
        return f"{_START}assistant"

    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def grammar(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
        heads = (writer.literal(name + _JSON + _MESSAGE) for name in arguments)
        return " | ".join(map(" ".join, zip(heads, arguments.values(), strict=True)))

    def after_tags(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool
    ) -> dict[str, str]:
        return {self.opener: _named_call(writer, arguments, _ANY_TYPE)}

    def untagged(self, writer: GrammarWriter, arguments: Arguments, is_single: bool) -> list[str]:
        """The grammars of a call's other headers, and of commentary before it."""
        channel = f"/{escape(_CHANNEL)}(commentary|analysis)/"
        call = writer.rule(
            f'{channel} " to=functions." {_named_call(writer, arguments, _ANY_TYPE)}'
            f' | " to=functions." {_named_call(writer, arguments, f"{channel} {_ANY_TYPE}")}'
        )
        remark = f"{writer.literal(f'{_CHANNEL}commentary{_MESSAGE}')} {writer.text_through(_END)}"
        return [f"({remark} {writer.literal(f'{_START}assistant')})? {call}"]

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.expect(self.opener)
        name = yield from text.run(NAME_CHARACTERS)
        calls.opening = _CHANNEL_FIRST if (yield from text.through(_MESSAGE)) == _JSON else 0
        yield from json_calls.parse_arguments(text, calls, name)

    def write(self, calls: Sequence[MessageToolCall]) -> str:
        return "".join(f"{self.opener}{call.name}{_JSON}{_MESSAGE}{call.text}" for call in calls)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Gives each call a message of its own, directly before its result.

        The template shows only a message's first call, and names a result after the last call.
        """
        adapted: list[Message] = []
        for is_result, group in groupby(messages, lambda message: message.role == "tool"):
            run = list(group)
            if is_result and adapted and adapted[-1].tool_calls:
                adapted += _interleaved(adapted.pop(), run)
            else:
                adapted += run
        return [each for message in adapted for each in message.for_each_call()]

    def restore(self, before: str, after: str, text: str, call: MessageToolCall) -> tuple[str, str]:
        """Writes `text` on the commentary channel, and gives the call its own header."""
        head, start, rest = before.rpartition(self.opener_in_history)
        remark = f"{start}{_CHANNEL}commentary{_MESSAGE}{text}{_END}" if text else ""
        header = _TEMPLATES_HEADER.match(after)
        if header and CallStyle.of(call.id).opening == _CHANNEL_FIRST:
            rest, after = _CALL, header[1] + _JSON + after[header.end() :]
        return head + remark + start + rest, after


def _named_call(writer: GrammarWriter, arguments: Arguments, after_name: str) -> str:
    calls = (f"{writer.literal(name)} {after_name} {value}" for name, value in arguments.items())
    return writer.rule(" | ".join(calls))


def _interleaved(message: Message, results: list[Message]) -> Iterator[Message]:
    """The message's calls in the order of their results, each before its own."""
    places = {str(result.tool_call_id): place for place, result in enumerate(results)}
    calls = sorted(message.tool_calls, key=lambda call: places.get(str(call.id), len(results)))
    pairs = zip_longest(replace(message, tool_calls=tuple(calls)).for_each_call(), results)
    return (each for pair in pairs for each in pair if each)


class HarmonyChannels(ReasoningFormat):
    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def outline(self, is_open: bool) -> ReasoningMarkers:
        return super().outline(is_open)._replace(header_starts=_HEADER_STARTS, header_end=_MESSAGE)

    def opening_grammar(self, writer: GrammarWriter, is_text_free: bool) -> str:
        return super().opening_grammar(writer, is_text_free=False)  # a header comes first

    def closing_grammar(self, writer: GrammarWriter) -> str:
        return f"{writer.text_through(self.closer)} {writer.literal(f'{_START}assistant')}"

    def parse(self, text: Scanner, is_open: bool, reasoning: Sink, answer: Sink) -> Reading[int]:
        has_reasoned, analysis_gap, answer_gap = False, "", ""
        while (yield from text.peek(*_HEADER_STARTS)):
            pieces: list[str] = []
            yield from text.until(_MESSAGE, sink=pieces.append)
            if not (yield from text.accept(_MESSAGE)):
                break
            header = "".join(pieces)
            if recipient := _RECIPIENT.search(header):
                is_channel_first = header.endswith(f"{_CALL}{recipient[2]}{_JSON}")
                answer(f"{_CALL}{recipient[2]}{_JSON * is_channel_first}{_MESSAGE}")
                break
            if f"{_CHANNEL}analysis" in header:
                reasoning(analysis_gap)
                has_reasoned, analysis_gap, sink = True, "\n", reasoning
            else:  # the final answer, or a remark before a call
                answer(answer_gap)
                answer_gap, sink = "\n", answer
                if f"{_CHANNEL}final" in header:
                    break
            yield from text.until(_END, sink=sink)
            if not (yield from text.accept(_END)):
                return (text.offset + 1) * has_reasoned
        else:
            if text.ends_inside(_START, _CHANNEL):
                yield from text.until()
        return text.offset * has_reasoned


FORMATS = (
    HarmonyCalls(),
    HarmonyChannels(
        names=("openai_gptoss",),
        opener=f"{_CHANNEL}analysis{_MESSAGE}",
        closer=_END,
        answer_opener=f"{_CHANNEL}final{_MESSAGE}",
        efforts=("low", "medium", "high"),
        markers=_MARKERS,
    ),
)

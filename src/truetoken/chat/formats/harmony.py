"""Harmony, gpt-oss's format: a reply is a series of messages, each on a channel.

The reasoning parser reads every header. It passes a call on behind one form of header, since the
model may name the function before the channel or after it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from truetoken.chat import json_calls
from truetoken.chat.format import CallFormat, ReasoningFormat
from truetoken.chat.messages import Message, ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import Reading, Scanner, Sink
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_JSON = " <|constrain|>json"
_MARKERS = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>")
_CALL = f"{_CHANNEL}commentary to=functions."
_RECIPIENT = re.compile(r"to=(functions\.)?([\w.:/-]+)")


def _is_harmony(template: str) -> bool:
    return all(tag in template for tag in (_START, _CHANNEL, _MESSAGE))


class HarmonyCalls(CallFormat):
    names = ("openai",)
    opener = _CALL
    markers = _MARKERS

    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def grammar(self, writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
        """A call ends the reply, so there is never more than one."""
        return " | ".join(
            f"{writer.literal(name + _JSON + _MESSAGE)} {writer.json(schema)}"
            for name, schema in tools.items()
        )

    def parse(self, text: Scanner, calls: CallCollector) -> Reading[None]:
        yield from text.expect(self.opener)
        name = yield from text.run(NAME_CHARACTERS)
        yield from text.through(_MESSAGE)
        yield from json_calls.parse_arguments(text, calls, name)

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return [f"{call.name}{_JSON}{_MESSAGE}{call.text}" for call in calls]

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template shows a message's first call alone, and names a result after the last call.

        So each call gets a message of its own, directly before its result.
        """
        adapted: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if message.role != "tool":
                adapted += waiting
                waiting = _one_for_each_call(message)
            elif waiting:
                ids = [each.tool_calls[0].id for each in waiting]
                at = ids.index(message.tool_call_id) if message.tool_call_id in ids else 0
                if at:  # the reasoning stays in front
                    waiting[at] = replace(waiting[at], reasoning=waiting[0].reasoning)
                    waiting[0] = replace(waiting[0], reasoning=None)
                adapted.append(waiting.pop(at))
            adapted += [] if message.tool_calls else [message]
        return adapted + waiting


def _one_for_each_call(message: Message) -> list[Message]:
    # Beside a call, the template takes a content or reasoning, but not both.
    lead = "\n\n".join(str(text) for text in (message.reasoning, message.content) if text)
    return [
        Message(role=message.role, reasoning=None if number else lead or None, tool_calls=(call,))
        for number, call in enumerate(message.tool_calls)
    ]


class HarmonyChannels(ReasoningFormat):
    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def grammar(self, writer: GrammarWriter, is_open: bool) -> str:
        analysis = f"{writer.literal(self.opener)} {writer.text_through(self.closer)}"
        return f"({analysis} {writer.literal(f'{_START}assistant')})?"

    def parse(self, text: Scanner, is_open: bool, reasoning: Sink, answer: Sink) -> Reading[int]:
        has_reasoned, analysis_gap, answer_gap = False, "", ""
        while (yield from text.peek(_START, _CHANNEL, " to=")):
            pieces: list[str] = []
            yield from text.until(_MESSAGE, sink=pieces.append)
            if not (yield from text.accept(_MESSAGE)):
                break
            header = "".join(pieces)
            if recipient := _RECIPIENT.search(header):
                answer(f"{_CALL}{recipient[2]}{_JSON}{_MESSAGE}")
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

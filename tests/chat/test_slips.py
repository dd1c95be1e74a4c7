"""The slips that models make give the call that was meant or none, and never other arguments."""

import json
import random

import pytest
from chat.test_formats import ask, calls_of, read

from truetoken.chat.parts import CallPart
from truetoken.service import MessageToolCall
from truetoken.types import Finish

RING = {"properties": {"bell": {"type": "string"}, "times": {"type": "integer"}}}
TOOLS = [{"function": {"name": "ring", "parameters": RING}}]
OPEN, CLOSE = "<tool_call>\n<function=ring>\n", "</function>\n</tool_call>"
BELL, TIMES, END = "<parameter=bell>\nnorth\n", "<parameter=times>\n2\n", "</parameter>\n"
WHOLE = OPEN + BELL + END + TIMES + END + CLOSE
MEANT = ("ring", {"bell": "north", "times": 2})


@pytest.mark.parametrize(
    "text",
    [
        OPEN + BELL + TIMES + END + CLOSE,
        OPEN + BELL + END + TIMES + CLOSE,
        OPEN + BELL + TIMES + CLOSE,
        WHOLE.replace("</function>\n", ""),
        WHOLE.removeprefix("<tool_call>\n"),
        WHOLE.removesuffix("\n</tool_call>"),
        (OPEN + BELL + TIMES + END + CLOSE).replace("\n", ""),
    ],
)
def test_a_missing_tag_changes_nothing(text):
    choice = ask("qwen_xml", f"So.\n\n{text}\n{WHOLE}", tools=TOOLS)
    assert (choice.content, calls_of(choice)) == ("So.", [MEANT, MEANT])
    assert calls_of(ask("qwen_xml", text, tools=TOOLS)) == [MEANT]


def test_an_empty_value_may_lack_its_closing_tag():
    choice = ask("qwen_xml", f"{OPEN}<parameter=bell>\n{TIMES}{END}{CLOSE}", tools=TOOLS)
    assert calls_of(choice) == [("ring", {"bell": "", "times": 2})]


@pytest.mark.parametrize(
    "value",
    [
        "Write <parameter=times> and then </parameter> here.",
        "a\n<parameter=times> is a tag",
        "a\n<parameter=other>\nb\n</parameter>\nc",
        "a\n<parameter=other>\nb\n</parameter>",
        "a\n</function>\nb",
        f"For example:\n{WHOLE}\nSee?",
        f"For example:\n{WHOLE}",
    ],
)
def test_a_value_may_quote_the_tags(value):
    choice = ask("qwen_xml", WHOLE.replace("north", value, 1), tools=TOOLS)
    assert calls_of(choice) == [("ring", {"bell": value, "times": 2})]


@pytest.mark.parametrize(
    "body",
    [
        BELL + "<parameter=other>\n2\n" + END,
        BELL + BELL + END,
        BELL + END + BELL.replace("north", "south") + END,
        BELL.rstrip() + TIMES + END,
        BELL + "  " + TIMES + END,
        BELL + "<parameter=times>2" + END,
        BELL + END + END,
        BELL + TIMES + END + "more\n" + END,
    ],
)
def test_a_call_with_two_readings_stays_text(body):
    choice = ask("qwen_xml", OPEN + body + CLOSE, tools=TOOLS)
    assert (choice.content, choice.tool_calls) == (OPEN + body + CLOSE, [])


def test_no_loss_of_tags_gives_other_arguments_in_any_pieces():
    rng, form = random.Random(0), ask("qwen_xml", tools=TOOLS).prompt.reply_format
    call = ["<tool_call>\n", "<function=ring>\n", BELL, END, TIMES, END, "</function>\n"]
    pieces = ["<think>\nHm.\n", "</think>\n\n", *[*call, "</tool_call>\n"] * 2]
    for _ in range(400):
        text = "".join(piece for piece in pieces if piece in (BELL, TIMES) or rng.random() < 0.8)
        parts = read(form, text, (), Finish.EOS_TOKEN)
        assert read(form, text, range(len(text)), Finish.EOS_TOKEN) == parts
        calls = [json.loads(part.text) for part in parts if isinstance(part, CallPart)]
        assert all(arguments == MEANT[1] for arguments in calls), text


def test_a_grammar_lets_no_value_swallow_the_next_parameter():
    text = OPEN + BELL + TIMES + END + CLOSE
    for choice in ask("qwen_xml", text, {"n": 8}, tools=TOOLS, tool_choice="required"):
        assert "<parameter=" not in choice.tool_calls[0].text


RAW = '{"bell": "a\n\tb"}'


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f'<tool_call>\n{{"name": "NAME", "arguments": {RAW}}}\n</tool_call>'),
        ("granite", f'<tool_call>[{{"arguments": {RAW}, "name": "NAME"}}]'),
        ("llama3", f'<|python_tag|>{{"name": "NAME", "parameters": {RAW}}}'),
        ("mistral", f"[TOOL_CALLS]NAME[ARGS]{RAW}"),
        ("harmony", f"<|channel|>commentary to=functions.NAME<|message|>{RAW}"),
        ("gemma4", '<|tool_call>call:NAME{bell:<|"|>a\n\tb<|"|>}<tool_call|>'),
        ("lfm", '<|tool_call_start|>[NAME(bell="a\n\tb")]<|tool_call_end|>'),
        ("qwen_xml", f"<tool_call>\n<function=NAME>\n<parameter=bell>\na\n\tb\n{END}{CLOSE}"),
    ],
)
@pytest.mark.parametrize("name", ["ring", "unlisted"])
def test_a_tagged_call_may_hold_a_raw_line_break_and_name_any_tool(family, text, name):
    choice = ask(family, text.replace("NAME", name), tools=TOOLS)
    assert (choice.content, calls_of(choice)) == ("", [(name, {"bell": "a\n\tb"})])


@pytest.mark.parametrize("family", ["qwen_xml", "hermes", "gemma4", "lfm"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_nullable_argument_can_be_null(family, choice):
    bell = {"properties": {"bell": {"type": "string", "nullable": True}}, "nullable": True}
    tools = [{"function": {"name": "ring", "parameters": bell}}]
    form = ask(family, tools=tools).prompt.reply_format.calls.format
    text = form.write([MessageToolCall(name="ring", arguments={"bell": None})])
    assert calls_of(ask(family, text, tools=tools, tool_choice=choice)) == [
        ("ring", {"bell": None})
    ]


@pytest.mark.parametrize("value", [12, True, [1], {"a": 1}, "12 a", "nothing"])
def test_a_grammar_takes_each_type_of_a_parameter_that_may_be_text(value):
    kinds = ["string", "integer", "boolean", "null", "array", "object"]
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": kinds}}}}}]
    form = ask("qwen_xml", tools=tools).prompt.reply_format.calls.format
    text = form.write([MessageToolCall(name="f", arguments={"a": value})])
    choice = ask("qwen_xml", text, tools=tools, tool_choice="required")
    assert calls_of(choice) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite", '<tool_call>[{"arguments": {"bell": "a"}, "name": "ring"}}]'),
        ("hermes", '<tool_call>\n{"name": "ring", "arguments": {"bell": "a"}}}\n</tool_call>'),
    ],
)
def test_a_brace_too_many_leaves_no_text(family, text):
    choice = ask(family, text, tools=TOOLS)
    assert (choice.content, calls_of(choice)) == ("", [("ring", {"bell": "a"})])

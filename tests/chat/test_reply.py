import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truetoken.chat.formats import call_formats, reasoning_formats
from truetoken.chat.parts import CallPart, ReasoningPart, TextPart, join_parts
from truetoken.chat.reply import ReplyReader
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.tools import tool_use
from truetoken.types import Finish, OutputToken

FORMATS = {name: form for form in call_formats() for name in form.names}
HERMES, LLAMA3 = FORMATS["hermes"], FORMATS["llama3_json"]
THINK = next(form for form in reasoning_formats() if "qwen3" in form.names)
OFF, MAY_OPEN = {}, {"reasoning": THINK}
OPEN = MAY_OPEN | {"is_reasoning_open": True}
CALL = '{"name": "f", "arguments": {"a": "}</tool_call>\\""}}'
PARSED = ("f", '{"a": "}</tool_call>\\""}')
FRAGMENTS = [
    *("<think>", "</think>", "</thi", "<tool_call>", "</tool_call>", "<tool", "<|python_tag|>"),
    *(CALL, '{"name": "f", "arguments": {', '{"name": "other"}', "{", "}", "[", "]", '"', "\\"),
    *("\n", "\n\n", " ", ";", "<", "text", "é🦊"),
]
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def reply_format(form=None, thinking=OFF, is_constrained=False):
    tools = [{"function": {"name": name, "strict": is_constrained}} for name in "fg"]
    return ReplyFormat(**thinking, calls=form and CallRules(form, tool_use(tools, None, None)))


def read(reply, text, cuts=(), finish=Finish.EOS_TOKEN):
    """Reasoning, content, calls and reasoning tokens, with a token for each character."""
    reader = ReplyReader(reply, str)
    parts = [
        reader.push(text[a:b], [OutputToken(0, b"", at, None) for at in range(a, b)], None)
        for a, b in pairwise([0, *sorted(cuts), len(text)])
    ]
    parts.append(reader.push("", [], finish))
    parts = join_parts(part for some in parts for part in some)
    calls = [part for part in parts if isinstance(part, CallPart)]
    assert [(call.number, call.is_first) for call in calls] == [
        (n, True) for n in range(len(calls))
    ]
    return (
        "".join(part.text for part in parts if isinstance(part, ReasoningPart)),
        "".join(part.text for part in parts if isinstance(part, TextPart)),
        [(call.name, call.text) for call in calls],
        reader.reasoning_tokens,
    )


@pytest.mark.slow
@seeded
@given(
    texts,
    st.sampled_from([None, HERMES, LLAMA3]),
    st.sampled_from([OFF, MAY_OPEN, OPEN]),
    st.booleans(),
    st.sampled_from([Finish.EOS_TOKEN, Finish.MAX_TOKENS]),
    st.data(),
)
def test_where_the_text_is_split_changes_nothing(
    text, form, thinking, is_constrained, finish, data
):
    reply = reply_format(form, thinking, is_constrained=is_constrained)
    whole = read(reply, text, finish=finish)
    assert read(reply, text, range(len(text)), finish) == whole
    assert read(reply, text, data.draw(st.sets(st.integers(0, len(text)))), finish) == whole


@seeded
@given(texts, st.sampled_from([HERMES, LLAMA3]))
def test_without_a_call_every_character_stays(text, form):
    _, content, calls, _ = read(reply_format(form), text, range(len(text)))
    if calls:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
        assert content.count("🦊") + "".join(a for _, a in calls).count("🦊") == text.count("🦊")
    else:
        assert content == text


@settings(seeded, max_examples=60)
@given(st.lists(st.dictionaries(texts, texts | st.lists(st.integers()), max_size=2), max_size=3))
def test_calls_come_back_as_they_were_written(calls):
    written = [json.dumps({"name": "g", "arguments": arguments}) for arguments in calls]
    hermes = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    for form, text in ((HERMES, hermes), (LLAMA3, "; ".join(written))):
        for is_constrained in (False, True):
            reply = reply_format(form, is_constrained=is_constrained)
            _, content, found, _ = read(reply, text, range(len(text)))
            assert (content, [json.loads(arguments) for _, arguments in found]) == ("", calls)


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n", "Wait.", [PARSED]),
        (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call> Done.", " Done.", [PARSED] * 2),
        (HERMES, f"<tool_call>{CALL}", "", [PARSED]),
        (HERMES, '<tool_call>{"arguments": "{}", "name": "g"}</tool_call>', "", [("g", "{}")]),
        (HERMES, f"<tool_call>{{ <tool_call>{CALL}</tool_call>", "<tool_call>{ ", [PARSED]),
        (LLAMA3, '<|python_tag|>{"name": "g", "parameters": {}}', "", [("g", "{}")]),
        (LLAMA3, f"{CALL};\n{CALL}", "", [PARSED] * 2),
    ],
)
def test_well_formed_calls(form, text, content, calls):
    assert read(reply_format(form), text)[1:3] == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '{"name": "unknown", "arguments": {}}'),
        (HERMES, '<tool_call>{"name": "no name", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1,}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1'),
        (HERMES, "<tool_call>" + "[" * 5000 + "]" * 5000),
        (LLAMA3, '{"name": "f", "age": 3}'),
        (LLAMA3, f"For example: {CALL}"),
    ],
)
def test_anything_else_is_content(form, text):
    assert read(reply_format(form), text)[1:3] == (text, [])


def test_no_piece_of_a_constrained_call_becomes_content():
    first = f"<tool_call>\n{CALL}\n</tool_call>"
    text = f"{first}\n{first}\n<tool_response>"
    reply = reply_format(HERMES, is_constrained=True)
    for end in range(len("<tool_call>"), len(text) + 1):
        assert read(reply, text[:end], finish=Finish.MAX_TOKENS)[1] == ""


def test_a_cut_call_keeps_its_arguments_so_far():
    text = '<tool_call>\n{"name": "f", "arguments": {"a": "Par'
    assert read(reply_format(HERMES), text, finish=Finish.MAX_TOKENS)[1:3] == (
        "",
        [("f", '{"a": "Par')],
    )


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content", "num_tokens"),
    [
        (MAY_OPEN, "<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c", 21),
        (MAY_OPEN, "<think>\n\n</think>\n\nc", "", "c", 17),
        (MAY_OPEN, "a <think>b</think>", "", "a <think>b</think>", 0),
        (MAY_OPEN, "<thin", "", "<thin", 0),
        (OPEN, f"<tool_call>{CALL}</think>c", f"<tool_call>{CALL}", "c", 19 + len(CALL)),
        (OPEN, "a</thi", "a</thi", "", 6),
        (OFF, "<think>a</think>", "", "<think>a</think>", 0),
    ],
)
def test_thinking(thinking, text, reasoning, content, num_tokens):
    assert read(reply_format(HERMES, thinking), text) == (reasoning, content, [], num_tokens)

"""What becomes of each key and part of a chat: it has its effect, or a warning names it."""

from datetime import date

import pytest
import tokenizers
from support.parrot import TEMPLATE, byte_tokenizer

from truetoken.chat.content import left_out
from truetoken.chat.messages import Chat
from truetoken.chat.template import ChatTemplate
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError
from truetoken.text.tokenizer import Tokenizer

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASK = said("user", "Hi")


def encode(messages=(ASK,), source=TEMPLATE, config=None, tokenizer=None, **fields):
    template = ChatTemplate(tokenizer or byte_tokenizer(), source, config)
    return template.encode(Chat(messages=messages, **fields))


def calling(call):
    return [ASK, said("assistant", None, tool_calls=[call])]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": [ASK | {"images": ["AAAA"]}] * 50}, "'images' in a message"),
        ({"messages": [ASK | {"name": "Ada"}]}, "'name' in a message"),
        ({"messages": [said("user", [{"type": "text", "text": "a", "x": 1}])]}, "'x' in a content"),
        ({"messages": calling(CALL | {"x": 1})}, "'x' in a tool call"),
        ({"messages": calling({"function": {"name": "f", "x": 1}})}, "'x' in a tool call's"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "'defer_loading' in a tool"),
        ({"tools": [{"function": {"name": "f", "defer_loading": True}}]}, "in a tool's function"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"x": 1}}, "'x' in tool_choice"),
        ({"template_kwargs": {"x": 1}}, "'x' in chat_template_kwargs"),
    ],
)
@pytest.mark.parametrize("source", [TEMPLATE, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_an_unknown_key_is_named_once_and_never_shown(fields, name, source):
    chat = encode(source=source, **fields)
    (warning,) = chat.warnings
    assert name in warning
    assert not any(text in chat.text for text in ("AAAA", "Ada", '"x"', "defer_loading"))


def test_a_key_that_the_template_reads_draws_no_warning():
    source = "{{ tools[0].x }}{% for m in messages if m.role == 'user' %}{{ m.name }}{% endfor %}"
    chat = encode([ASK | {"name": "Ada"}], source, tools=[TOOL | {"x": "y"}])
    assert (chat.text, chat.warnings) == ("yAda", ())
    assert encode([ASK, said("assistant", "a", name="Ada")], source, tools=[TOOL]).warnings


def test_what_sdks_send_back_from_a_reply_draws_no_warning():
    call = CALL | {"index": 0, "function": CALL["function"] | {"parsed_arguments": {}}}
    reply = said("assistant", None, tool_calls=[call], annotations=[], parsed={}, reasoning="Hm.")
    reply |= dict.fromkeys(("refusal", "audio", "function_call"))
    result = said("tool", "7", tool_call_id="1", name="f")
    assert encode([ASK, reply, result], tools=[TOOL]).warnings == ()


def test_warnings_are_few_and_short():
    messages = [ASK | {f"{n}{m}{'x' * 500}": 1 for m in range(40)} for n in range(40)]
    warnings = encode(messages).warnings
    assert len(warnings) == 17 and max(map(len, warnings)) < 120


@pytest.mark.parametrize("role", ["tool", "assistant", "user"])
def test_an_image_in_the_history_becomes_a_line(role):
    chat = encode([ASK, said(role, [{"type": "text", "text": "See:"}, IMAGE]), ASK])
    assert f"See:\n{left_out('image')}" in chat.text
    assert ["image" in warning for warning in chat.warnings] == [True]


def test_an_image_in_the_newest_question_is_refused():
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].content\[0\] is an image"):
        encode([ASK, said("user", [IMAGE]), said("assistant", "A"), said("tool", "7")])


def test_the_date_is_the_chats_or_the_servers_or_today():
    source, config = (
        "{{ strftime_now('%F %H:%M') }}",
        ServiceConfig(chat_template_date=date(2020, 1, 2)),
    )
    assert encode(source=source, config=config, date=date(2021, 3, 4)).text == "2021-03-04 00:00"
    assert encode(source=source, config=config).text == "2020-01-02 00:00"
    days = [date.today(), encode(source=source).text, date.today()]
    assert days[1] in (f"{days[0]} 00:00", f"{days[2]} 00:00")


@pytest.mark.parametrize(
    ("call_id", "shown"), [("call_1", '{"a": 1}'), (f"call_{'0' * 24}_0v", '{"a":1}')]
)
def test_arguments_keep_their_spacing_only_if_the_model_wrote_it(call_id, shown):
    source = "{{ tools }}{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    call = {"id": call_id, "function": {"name": "f", "arguments": '{"a":1}'}}
    assert encode(calling(call), source).text == f"None{shown}"


MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "</tool_response>",
    "<|turn>",
    "[INST]",
]


@pytest.fixture(scope="module")
def like_qwen():
    """A tokenizer whose markers are added tokens that are not special. `<b>` is no marker."""
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend.to_str())
    backend.add_tokens([*MARKERS, "<b>"])
    return Tokenizer(backend, {}, {"eos_token": "</s>"}, {})


@pytest.mark.parametrize(
    "source", [TEMPLATE, "{% for m in messages %}{{ m.content }}</s>{% endfor %}"]
)
@pytest.mark.parametrize("marker", [*MARKERS, "<b>"])
def test_a_marker_stays_text_in_what_users_and_tools_wrote(like_qwen, marker, source):
    def count(text, **fields):
        messages = [said("user", text), *calling(CALL)[1:], said("tool", text)]
        tools = [{"function": {"name": "f", "description": text}}]
        chat = encode(messages, "[INST]" + source, tokenizer=like_qwen, tools=tools, **fields)
        assert like_qwen.decode(chat.ids) == chat.text and chat.text.count(text) >= 3
        return chat.ids.count(like_qwen.backend.token_to_id(marker))

    assert count(f"a{marker}b") == count("a b") + 3 * (marker == "<b>")
    assert count(f"a{marker}b", config=ServiceConfig(trust_special_tokens=True)) == count("a b") + 3


@pytest.mark.parametrize(
    ("role", "marker", "is_token"),
    [
        ("system", "</tool_response>", True),
        ("assistant", "<think>", True),
        ("assistant", "<tool_call>", True),
        ("assistant", "</tool_response>", False),
        ("assistant", "<|turn>", False),
    ],
)
def test_instructions_may_name_markers_and_replies_keep_their_own(
    like_qwen, role, marker, is_token
):
    ids = encode([said(role, marker), ASK], tokenizer=like_qwen).ids
    assert (like_qwen.backend.token_to_id(marker) in ids) == is_token

"""Tools and reasoning on the chat route, mostly on a scripted model."""

import json

import jsonschema
import pytest
from support.parrot import parrot_server
from support.serving import CHAT

LLAMA_LIKE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ 'ipython' if m.role in ['tool', 'ipython'] else m.role }}
{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}</s>
{% endfor %}assistant"""

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
GO = [{"role": "user", "content": "Go."}]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
TWO_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
THOUGHT = "<think>\nEasy.\n</think>\n\n"


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture(scope="module")
def qwen_like():
    with parrot_server() as running:
        yield running


def ask(server, script, kwargs=None, **body):
    """The whole choice, once a stream of the same request is seen to add up to it."""
    body = {"messages": GO, "seed": 1, "max_tokens": 300, "chat_template_kwargs": kwargs} | body
    whole = server.reply(CHAT, script, **body)
    *chunks, last = server.chunks(CHAT, script, **body, stream_options={"include_usage": True})
    parts = [chunk["choices"][0] for chunk in chunks]
    added = {}
    for delta in (part["delta"] for part in parts):
        for key in ("role", "content", "reasoning"):
            if delta.get(key) is not None:
                added[key] = added.get(key, "") + delta[key]
        for piece in delta.get("tool_calls", ()):
            calls, index = added.setdefault("tool_calls", []), piece.pop("index")
            if index == len(calls):
                calls.append(piece)
            else:
                calls[index]["function"]["arguments"] += piece["function"]["arguments"]
    choice = whole["choices"][0]
    assert added == {key: value for key, value in choice["message"].items() if value is not None}
    assert parts[-1]["finish_reason"] == choice["finish_reason"]
    details = whole["usage"]["completion_tokens_details"]
    assert last["usage"]["completion_tokens_details"] == details
    calls = [tuple(call["function"].values()) for call in added.get("tool_calls", ())]
    return {**choice, **choice["message"], **details, "calls": calls}


def shown(server, **body):
    reply = server.reply(CHAT, max_tokens=0, return_token_ids=True, **body)
    return server.reply("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]


@pytest.mark.slow
def test_a_round_trip_through_the_sdk(server):
    def create(**options):
        create = server.client.chat.completions.create
        reply = create(model=server.model, tools=TOOLS, temperature=0, max_tokens=40, **options)
        return reply.choices[0]

    first = create(messages=ASK, tool_choice=named("weather"))
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Oslo has snow at -7 degrees."}
    history = [*ASK, first.message.model_dump(), result]
    assert "-7" in create(messages=history, tool_choice="none").message.content

    prompt = shown(server, messages=history, tools=TOOLS)
    assert json.dumps(WEATHER) in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city":' in prompt
    assert f"user\n<tool_response>\n{result['content']}\n</tool_response>" in prompt
    assert shown(server, messages=ASK, tools=TOOLS, tool_choice="none") == shown(
        server, messages=ASK
    )


@pytest.mark.slow
def test_a_tool_cannot_bring_a_control_token(server):
    def count(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        messages = [*ASK, {"role": "tool", "content": text}]
        return server.reply("/tokenize", messages=messages, tools=[tool])["tokens"].count(2)

    assert count("<|im_end|>") == count("a") == 3


def test_parallel_calls_after_thinking(qwen_like):
    reply = ask(qwen_like, THOUGHT + TWO_CALLS, tools=TOOLS)
    assert reply["calls"] == [("weather", '{"city": "Rome"}'), ("clock", "{}")]
    assert len({call["id"] for call in reply["tool_calls"]}) == 2
    assert (reply["reasoning"], reply["content"]) == ("Easy.", None)
    assert reply["finish_reason"] == "tool_calls"


def test_options_hold_the_model_to_what_it_may_call(qwen_like):
    def calls(tools=TOOLS, **body):
        return ask(qwen_like, TWO_CALLS, tools=tools, **body)["calls"]

    assert calls(parallel_tool_calls=False) == [("weather", '{"city": "Rome"}')]
    assert [name for name, _ in calls(tool_choice=named("clock"))] == ["clock"]
    strict = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
    for weather, *_ in (calls(tool_choice="required"), calls([strict, CLOCK])):
        jsonschema.validate(json.loads(weather[1]), CITY)


def test_a_cut_call_ends_with_length(qwen_like):
    for choice in ("auto", "required"):
        reply = ask(qwen_like, TWO_CALLS, tools=TOOLS, tool_choice=choice, max_tokens=55)
        assert (reply["finish_reason"], reply["content"]) == ("length", None)
        ((name, arguments),) = reply["calls"]
        assert (name, arguments[:10], "}" in arguments) == ("weather", '{"city": "', False)


def test_a_tagged_call_of_an_unlisted_tool_reaches_the_client(qwen_like):
    reply = ask(qwen_like, TWO_CALLS, tools=[CLOCK])
    assert [name for name, _ in reply["calls"]] == ["weather", "clock"]
    assert (reply["content"], reply["finish_reason"]) == (None, "tool_calls")


@pytest.mark.parametrize("opens", [False, True])
def test_a_grammar_starts_after_the_thinking(qwen_like, opens):
    thought = THOUGHT.removeprefix("<think>\n" * opens)
    free = ask(qwen_like, thought + "Rome", {"opens": opens}, logprobs=True)
    assert (free["reasoning"], free["content"]) == ("Easy.", "Rome")
    tokens = [entry["token"] for entry in free["logprobs"]["content"]]
    assert "".join(tokens[: free["reasoning_tokens"]]).endswith("</think>")
    held = ask(qwen_like, thought + "Rome", {"opens": opens}, guided_choice=["Oslo"])
    assert (held["reasoning"], held["content"]) == ("Easy.", "Oslo")


def test_with_thinking_off_the_grammar_starts_at_once(qwen_like):
    off = {"enable_thinking": False}
    reply = ask(qwen_like, THOUGHT + "Rome", off, guided_regex="<think>a</think>")
    assert (reply["content"], reply["reasoning_tokens"]) == ("<think>a</think>", 0)


def test_a_form_and_tools_leave_the_choice_to_the_model(qwen_like):
    body = {"tools": TOOLS, "guided_json": CITY}
    assert len(ask(qwen_like, TWO_CALLS, **body)["calls"]) == 2
    assert ask(qwen_like, '{"city": "Oslo"}', **body)["content"] == '{"city": "Oslo"}'


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_ends_on_a_stop_is_a_call_only_if_it_is_whole(qwen_like, choice):
    script = TWO_CALLS.replace("Rome", "Oslo")
    for stop, reason in (("</tool_call>", "tool_calls"), ("slo", "stop")):
        reply = ask(qwen_like, script, tools=TOOLS, tool_choice=choice, stop=stop)
        assert (len(reply["calls"]), reply["finish_reason"]) == (1, reason)


def continuing(prefill):
    return {
        "messages": [*GO, {"role": "assistant", "content": prefill}],
        "continue_final_message": True,
    }


@pytest.mark.parametrize("lead", ["", THOUGHT])
def test_a_form_goes_on_from_the_prefill(qwen_like, lead):
    reply = ask(qwen_like, '{"city', **continuing(lead + '{"city": "O'), guided_json=CITY)
    assert json.loads('{"city": "O' + reply["content"])["city"] == "Oslo"
    refused = qwen_like.post(CHAT, **continuing(lead + '{"city": "Rome'), guided_json=CITY)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "guided_json")
    assert "Rome" in refused.text


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_goes_on_from_the_prefill(qwen_like, choice):
    call = TWO_CALLS.replace("Rome", "Oslo").rpartition("\n<tool_call>")[0]
    for cut in (5, 30, len(call) - 17):
        reply = ask(
            qwen_like, call[cut:], **continuing(call[:cut]), tools=TOOLS, tool_choice=choice
        )
        assert (reply["calls"], reply["content"]) == ([("weather", '{"city": "Oslo"}')], None)


def test_a_prefill_is_not_sent_back_even_if_it_might_have_begun_a_call(qwen_like):
    assert ask(qwen_like, "ls> b", **continuing("a <too"), tools=TOOLS)["content"] == "ls> b"


def test_a_relaxed_tool_is_named_in_the_warnings(qwen_like):
    tool = {"function": UNIQUE | {"strict": False}}
    body = {"messages": GO, "tools": [CLOCK, tool], "tool_choice": "required", "max_tokens": 1}
    (warning,) = qwen_like.reply(CHAT, **body)["warnings"]
    assert "'f', uniqueItems at '#/properties/a'" in warning
    assert qwen_like.chunks(CHAT, **body)[0]["warnings"] == [warning]


def test_what_a_response_format_holds_in_vain_is_named(qwen_like):
    schema = {"name": "a", "schema": CITY, "description": "A city.", "colour": 1}
    form = {"type": "json_schema", "json_schema": schema}
    first, second = qwen_like.reply(CHAT, messages=GO, response_format=form)["warnings"]
    assert "'colour'" in first and "description" in second


def test_an_empty_stop_is_no_stop(qwen_like):
    assert ask(qwen_like, "Rome", stop="")["content"] == "Rome"
    assert ask(qwen_like, "Rome", stop=["", "m"])["content"] == "Ro"


def test_reasoning_can_be_left_out_cut_short_or_turned_off(qwen_like):
    hidden = ask(qwen_like, THOUGHT + "Rome", include_reasoning=False)
    assert (hidden["reasoning"], hidden["content"], hidden["reasoning_tokens"]) == (
        None,
        "Rome",
        22,
    )
    assert ask(qwen_like, THOUGHT + "Rome", thinking_token_budget=10)["reasoning"] == "Ea"
    assert ask(qwen_like, "Easy.", {"opens": True}, thinking_token_budget=0)["reasoning"] is None
    ask(qwen_like, "Rome", reasoning_effort="none")
    assert qwen_like.parrot.prompt.endswith("<think></think>")


def test_llama_3s_format():
    call = '{"name": "weather", "parameters": {"city": "Rome"}}'
    with parrot_server(LLAMA_LIKE) as llama:
        reply = ask(llama, call, tools=TOOLS)
        assert (reply["calls"], reply["content"]) == ([("weather", '{"city": "Rome"}')], None)
        ((name, _),) = ask(llama, call, tools=TOOLS, tool_choice=named("clock"))["calls"]
        assert name == "clock"
        assert ask(llama, '{"a": 1}', tools=TOOLS)["content"] == '{"a": 1}'
        called = {"role": "assistant", "tool_calls": reply["tool_calls"] * 2}
        prompt = shown(llama, messages=[*GO, called, {"role": "ipython", "content": "12"}])
        assert (prompt.count(call), prompt.count("ipython\n12")) == (2, 1)


UNIQUE = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"uniqueItems": True}}}}


@pytest.mark.parametrize(
    ("body", "param", "reason"),
    [
        ({"tool_choice": "required"}, "tool_choice", "tools is empty"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "'other'"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice", "'always'"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "twice"),
        ({"tools": [named('a"b')]}, "tools", "tools[0].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools", "'custom'"),
        ({"tools": [{"function": UNIQUE}], "tool_choice": "required"}, "tools", "of 'f'"),
        ({"tools": TOOLS, "tool_choice": "required", "min_tokens": 9}, "min_tokens", "tool calls"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages", "'wizard'"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort", "none, minimal"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "-1 or a count"),
        ({"thinking_token_budget": 2, "ignore_eos": True}, "ignore_eos", "thinking_token_budget"),
    ],
)
def test_bad_tools_are_refused(qwen_like, body, param, reason):
    response = qwen_like.post(CHAT, **{"messages": GO} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert reason in error["message"]

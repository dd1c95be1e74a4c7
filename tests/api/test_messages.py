"""/v1/messages on a scripted model. Anthropic's own types check each object and event."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter
from support.parrot import parrot_server

MESSAGES = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}]
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FLAT = CALL.replace("\n", "")  # as the template shows it


@pytest.fixture(scope="module")
def api():
    with parrot_server(api_keys=("one", "two")) as running:
        running.http.headers["x-api-key"] = "one"
        yield running


def create(api, script, **body):
    """The message, once a stream of the same request is seen to add up to it."""
    body = {"messages": HI, "max_tokens": 300, "seed": 0} | body
    start, *inner, end, stop = events = api.chunks(MESSAGES, script, **body)
    assert all(map(EVENT.validate_python, events))
    assert (start["message"]["content"], stop) == ([], {"type": "message_stop"})
    blocks, arguments = [], ""
    for event in inner:
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        delta = event.get("delta", {})
        for key in delta.keys() & {"text", "thinking", "signature"}:
            blocks[-1][key] += delta[key]
        arguments += delta.get("partial_json", "")
        if event["type"] == "content_block_stop" and arguments.endswith("}"):
            blocks[-1]["input"], arguments = json.loads(arguments), ""
    whole = api.reply(MESSAGES, script, **body)
    Message.model_validate(whole)
    added = {"id": whole["id"], "content": blocks, "usage": end["usage"]}
    assert whole == start["message"] | end["delta"] | added
    return whole


def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(api):
    message = create(api, f"{THOUGHT}So.\n{CALL}", tools=TOOLS, thinking={"type": "adaptive"})
    thinking, text, use = message["content"]
    assert (thinking["thinking"], text["text"], use["input"]) == ("Hm.", "So.", {"city": "Oslo"})
    assert (message["stop_reason"], "warnings" in message) == ("tool_use", False)
    result = {"type": "tool_result", "tool_use_id": use["id"], "is_error": True}
    result["content"] = [{"type": "text", "text": "No"}]
    answer = {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]}
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be.")
    ]
    body = {
        "messages": [*HI, {"role": "assistant", "content": message["content"]}, answer],
        "system": system,
    }
    usage = create(api, "", **body)["usage"]
    assert api.parrot.prompt == (
        f"system: Be.</s>user: Hi</s>assistant: <think>Hm.</think>So.{FLAT}</s>"
        "tool: Error: No</s>user: Well?</s>assistant: "
    )
    assert api.reply(f"{MESSAGES}/count_tokens", **body) == {"input_tokens": usage["input_tokens"]}


@pytest.mark.parametrize(
    ("body", "text", "reason", "sequence"),
    [
        ({}, "one two", "end_turn", None),
        ({"max_tokens": 2}, "on", "max_tokens", None),
        ({"stop_sequences": [" t"]}, "one", "stop_sequence", " t"),
        ({"tools": TOOLS, "tool_choice": {"type": "none"}}, "one two", "end_turn", None),
    ],
)
def test_stop_reasons(api, body, text, reason, sequence):
    message = create(api, "one two", **body)
    assert (message["content"][0]["text"], message["stop_reason"]) == (text, reason)
    assert message["stop_sequence"] == sequence


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_forced_and_cut(api, choice):
    body = {"tools": TOOLS, "tool_choice": choice, "thinking": {"type": "disabled"}}
    assert isinstance(create(api, "No", **body)["content"][0]["input"]["city"], str)
    cut = create(api, CALL, **body, max_tokens=CALL.index("slo"))
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})


def test_thinking_has_a_budget_and_can_be_hidden(api):
    thinking = {"type": "enabled", "budget_tokens": 9}
    assert create(api, THOUGHT, thinking=thinking)["content"][0]["thinking"] == "H"
    hidden = create(api, THOUGHT + "So.", thinking={"type": "adaptive", "display": "omitted"})
    assert (hidden["content"][0]["thinking"], hidden["content"][1]["text"]) == ("", "So.")


def test_a_last_assistant_message_is_continued_within_the_format(api):
    form = {"format": {"type": "json_schema", "schema": {"const": "abc"}}}
    message = create(
        api, "?", messages=[*HI, {"role": "assistant", "content": '"a'}], output_config=form
    )
    assert message["content"][0]["text"].strip() == 'bc"'


def test_a_thread_keeps_the_system_prompt_and_tools_for_its_key_alone(api):
    first = create(api, CALL, system="Be.", tools=TOOLS, thread={"type": "create"})
    opening = api.parrot.prompt
    result = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": "Snow"}
    body = {"messages": [{"role": "user", "content": [result]}], "max_tokens": 99}
    body["thread"] = {"type": "continue", "previous_message_id": first["id"]}
    assert create(api, CALL, **body)["stop_reason"] == "tool_use"
    assert api.parrot.prompt == opening + FLAT + "</s>tool: Snow</s>assistant: "
    other = api.http.post(MESSAGES, json=body, headers={"x-api-key": "two"})
    assert other.status_code == 404
    assert other.json()["error"]["details"] == {"error_code": "thread_not_found"}
    body["thread"]["previous_message_id"] = create(api, "No thread")["id"]
    assert api.post(MESSAGES, **body).status_code == 404


def test_a_hosted_tool_is_left_out_with_a_warning(api):
    message = create(api, "", tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert ("web_search" in message["warnings"][0], "web_search" in api.parrot.prompt) == (
        True,
        False,
    )


def test_a_fault_in_a_stream_is_an_event(api, monkeypatch):
    monkeypatch.setattr(api.parrot, "fails", True)
    error = api.chunks(MESSAGES, "Hello", messages=HI, max_tokens=9)[-1]
    assert error["error"] == {"type": "api_error", "message": "the parrot fell"}


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ({"max_tokens": None}, 400, "max_tokens is required"),
        ({"messages": []}, 400, "at least one"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "is an image"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"system": 5}, 400, "system must"),
        ({"stop_sequences": [1]}, 400, "stop_sequences"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "needs a name"),
        ({"thinking": {"type": "enabled", "budget_tokens": -9}}, 400, "thinking.budget_tokens"),
        ({"model": "other"}, 404, "--served-model-name"),
    ],
)
def test_errors_have_anthropics_shape(api, body, status, reason):
    response = api.post(MESSAGES, **{"messages": HI, "max_tokens": 9} | body)
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    assert (response.status_code, response.json()["type"]) == (status, "error")
    assert response.json()["error"]["type"] == kind
    assert reason in response.json()["error"]["message"]


def test_the_key_is_needed(api):
    response = api.http.post(MESSAGES, json={}, headers={"x-api-key": "wrong"})
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")

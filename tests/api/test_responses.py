"""/v1/responses on a scripted model. OpenAI's own types check each object and event."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.parrot import parrot_server
from support.serving import CHAT

RESPONSES = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
THOUGHT = "<think>\nHm.\n</think>\n\n"
LOGPROBS = ["message.output_text.logprobs"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def api():
    with parrot_server(api_keys=("one", "two")) as running:
        running.http.headers["Authorization"] = "Bearer one"
        yield running


def create(api, script, **body):
    """The response, once a stream of the same request is seen to add up to it."""
    body = {"input": "Hi", "seed": 0} | body
    events = api.chunks(RESPONSES, script, **body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    streamed = EVENT.validate_python(events[-1]) and events[-1]["response"]
    assert events[-1]["type"] == f"response.{streamed['status']}"
    for number, item in enumerate(streamed["output"]):
        added, *inner, done = (e for e in events if e.get("output_index") == number)
        assert all(map(EVENT.validate_python, (added, *inner, done)))
        assert (added["item"]["status"], done["item"]) == ("in_progress", item)
        deltas = [event for event in inner if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == text_of(item)
        if item["type"] == "message":
            assert [e for d in deltas for e in d["logprobs"]] == item["content"][0]["logprobs"]
    whole = api.reply(RESPONSES, script, **body)
    Response.model_validate(whole)

    def comparable(response):
        text = json.dumps(response | {"created_at": 0, "completed_at": 0})
        return text.replace(response["id"].removeprefix("resp_"), "")

    assert comparable(whole) == comparable(streamed)
    return whole


def text_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def kinds(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_text_and_calls_are_items(api, choice):
    text = "So.\n" * (choice == "auto")
    script = f"{THOUGHT}{text}{call('weather', city='Oslo')}\n{call('weather', city='Rome')}"
    response = create(api, script, tools=[WEATHER], tool_choice=choice, include=LOGPROBS)
    assert kinds(response) == [
        ("reasoning", "Hm."),
        *[("message", "So.")] * bool(text),
        *(("function_call", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome")),
    ]
    assert response["tools"] == [{"description": None, "strict": None, **WEATHER}]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": len(THOUGHT) - 2}
    if text:
        entries = response["output"][1]["content"][0]["logprobs"]
        assert "".join(entry["token"] for entry in entries) == "\n\nSo."


def test_logprobs_are_the_chat_routes_after_the_reasoning(api):
    response = create(api, f"{THOUGHT}é!", include=LOGPROBS)
    chat = api.reply(
        CHAT, f"{THOUGHT}é!", messages=[{"role": "user", "content": "Hi"}], logprobs=True
    )
    entries = chat["choices"][0]["logprobs"]["content"]
    assert response["output"][1]["content"][0]["logprobs"] == entries[len(THOUGHT) - 2 :]


def test_a_limit_makes_it_incomplete(api):
    response = create(api, "Hello", max_output_tokens=2)
    assert (kinds(response), response["output"][0]["status"]) == ([("message", "He")], "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert kinds(create(api, "")) == [("message", "")]


def test_a_format_is_enforced(api):
    form = {"type": "json_schema", "name": "n", "schema": {"const": 1}, "strict": True}
    assert (
        json.loads(
            text_of(
                create(api, "?", text={"format": form}, reasoning={"effort": "none"})["output"][0]
            )
        )
        == 1
    )


def test_three_ways_to_continue_give_one_prompt(api):
    first = create(
        api, f"{THOUGHT}So.{call('weather', city='Oslo')}", tools=[WEATHER], instructions="Old."
    )
    result = {
        "type": "function_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "Snow",
    }
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for body in (
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [asked, *first["output"], result]},
        {"input": [asked, *references, result]},
    ):
        api.reply(RESPONSES, **body, instructions="New.")
        assert api.parrot.prompt == (
            "system: New.</s>user: Hi</s>assistant: <think>Hm.</think>So.<tool_call>"
            '{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call></s>'
            "tool: Snow</s>assistant: "
        )


def test_a_response_is_its_keys_alone_until_it_is_deleted(api):
    first = api.reply(RESPONSES, "A", input="Hi")
    second = api.reply(RESPONSES, "B", input="More", previous_response_id=first["id"])

    def statuses(response, key):
        path, headers = f"{RESPONSES}/{response['id']}", {"Authorization": f"Bearer {key}"}
        bodies = [
            {"previous_response_id": response["id"]},
            {"input": [{"id": response["output"][0]["id"]}]},
        ]
        replies = [api.http.post(RESPONSES, json=body, headers=headers) for body in bodies]
        replies += [api.http.request(method, path, headers=headers) for method in ("GET", "DELETE")]
        return {reply.status_code for reply in replies}

    assert api.http.get(f"{RESPONSES}/{first['id']}").json() == first
    assert [statuses(first, key) for key in ("two", "one", "one")] == [{404}, {200}, {404}]
    assert statuses(api.reply(RESPONSES, input="Hi", store=False), "one") == {404}
    api.reply(RESPONSES, input="Again", previous_response_id=second["id"])
    assert api.parrot.prompt.startswith(
        "user: Hi</s>assistant: A</s>user: More</s>assistant: B</s>"
    )
    gone = api.post(RESPONSES, input="a", previous_response_id=first["id"]).json()["error"]
    assert (gone["param"], first["id"] in gone["message"]) == ("previous_response_id", True)


def test_what_codex_sends(api):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [WEATHER]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "web_search"},
    ]
    more = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    more |= {"client_metadata": {"a": "b"}, "stream_options": {"include_obfuscation": False}}
    script = call("mcp__sky__weather", city="Oslo") + call("apply_patch", input=" a\n  b")
    response = create(api, script, tools=tools, **more)
    function, custom = response["output"]
    assert (function["namespace"], function["name"]) == ("mcp__sky__", "weather")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", " a\n  b")
    named = ("apply_patch", "web_search", "prompt_cache_key")
    assert all(name in text for name, text in zip(named, response["warnings"], strict=True))
    assert "start: /.+/" in api.parrot.prompt
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"}
    api.reply(RESPONSES, input=[function, custom, {"type": "web_search_call"}, result])
    assert api.parrot.prompt.replace("\n", "").startswith("assistant: " + script.replace("\n", ""))
    forced = create(api, "?", tools=tools, tool_choice={"type": "custom", "name": "apply_patch"})
    assert forced["output"][-1]["type"] == "custom_tool_call"


def test_truncation_drops_old_turns_only_if_asked(api):
    turns = [{"role": "user", "content": text} for text in ("a" * 17_000, "Hi")]
    assert api.post(RESPONSES, input=turns).json()["error"]["code"] == "context_length_exceeded"
    assert api.post(f"{RESPONSES}/compact", input=turns).status_code == 404
    assert "oldest 1" in api.reply(RESPONSES, input=turns, truncation="auto")["warnings"][0]


def test_truncation_cuts_the_middle_of_a_long_message_and_keeps_the_rest(api):
    body = {
        "instructions": "In French.",
        "input": f"Why? {'a' * 17_000} Say!",
        "truncation": "auto",
    }
    assert "lost their middles" in api.reply(RESPONSES, **body)["warnings"][0]
    for kept in ("system: In French.", "Why? aaa", "[text left out", "aaa Say!"):
        assert kept in api.parrot.prompt
    assert len(api.parrot.prompt) > 10_000
    tools = [{"type": "function", "name": "f", "description": "a" * 17_000}]
    refusal = api.post(RESPONSES, **body, tools=tools).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


def test_a_fault_in_a_stream_is_an_event_and_stores_nothing(api, monkeypatch):
    monkeypatch.setattr(api.parrot, "fails", True)
    *_, error, failed = api.chunks(RESPONSES, "Hello", input="Hi")
    assert error["message"] == error["error"]["message"] == "the parrot fell"
    assert EVENT.validate_python(failed).response.status == "failed"
    assert api.http.get(f"{RESPONSES}/{failed['response']['id']}").status_code == 404


@pytest.mark.parametrize(
    ("body", "param", "reason"),
    [
        ({"input": None}, "input", "at least one item"),
        ({"input": 5}, "input", "list of objects"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "only text"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "input[0].arguments"),
        ({"input": [{"type": "mesage", "a": 1}]}, "input", "'mesage'"),
        ({"input": "\ud800"}, "input", "surrogate"),
        ({"max_output_tokens": -5}, "max_output_tokens", "max_output_tokens must"),
        ({"top_logprobs": 21}, "top_logprobs", "top_logprobs must"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort", "reasoning.effort must"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "with a schema"),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "only a function",
        ),
        ({"metadata": {"a": "b" * 70_000}}, "metadata", "at most 65536"),
        ({"background": True}, "background", "not supported"),
    ],
)
def test_bad_input_is_refused_by_name(api, body, param, reason):
    response = api.post(RESPONSES, **{"input": "Hi"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert reason in response.json()["error"]["message"]

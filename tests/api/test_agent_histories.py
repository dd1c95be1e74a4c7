"""What agents put in a conversation on Responses and Messages: tools, media and foreign items."""

import base64
import collections
import functools
import json
import random
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.responses import Response, ResponseInputItemParam, ResponseStreamEvent, ToolParam
from pydantic import TypeAdapter
from support.parrot import parrot_server

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK, DONE = {"role": "user", "content": "Ring."}, {"role": "assistant", "content": "Done."}
LOUD = {"type": "object", "properties": {"loud": {"type": "boolean"}}, "required": ["loud"]}
RING = {"type": "function", "name": "ring", "description": "Rings a bell.", "parameters": LOUD}
KNOCK = {"type": "function", "name": "knock"}
SEARCH = {"type": "tool_search", "execution": "client"}
FIND = {"name": "find", "input_schema": {"type": "object"}}
DEFERRED = {
    "name": "ring",
    "description": "Rings a bell.",
    "input_schema": LOUD,
    "defer_loading": True,
}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PHOTO = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def api():
    with parrot_server() as running:
        yield running


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def message(api, *messages, script="", **body):
    return api.reply(MESSAGES, script, messages=messages, max_tokens=200, **body)


def found(*content):
    use = {"type": "tool_use", "id": "t1", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": content}
    return ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}


def test_a_found_tool_is_listed_and_can_be_called(api):
    tools = [SEARCH, RING | {"defer_loading": True}]
    first = api.reply(RESPONSES, call("tool_search", query="bell"), input=[ASK], tools=tools)
    before, (search,) = api.parrot.prompt, Response.model_validate(first).output
    assert ("Rings a bell" in before, "warnings" in first) == (False, False)
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "bell"},
    )
    bells = {"type": "namespace", "name": "bells", "description": "Bells.", "tools": [RING]}
    output = {"type": "tool_search_output", "call_id": search.call_id, "tools": [bells]}
    second = api.reply(
        RESPONSES, "OK", input=[output], tools=tools, previous_response_id=first["id"]
    )
    assert "Rings a bell" in api.parrot.prompt.partition("user: ")[0]
    choice = {"type": "function", "name": "ring", "namespace": "bells"}
    third = api.reply(
        RESPONSES,
        "?",
        input=[ASK],
        tools=tools,
        previous_response_id=second["id"],
        tool_choice=choice,
    )
    assert (third["output"][-1]["namespace"], third["output"][-1]["name"]) == ("bells", "ring")


def test_a_deferred_tool_that_nothing_could_load_is_shown(api):
    reply = api.reply(
        RESPONSES, input=[ASK], tools=[{"type": "tool_search"}, RING | {"defer_loading": True}]
    )
    assert ("Rings a bell" in api.parrot.prompt, "defer_loading" in str(reply["warnings"])) == (
        True,
        True,
    )
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    for tools in ([DEFERRED], [hosted, FIND, DEFERRED]):
        assert "defer_loading" in str(message(api, ASK, tools=tools)["warnings"])
        assert "Rings a bell" in api.parrot.prompt


def test_items_change_the_tools_and_the_settings(api):
    def prompt(*items, **body):
        assert "warnings" not in api.reply(RESPONSES, input=[*items, ASK], **body)
        return api.parrot.prompt

    def update(**changes):
        return {"type": "configuration_update", **changes}

    added = {"type": "additional_tools", "role": "developer", "tools": [RING]}
    assert prompt(added) == prompt(tools=[RING])
    assert prompt(update(tools={"replace": [{"definition": RING}]}), tools=[KNOCK]) == prompt(added)
    removed = update(tools={"remove": [KNOCK]})
    assert prompt(removed, tools=[KNOCK, RING]) == prompt(added)
    assert "knock" in prompt(removed, update(tools={"add": [{"reference": KNOCK}]}), tools=[KNOCK])
    assert prompt(update(reasoning={"effort": "none"})) == prompt(reasoning={"effort": "none"})
    form = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    items = [update(text={"format": form}, reasoning={"effort": "none"}), ASK]
    assert api.reply(RESPONSES, "?", input=items)["output"][0]["content"][0]["text"].strip() == "7"


@pytest.mark.parametrize(
    ("name", "arguments", "key", "output", "shown"),
    [
        (
            "shell",
            {"commands": ["ls"]},
            "action",
            {
                "output": [
                    {"stdout": "a\n", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}}
                ]
            },
            "a\nb\nExit code: 2",
        ),
        ("local_shell", {"command": ["ls"]}, "action", {"output": "a"}, "a"),
        (
            "apply_patch",
            {"type": "delete_file", "path": "a"},
            "operation",
            {"status": "completed"},
            "Done.",
        ),
        (
            "apply_patch",
            {"type": "create_file", "path": "a", "diff": "+b"},
            "operation",
            {"status": "failed", "output": "No room"},
            "Error: No room",
        ),
    ],
)
def test_a_tool_that_the_client_runs(api, name, arguments, key, output, shown):
    body, script = {"input": [ASK], "tools": [{"type": name}]}, call(name, **arguments)
    events = api.chunks(RESPONSES, script, **body)
    assert all(map(TypeAdapter(ResponseStreamEvent).validate_python, events))
    before, (item,) = api.parrot.prompt, events[-1]["response"]["output"]
    assert (item["type"], item[key] | arguments) == (f"{name}_call", item[key])
    result = {"type": f"{name}_call_output", "call_id": item["call_id"], **output}
    assert "warnings" not in api.reply(RESPONSES, **body | {"input": [ASK, item, result]})
    assert (
        api.parrot.prompt == before + script.replace("\n", "") + f"</s>tool: {shown}</s>assistant: "
    )
    cut = api.reply(RESPONSES, script, **body, max_output_tokens=script.index("}}") - 1)
    (item,) = Response.model_validate(cut).output
    assert item.status != "completed"
    assert not {"a", "ls"} & set(json.dumps(cut["output"][0][key]).split('"'))
    api.reply(RESPONSES, **body | {"input": [ASK, *cut["output"], ASK]})


def test_a_call_of_an_unlisted_tool_is_a_function_call(api):
    (item,) = api.reply(RESPONSES, call("chime"), input=[ASK], tools=[RING])["output"]
    assert (item["type"], item["name"]) == ("function_call", "chime")


def test_a_referenced_or_added_tool_can_be_called_on_messages(api):
    tools, reference = [FIND, DEFERRED], {"type": "tool_reference", "tool_name": "ring"}
    assert "warnings" not in message(api, ASK, tools=tools)
    before = api.parrot.prompt
    assert "Rings a bell" not in before
    named = {"type": "tool_reference", "name": "ring"}
    defined = {"type": "tool_definition", "definition": DEFERRED | {"name": "chime"}}

    def changing(kind, tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    for name, history in (
        ("ring", found(reference)),
        ("ring", (ASK, DONE, ASK, changing("tool_addition", named))),
        ("chime", (ASK, DONE, ASK, changing("tool_addition", defined))),
    ):
        choice = {"type": "tool", "name": name}
        reply = message(api, *history, script="?", tools=tools, tool_choice=choice)
        assert isinstance(reply["content"][-1]["input"]["loud"], bool)
        assert "Rings a bell" in api.parrot.prompt.partition("user: ")[0]
    history = [*found(reference), changing("tool_removal", named)]
    choice = {"type": "tool", "name": "ring"}
    assert (
        api.post(
            MESSAGES, messages=history, tools=tools, tool_choice=choice, max_tokens=1
        ).status_code
        == 400
    )


def test_anthropics_own_client_tools_get_a_schema(api):
    tools = [
        {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "pwd"}]},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
    ]
    reply = message(api, ASK, script=call("bash", command="ls"), tools=tools)
    assert (reply["content"][0]["input"], "warnings" in reply) == ({"command": "ls"}, False)
    assert all(word in api.parrot.prompt for word in ("pwd", "old_str", "new_path"))


def test_thinking_between_tools_follows_a_result_only(api):
    for history, thinks in (((ASK,), False), (found(), True), ((*found(), DONE, ASK), False)):
        message(api, *history, thinking={"type": "between_tools"})
        assert api.parrot.prompt.endswith("<think></think>") != thinks


def test_a_system_message_may_end_with_its_turn(api):
    note = {"role": "system", "content": "Hush.", "clear_at": "next_user_message"}
    for history, is_shown in (((ASK, note), True), ((ASK, note, DONE, ASK), False)):
        message(api, *history)
        assert ("Hush." in api.parrot.prompt) == is_shown


def test_text_in_any_wrapping_is_read(api):
    text = [{"type": "text", "text": "Green."}]
    for block in (
        {"type": "document", "title": "Bell", "source": {"type": "text", "data": "Green."}},
        {"type": "document", "title": "Bell", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Bell", "source": "a.html", "content": text},
        {"type": "compaction", "content": "Bell: Green."},
    ):
        for history in (found(block), [{"role": "user", "content": [block]}]):
            assert "warnings" not in message(api, *history)
            assert "Bell" in api.parrot.prompt.partition("Green.")[0] != api.parrot.prompt
    data = "data:text/plain;base64," + base64.b64encode(b"Green.").decode()
    file = {"type": "input_file", "filename": "bell.txt", "file_data": data}
    api.reply(RESPONSES, input=[{"role": "user", "content": [file]}])
    assert "bell.txt\nGreen." in api.parrot.prompt


def test_a_picture_is_a_line_of_text_unless_the_user_has_just_sent_it(api):
    asked = {"role": "user", "content": [PICTURE]}
    for history in (found(PICTURE), (asked, DONE, ASK)):
        assert "'image'" in message(api, *history)["warnings"][0]
        assert "[image left out" in api.parrot.prompt
    assert api.post(MESSAGES, messages=[asked], max_tokens=1).status_code == 400
    result = {"type": "function_call_output", "call_id": "c", "output": [PHOTO]}
    called = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    shown = {"role": "user", "content": [PHOTO]}
    behind_result = [ASK, called, result | {"output": "See the file."}, shown]
    for items in ([ASK, called, result], [shown, DONE, ASK], behind_result):
        assert "'input_image'" in api.reply(RESPONSES, input=items)["warnings"][0]
        assert "[image left out" in api.parrot.prompt


def test_a_chats_picture_behind_a_result_is_a_line_of_text(api):
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    messages = [ASK, called, {"role": "tool", "tool_call_id": "c", "content": "See it."}, shown]
    assert "'image_url'" in api.reply("/v1/chat/completions", messages=messages)["warnings"][0]
    assert api.post("/v1/chat/completions", messages=[ASK, DONE, shown]).status_code == 400


def example(kind):
    """The smallest value of one of an SDK's types."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return inner[0]
    if hasattr(kind, "__required_keys__"):
        hints = typing.get_type_hints(kind, include_extras=True)
        return {k: example(v) for k, v in hints.items() if typing.get_origin(v) is typing.Required}
    if origin in (typing.Required, typing.Union, typing.Annotated):
        return example(inner[0])
    return {str: "a", int: 1, float: 1, bool: True, object: {}, dict: {}}.get(origin or kind, [])


def full_example(kind, rng):
    """A value of one of an SDK's types with all of its fields, a few of them of a wrong type."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if rng.random() < 0.04:
        return rng.choice([None, 1, True, "", "a", [], [1], [[]], [{}], {}, {"type": []}])
    if origin is typing.Literal:
        return rng.choice(inner)
    if hasattr(kind, "__required_keys__"):
        return {k: full_example(v, rng) for k, v in hints_of(kind).items()}
    if origin is typing.Union:
        return full_example(rng.choice(inner), rng)
    if inner and origin not in (dict, typing.IO):
        return [full_example(inner[0], rng)]
    return example(kind)


hints_of = functools.cache(typing.get_type_hints)


@pytest.mark.slow
def test_no_item_block_or_tool_with_a_wrong_field_is_a_fault_of_ours(api):
    rng, statuses = random.Random(0), collections.Counter()
    for _ in range(400):
        tool, item = (full_example(kind, rng) for kind in (ToolParam, ResponseInputItemParam))
        statuses[
            api.post(RESPONSES, input=[ASK, DONE, item, ASK], tools=[KNOCK, tool]).status_code
        ] += 1
        tool, block = (
            full_example(kind, rng) for kind in (BetaToolUnionParam, BetaContentBlockParam)
        )
        turn = {"role": rng.choice(["user", "assistant", "system"]), "content": [block]}
        body = {"messages": [ASK, DONE, turn, ASK], "tools": [FIND, tool], "max_tokens": 1}
        statuses[api.post(MESSAGES, **body).status_code] += 1
    assert statuses.keys() <= {200, 400, 404}
    assert statuses[200] > statuses[400] > 40


def test_every_item_that_openais_sdk_knows_can_be_in_a_history(api):
    items = list(map(example, typing.get_args(ResponseInputItemParam)))
    assert len(items) > 30
    for item in items:
        # One must be stored here, and the other asks for what is not offered.
        if item.get("type", item.get("role")) not in (None, "compaction_trigger"):
            api.reply(RESPONSES, input=[ASK, item, ASK])


def test_every_block_that_anthropics_sdk_knows_can_be_in_a_history(api):
    kinds = [
        kind
        for kind in typing.get_args(BetaContentBlockParam)
        if hasattr(kind, "__required_keys__")
    ]
    assert len(kinds) > 20
    for block in map(example, kinds):
        role = "user" if block["type"] == "tool_result" else "assistant"
        message(api, ASK, {"role": role, "content": [block]}, ASK)


@pytest.mark.parametrize(
    ("route", "body", "places"),
    [
        (
            RESPONSES,
            {
                "input": [
                    {
                        "role": "user",
                        "images": [],
                        "content": [{"type": "input_text", "text": "a", "x": 0}],
                    }
                ]
                * 2,
                "tools": [
                    {
                        "type": "namespace",
                        "name": "n",
                        "y": 1,
                        "tools": [RING | {"output_schema": {}}],
                    }
                ],
                "text": {"format": {"type": "text", "z": 1}},
                "prompt_cache_retention": "24h",
            },
            "tools[0].y tools[0].tools[0].output_schema input[0].images input[0].content[0].x "
            "prompt_cache_retention text.format.z",
        ),
        (
            MESSAGES,
            {
                "messages": [
                    {
                        "role": "user",
                        "images": [],
                        "content": [{"type": "text", "text": "a", "x": 0, "cache_control": {}}],
                    }
                ],
                "tools": [FIND | {"y": 1}],
                "system": [{"type": "text", "text": "a", "z": 1}],
                "max_tokens": 1,
            },
            "tools[0].y system[0].z messages[0].images messages[0].content[0].x",
        ),
        ("/v1/chat/completions", {"messages": [ASK], "prompt_cache_key": "k"}, "prompt_cache_key"),
    ],
)
def test_what_is_ignored_is_named_at_any_depth(api, route, body, places):
    warnings = api.reply(route, **body)["warnings"]
    assert all(place in text for place, text in zip(places.split(), warnings, strict=True))


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n"])
def test_only_the_billing_header_is_dropped_from_a_system_text(api, gap):
    message(api, ASK, system=f"x-anthropic-billing-header: cc_version=2.1; cch=a1;{gap}Be brief.")
    assert api.parrot.prompt.startswith("system: Be brief.</s>")


def test_a_full_context_is_reported_as_each_client_needs(api):
    long = [{"role": "user", "content": "a" * 17_000}]
    error = api.post(MESSAGES, messages=long, max_tokens=1).json()["error"]
    assert error["message"] == "prompt is too long: 17018 tokens > 16384 maximum"
    nearly = {"role": "user", "content": "a" * (16_384 - 20)}
    assert message(api, nearly, script="Hello")["stop_reason"] == "model_context_window_exceeded"
    body = {"input": long, "stream": True}
    assert api.http.post(RESPONSES, json=body).status_code == 400
    stream = api.http.post(RESPONSES, json=body, headers={"originator": "codex_cli_rs"}).text
    failed = json.loads(stream.rpartition("data: ")[2])
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_a_servers_default_cuts_nothing_where_truncation_is_disabled():
    turns = [{"role": "user", "content": text} for text in ("a" * 17_000, "Hi")]
    with parrot_server(override_generation_config={"mean_gen_len": 8}) as api:
        assert api.post(RESPONSES, input=turns, truncation="disabled").status_code == 400
        assert len(api.reply(RESPONSES, input=turns)["warnings"]) == 1
        assert len(api.reply(RESPONSES, input=turns, truncation="auto")["warnings"]) == 1


def test_a_last_message_of_thinking_alone_is_named(api):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    reply = message(api, ASK, {"role": "assistant", "content": [thought]})
    assert "thinking alone" in reply["warnings"][0]

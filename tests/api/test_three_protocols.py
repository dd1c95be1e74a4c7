"""One conversation through chat, Responses and Messages, driven by the vendors' own clients."""

import json

import anthropic
import pytest

pytestmark = pytest.mark.slow

SYSTEM, QUESTION, RESULT = "Be brief.", "What is the weather in Oslo?", "Snow at -7 degrees."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
NAMED = {"name": "weather", "description": "The weather in a city."}
ASKED = {"role": "user", "content": QUESTION}
SAMPLING = {"seed": 5, "top_k": 20}


def through_chat(server):
    def create(*more, **options):
        return server.client.chat.completions.create(
            model=server.model,
            messages=[{"role": "system", "content": SYSTEM}, ASKED, *more],
            tools=[{"type": "function", "function": NAMED | {"parameters": CITY}}],
            extra_body=SAMPLING,
            **options,
        )

    first = create(tool_choice="required", parallel_tool_calls=False, max_tokens=40)
    (call,) = first.choices[0].message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    options = {"tool_choice": "none", "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    second = create(first.choices[0].message, result, **options)
    counts = [
        (reply.usage.prompt_tokens, reply.usage.completion_tokens) for reply in (first, second)
    ]
    choice = second.choices[0]
    facts = call.id, json.loads(call.function.arguments), choice.message.content, counts
    return facts, [entry.to_dict() for entry in choice.logprobs.content]


def through_responses(server):
    common = {"model": server.model, "instructions": SYSTEM, "extra_body": SAMPLING}
    common["tools"] = [{"type": "function", **NAMED, "parameters": CITY, "strict": False}]
    first = server.client.responses.create(
        **common, input=QUESTION, tool_choice="required", parallel_tool_calls=False
    )
    (call,) = first.output
    with server.client.responses.stream(
        **common,
        previous_response_id=first.id,
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}],
        tool_choice="none",
        max_output_tokens=8,
        top_logprobs=2,
    ) as stream:
        second = list(stream)[-1].response
    assert server.client.responses.retrieve(second.id).output_text == second.output_text
    counts = [(reply.usage.input_tokens, reply.usage.output_tokens) for reply in (first, second)]
    facts = call.call_id, json.loads(call.arguments), second.output_text, counts
    return facts, [entry.to_dict() for entry in second.output[0].content[0].logprobs]


def through_messages(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    common = {"model": server.model, "system": SYSTEM, "tools": [NAMED | {"input_schema": CITY}]}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", http_client=http) as client:
        count = client.messages.count_tokens(**common, messages=[ASKED]).input_tokens
        common["extra_body"] = SAMPLING
        choice = {"type": "any", "disable_parallel_tool_use": True}
        with client.messages.stream(
            **common, messages=[ASKED], tool_choice=choice, max_tokens=40
        ) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        history = [ASKED, first.to_param(), {"role": "user", "content": [result]}]
        second = client.messages.create(
            **common, messages=history, tool_choice={"type": "none"}, max_tokens=8
        )
    usages = [first.usage, second.usage]
    counts = [(u.input_tokens + u.cache_read_input_tokens, u.output_tokens) for u in usages]
    assert count == counts[0][0]
    return call.id, call.input, second.content[0].text, counts


def test_the_tokens_and_logprobs_are_the_same(server):
    facts, logprobs = through_chat(server)
    assert logprobs
    assert through_responses(server) == (facts, logprobs)
    assert through_messages(server) == facts

"""A stream opens at once and is never silent for long, as each protocol's own client reads it."""

import asyncio
import json
from itertools import pairwise

import anthropic
import httpx2
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from support.parrot import parrot_server
from support.serving import CHAT, COMPLETIONS

from truetoken.api.common import keep_alive, streams
from truetoken.errors import OverloadedError

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CAIKIT = "/api/v1/task/server-streaming-text-generation"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI, "logprobs": True, "n": 2},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 99},
}
NUM_SIGNS = 3


@pytest.fixture
def api(monkeypatch):
    """The model, or its queue, waits at the place `api.waits_at` for a few signs of life."""
    monkeypatch.setattr(keep_alive, "FIRST_SILENCE_S", 0.001)
    monkeypatch.setattr(keep_alive, "SILENCE_S", 0.002)
    with parrot_server() as api:
        submit, api.waits_at, api.is_full, signs = api.parrot.submit, 0, False, []

        def counting(send, sign_of_life):
            return keep_alive.kept_alive(send, lambda: signs.append(1) or sign_of_life())

        async def wait_at(place):
            wanted = len(signs) + NUM_SIGNS
            async with asyncio.timeout(30):
                while place == api.waits_at and len(signs) < wanted:
                    await asyncio.sleep(0.001)

        class Slow:
            def __init__(self, generation):
                self.generation, self.cancel = generation, generation.cancel

            async def __aiter__(self):
                place = 0
                async for deltas in self.generation:
                    await wait_at(place)
                    place += 1
                    yield deltas

        async def slow_submit(requests):
            await wait_at("admission")
            if api.is_full:
                raise OverloadedError("the queue is full")
            return Slow(await submit(requests))

        monkeypatch.setattr(streams, "kept_alive", counting)
        api.parrot.submit = slow_submit
        yield api


@pytest.fixture
def impatient(api, monkeypatch):
    monkeypatch.setattr(streams, "PATIENCE_S", 0)
    api.waits_at = "admission"
    return api


def client(text):
    """An SDK whose every request gets this stream."""
    reply = httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})
    return {
        "api_key": "k",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(lambda _: reply)),
    }


def text_read_by_its_sdk(route, stream):
    if route == MESSAGES:
        with (
            anthropic.Anthropic(**client(stream)) as sdk,
            sdk.messages.stream(model="m", messages=HI, max_tokens=1) as events,
        ):
            message = events.get_final_message()
        assert message.usage.input_tokens > 0
        return message.content[-1].text
    with openai.OpenAI(**client(stream)) as sdk:
        if route == RESPONSES:
            with sdk.responses.stream(model="m", input="") as events:
                return events.get_final_response().output_text
        if route == COMPLETIONS:
            chunks = sdk.completions.create(model="m", prompt="", stream=True)
            return "".join(chunk.choices[0].text for chunk in chunks)
        with sdk.chat.completions.stream(model="m", messages=HI) as events:
            first, second = (choice.message for choice in events.get_final_completion().choices)
        assert (first.role, first.content) == ("assistant", second.content)
        return first.content


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("route", BODIES)
def test_signs_of_life_change_no_reply(api, route, place):
    api.waits_at = place
    stream = api.post(route, "Hello", **BODIES[route], stream=True).text
    assert text_read_by_its_sdk(route, stream) == "Hello"


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_opens_before_a_slow_admission(impatient, route):
    stream = impatient.post(route, "Hello", **BODIES[route], stream=True, colour=1).text
    assert text_read_by_its_sdk(route, stream) == "Hello"
    assert "'colour' was ignored" in stream
    impatient.is_full = True
    with pytest.raises((openai.APIError, anthropic.APIError), match="the queue is full"):
        text_read_by_its_sdk(route, impatient.post(route, **BODIES[route], stream=True).text)


def test_a_quick_refusal_is_still_a_status(api):
    api.is_full = True
    assert {api.post(route, **body, stream=True).status_code for route, body in BODIES.items()} == {
        429
    }


def test_chat_sends_empty_chunks_unless_the_first_must_hold_the_prompts_scores(api):
    chunks = api.chunks(CHAT, "Hello", messages=HI, logprobs=True, colour=1)
    opening, *idle = (chunk["choices"][0] for chunk in chunks[: 1 + NUM_SIGNS])
    assert (opening["delta"], "warnings" in chunks[0]) == (
        {"role": "assistant", "content": ""},
        True,
    )
    assert all((c["delta"], c["logprobs"]["content"]) == ({"content": ""}, []) for c in idle)
    stream = api.post(CHAT, "Hello", messages=HI, prompt_logprobs=0, stream=True).text
    comments, _, rest = stream.partition("data: ")
    assert comments.count(": waiting") >= NUM_SIGNS
    assert "prompt_logprobs" in rest.partition("\n")[0]


def test_responses_sends_events_while_a_call_is_held(api):
    api.waits_at, script = 60, '<tool_call>\n{"name": "f", "arguments": {"input": "' + "a" * 40
    events = api.chunks(
        RESPONSES, script + '"}}\n</tool_call>', input="Hi", tools=[{"type": "custom", "name": "f"}]
    )
    assert all(map(TypeAdapter(ResponseStreamEvent).validate_python, events))
    assert all(b["sequence_number"] == a["sequence_number"] + 1 for a, b in pairwise(events))
    kinds = [event["type"].removeprefix("response.") for event in events]
    held = kinds[2 : kinds.index("custom_tool_call_input.delta")]
    assert held.count("in_progress") >= NUM_SIGNS


def test_messages_pings_while_thinking_is_hidden(api):
    api.waits_at, thinking = 12, {"type": "adaptive", "display": "omitted"}
    events = api.chunks(
        MESSAGES, "<think>\nLong and hard.</think>", **BODIES[MESSAGES], thinking=thinking
    )
    kinds = [event["type"] for event in events]
    assert kinds[0] == "message_start"
    assert (
        kinds[kinds.index("content_block_start") : kinds.index("content_block_stop")].count("ping")
        >= NUM_SIGNS
    )


@pytest.mark.parametrize("place", ["admission", 0])
def test_caikit_sends_only_results(impatient, place):
    impatient.waits_at = place
    lines = impatient.post(CAIKIT, "Hello", model_id="parrot", inputs="Hi").text.split("\n\n")[:-1]
    texts = [json.loads(line.removeprefix("data: "))["generated_text"] for line in lines]
    assert (texts[: 1 + NUM_SIGNS], "".join(texts)) == ([""] * (1 + NUM_SIGNS), "Hello")

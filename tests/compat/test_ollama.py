"""Ollama's API: its wire shapes on a scripted model, and its own client on real ones."""

import json
from contextlib import closing
from datetime import datetime

import httpx
import numpy as np
import ollama
import pytest
from support.parrot import parrot_server
from support.serving import CHAT, MODEL, start_server

from truetoken.errors import OverloadedError
from truetoken.settings import parse_duration

HELLO = [{"role": "user", "content": "Hello"}]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"z": 1, "city": "%s"}}\n</tool_call>'


@pytest.fixture(scope="module")
def parrot():
    with parrot_server() as server:
        yield server


def lines(server, route, script="", **body):
    response = server.post(route, script, **body)
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    return [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]


def test_a_stream_is_the_default_and_adds_up_to_the_whole_reply(parrot):
    script, body = "<think>Hm.</think>Hé!", {"messages": HELLO, "logprobs": True}
    *parts, last = lines(parrot, "/api/chat", script, model="parrot:latest", **body)
    whole = parrot.reply("/api/chat", script, stream=False, **body)
    assert whole["message"] == {"role": "assistant", "content": "Hé!", "thinking": "Hm."}
    for key in ("content", "thinking"):
        assert "".join(part["message"].get(key, "") for part in parts) == whole["message"][key]
    assert [entry for part in parts for entry in part["logprobs"]] == whole["logprobs"]
    assert {(part["done"], part["model"]) for part in parts} == {(False, "parrot:latest")}
    assert (last["done"], last["done_reason"], last["message"]["content"]) == (True, "stop", "")
    assert last["eval_count"] == whole["eval_count"] == len(script.encode()) + 1
    durations = [last[f"{kind}_duration"] for kind in ("load", "prompt_eval", "eval")]
    assert min(durations) > 0
    assert sum(durations) == last["total_duration"]
    assert datetime.fromisoformat(last["created_at"]).tzinfo


def test_each_call_arrives_whole_in_a_line_of_its_own(parrot):
    script = CALL % "Oslo" + "\n" + CALL % "a}"
    found = lines(parrot, "/api/chat", script, messages=HELLO, tools=[WEATHER])
    (first,), (second,) = (calls for line in found if (calls := line["message"].get("tool_calls")))
    assert [*first["function"]["arguments"].items()] == [("z", 1), ("city", "Oslo")]
    assert second["function"] == {
        "index": 1,
        "name": "weather",
        "arguments": {"z": 1, "city": "a}"},
    }
    assert found[-1]["done_reason"] == "stop"
    options = {"num_predict": len(script) - 18}
    cut = parrot.reply(
        "/api/chat", script, messages=HELLO, tools=[WEATHER], options=options, stream=False
    )
    assert (len(cut["message"]["tool_calls"]), cut["done_reason"]) == (1, "length")
    assert "not whole" in cut["warnings"][0]


def test_results_without_ids_or_names_are_matched_by_order():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}[{{ c.id }} {{ c.function.name }}"
        "{{ c.function.arguments | tojson }}]{% endfor %}({{ m.tool_call_id }} {{ m.content }})"
        "{% endfor %}"
    )
    calls = [{"function": {"index": 0, "name": name, "arguments": {}}} for name in "fgh"]
    results = [{"content": "H", "tool_name": "h"}, {"content": "F"}, {"content": "G"}]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", **result} for result in results]
    with parrot_server(template) as server:
        assert "warnings" not in server.reply("/api/chat", messages=messages, stream=False)
        prompt = server.parrot.prompt
    for name in "fgh":
        call_id = prompt.partition(f" {name}{{")[0].rpartition("[")[2]
        assert f"({call_id} {name.upper()})" in prompt


def test_options_take_effect_or_draw_warnings(parrot):
    def sent(**options):
        reply = parrot.reply("/api/chat", "Hi", messages=HELLO, options=options, stream=False)
        return parrot.parrot.requests[-1], " ".join(reply.get("warnings", ()))

    usual = sent(stop=None, seed=-1, num_predict=-2)[0].sampling
    assert (usual.temperature, usual.top_k, usual.top_p, usual.repeat_last_n) == (0.8, 40, 0.9, -1)
    assert sent(repeat_penalty=1.2)[0].sampling.repeat_last_n == 64
    asked, warnings = sent(repeat_penalty=1.2, repeat_last_n=9, seed=5, num_predict=7, stop=["x"])
    assert (asked.sampling.repetition_penalty, asked.sampling.repeat_last_n) == (1.2, 9)
    assert (asked.seed, asked.stopping.max_tokens, warnings) == (5, 7, "")
    unasked = {
        "num_ctx": 8192,
        "num_gpu": 0,
        "num_thread": 4,
        "mirostat": 0,
        "tfs_z": 1,
        "low_vram": True,
    }
    asked, warnings = sent(**unasked)
    assert asked.sampling == usual
    assert all(name in warnings for name in unasked)


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat", {"model": "other"}, 404, "not served"),
        ("chat", {"options": {"num_predict": "many"}}, 400, "options.num_predict"),
        ("chat", {"keep_alive": "5 minutes"}, 400, "keep_alive"),
        ("chat", {"format": "yaml"}, 400, "format"),
        ("chat", {"format": {"enum": []}, "stream": False}, 400, "format"),
        ("chat", {"top_logprobs": 2}, 400, "needs logprobs"),
        ("chat", {"shift": True}, 400, "shift is not supported"),
        ("chat", {"messages": [{"role": "user", "images": ["AA=="]}]}, 400, "only text"),
        ("chat", {"messages": [{"role": "user", "content": "x" * 20000}]}, 400, "16384"),
        (
            "generate",
            {"prompt": "a", "template": "{{ .Prompt }}"},
            400,
            "template is not supported",
        ),
        ("generate", {"prompt": "a", "context": ["b"]}, 400, "token"),
        ("embed", {"input": "a"}, 400, "cannot make embeddings"),
        ("pull", {"name": "llama3.2"}, 400, "--allow-downloads"),
        *(
            (route, {}, 400, f"/api/{route} is not")
            for route in ("create", "copy", "push", "delete")
        ),
        ("absent", {}, 404, "no route"),
    ],
)
def test_a_refusal_is_a_status_and_one_text(parrot, route, body, status, words):
    response = parrot.post(
        f"/api/{route}", **({"messages": HELLO} if route == "chat" else {}) | body
    )
    assert (response.status_code, [*response.json()]) == (status, ["error"])
    assert words in response.json()["error"]


def test_a_late_fault_is_the_last_line_and_a_full_queue_is_503(parrot, monkeypatch):
    monkeypatch.setattr(parrot.parrot, "fails", True)
    assert lines(parrot, "/api/chat", "Hi", messages=HELLO)[-1] == {"error": "the parrot fell"}

    async def full(requests):
        raise OverloadedError("the queue is full")

    monkeypatch.setattr(parrot.parrot, "submit", full)
    assert parrot.post("/api/chat", messages=HELLO).status_code == 503


def test_old_turns_are_dropped_only_if_the_caller_asks(parrot):
    old = [{"role": role, "content": "x" * 9000} for role in ("user", "assistant")]
    reply = parrot.reply("/api/chat", messages=[*old, *HELLO], truncate=True, stream=False)
    assert "2 oldest messages were left out" in reply["warnings"][0]


def test_generate_uses_the_template_unless_raw_and_goes_on_from_a_context(parrot):
    first = parrot.reply("/api/generate", "A", prompt="Q", system="S", think=False, stream=False)
    before = parrot.parrot.prompt
    assert all(part in before for part in ("system: ", "S", "user: ", "Q", "<think></think>"))
    parrot.reply("/api/generate", prompt="R", context=first["context"], stream=False)
    assert parrot.parrot.prompt.startswith(f"{before}A</s>")
    raw = parrot.reply("/api/generate", "B", prompt="Q", raw=True, stream=False)
    assert (parrot.parrot.prompt, raw["response"], "context" in raw) == ("Q", "B", False)
    for keep_alive, reason in (("-1s", "load"), (0, "unload")):
        assert parrot.reply("/api/generate", keep_alive=keep_alive)["done_reason"] == reason


def test_what_clients_look_for_before_they_chat(parrot):
    for headers in ({"Accept": "application/json"}, {"Host": "localhost:11434"}):
        assert parrot.http.get("/", headers=headers).text == "Ollama is running"
    assert "<html" in parrot.http.get("/", headers={"Accept": "text/html"}).text
    assert tuple(map(int, parrot.http.get("/api/version").json()["version"].split("."))) >= (
        0,
        6,
        4,
    )
    shown = parrot.reply("/api/show", name="parrot")
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 16384
    assert shown["parameters"].split() == ["num_ctx", "16384"]
    (running,) = parrot.http.get("/api/ps").json()["models"]
    assert datetime.fromisoformat(running["expires_at"]).year > 9000


def test_durations_as_go_writes_them():
    times = {"5m": 300, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "90": 90, "0": 0, "-0s": 0}
    assert {text: parse_duration(text) for text in times} == times
    assert parse_duration("-1") == parse_duration("-1m") == float("inf")


@pytest.fixture(scope="module")
def real():
    with (
        start_server(MODEL, EMBEDDER) as server,
        closing(ollama.Client(server.url, trust_env=False)) as client,
    ):
        yield server, client


@pytest.mark.slow
def test_ollamas_client_lists_chats_and_streams_the_tokens_of_openais_route(real):
    server, client = real
    assert [model.model for model in client.list().models] == [MODEL, EMBEDDER]
    assert client.show(MODEL).details.parameter_size == "134.52M"
    assert len(client.ps().models) == 2
    assert client.pull(MODEL).status == "success"
    history = [
        *HELLO,
        {"role": "assistant", "content": "Hi."},
        {"role": "user", "content": "A poem?"},
    ]
    options = {"seed": 3, "num_predict": 24}
    parts = list(client.chat(MODEL, history, stream=True, logprobs=True, options=options))
    theirs = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 3, "max_tokens": 24}
    (choice,) = server.reply(CHAT, messages=history, logprobs=True, **theirs)["choices"]
    assert "".join(part.message.content for part in parts) == choice["message"]["content"]
    assert [(e.token, e.logprob) for part in parts for e in part.logprobs or ()] == [
        (entry["token"], entry["logprob"]) for entry in choice["logprobs"]["content"]
    ]
    asked = client.generate(
        MODEL, "What is the capital of France?", options={"temperature": 0, "num_predict": 12}
    )
    assert "Paris" in asked.response
    with pytest.raises(ollama.ResponseError, match="404"):
        client.chat("absent", HELLO)


@pytest.mark.slow
def test_ollamas_client_with_a_schema_and_embeddings(real):
    server, client = real
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    assert json.loads(client.chat(MODEL, HELLO, format=schema).message.content).keys() == {"ok"}
    texts = ["A cat.", "word " * 1000]
    vectors = client.embed(EMBEDDER, texts).embeddings
    theirs = server.reply("/v1/embeddings", input=texts, truncate=True)["data"]
    assert vectors == [item["embedding"] for item in theirs]
    (short,) = client.embed(EMBEDDER, texts[0], dimensions=8).embeddings
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
    raw = np.array(client.embeddings(EMBEDDER, texts[0]).embedding)
    assert np.linalg.norm(raw) > 2
    assert raw / np.linalg.norm(raw) == pytest.approx(vectors[0], abs=1e-6)
    with pytest.raises(ollama.ResponseError, match="400"):
        client.embed(EMBEDDER, texts, truncate=False)


def test_ollamas_client_runs_a_tool_loop(parrot):
    def weather(city: str, z: int) -> str:
        """Gives the weather in a city."""
        return f"{z} degree in {city}"

    def forward(request):
        reply = parrot.http.post(request.url.path, content=request.content)
        return httpx.Response(reply.status_code, content=reply.content)

    transport = httpx.MockTransport(forward)
    with closing(ollama.Client(transport=transport, trust_env=False)) as client:
        parrot.parrot.script = "<think>Look.</think>" + CALL % "Oslo"
        called = client.chat("parrot", HELLO, tools=[weather]).message
        (call,) = called.tool_calls
        result = {
            "role": "tool",
            "tool_name": "weather",
            "content": weather(**call.function.arguments),
        }
        parrot.parrot.script = "Cold."
        assert (
            client.chat("parrot", [*HELLO, called, result], tools=[weather]).message.content
            == "Cold."
        )
    assert all(
        text in parrot.parrot.prompt for text in ("Look.", '"city": "Oslo"', "1 degree in Oslo")
    )

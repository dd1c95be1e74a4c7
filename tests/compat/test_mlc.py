"""MLC-LLM's fields and routes, and the right behaviour wherever its own server had a bug."""

import json
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from compat.caikit_callers import COUNTING, SHORT_CONTEXT
from support.serving import CHAT, COMMAND, COMPLETIONS, MODEL, start_server

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "What is the capital of France?"}
REPLY = "The capital of France is Paris."
TURN = [{"role": "user", "content": "Say more. " * 3}, {"role": "assistant", "content": "More."}]
GREEDY = {"temperature": 0, "max_gen_len": 12}


def chat(server, messages=(ASK,), **fields):
    return server.reply(CHAT, messages=messages, **GREEDY | fields)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def complete(server, prompt=COUNTING, **fields):
    return server.reply(COMPLETIONS, prompt=prompt, **GREEDY | fields)["choices"][0]


def ids_of(server, **source):
    return server.reply("/tokenize", **source)["tokens"]


@pytest.mark.parametrize("name", ["max_gen_len", "max_tokens"])
def test_either_limit_holds_and_the_reply_says_so(server, name):
    for route, source in ((CHAT, {"messages": [ASK]}), (COMPLETIONS, {"prompt": COUNTING})):
        reply = server.reply(route, **source, temperature=0, **{name: 3})
        assert reply["choices"][0]["finish_reason"] == "length"
        usage, num_read = reply["usage"], len(ids_of(server, **source))
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (num_read, 3)


def test_mean_gen_len_drops_the_fewest_old_turns_and_keeps_the_system_message(short_server):
    history, room = [SYSTEM, *TURN * 10, ASK], SHORT_CONTEXT - 40
    assert short_server.post(CHAT, messages=history).status_code == 400
    fields = {"mean_gen_len": 40, "return_token_ids": True, "max_gen_len": 1}
    reply = chat(short_server, history, **fields)
    dropped = reply["dropped_messages"]
    assert reply["prompt_token_ids"] == ids_of(
        short_server, messages=[SYSTEM, *history[1 + dropped :]]
    )
    with_one_more = ids_of(short_server, messages=[SYSTEM, *history[dropped - 1 :]])
    assert len(reply["prompt_token_ids"]) <= room < len(with_one_more)
    assert short_server.chunks(CHAT, messages=history, **fields)[0]["dropped_messages"] == dropped


def test_mean_gen_len_is_no_limit_and_spares_a_history_that_fits(short_server):
    reply = chat(short_server, mean_gen_len=2)
    assert (content(reply), reply["dropped_messages"]) == (REPLY, 0)


def test_mean_gen_len_keeps_the_end_of_a_long_prompt(short_server):
    text = "word " * 200 + COUNTING
    choice = complete(short_server, text, mean_gen_len=100, max_gen_len=1, return_token_ids=True)
    assert choice["prompt_token_ids"] == ids_of(short_server, prompt=text)[100 - SHORT_CONTEXT :]


def penalties_at_each_step(server, **penalties):
    """Pairs of the output so far and how far each word's logit has moved, against a bystander's."""
    prompt = "cat dog cat dog cat"
    words, bystander = ids_of(server, prompt=" cat dog"), ids_of(server, prompt=" zebra")[0]
    listed = {"logprob_token_ids": [*words, bystander], "return_tokens_as_token_ids": True}
    fields = {**listed, **penalties, "return_token_ids": True, "max_gen_len": 6, "seed": 0}
    fields |= {"temperature": 1, "logit_bias": dict.fromkeys(words, 30)}
    raw = complete(server, prompt, **fields)
    processed = complete(server, prompt, **fields, logprobs_mode="processed_logprobs")
    rows = zip(raw["logprobs"]["top_logprobs"], processed["logprobs"]["top_logprobs"], strict=True)
    for step, (before, after) in enumerate(rows):
        moved = {i: after[f"token_id:{i}"] - before[f"token_id:{i}"] for i in (*words, bystander)}
        yield Counter(raw["token_ids"][:step]), {i: 30 + moved[bystander] - moved[i] for i in words}


@pytest.mark.parametrize(("presence", "frequency"), [(0.5, 0), (0, 0.25), (0.5, 0.25)])
def test_presence_counts_once_and_frequency_each_time(server, presence, frequency):
    fields = {"presence_penalty": presence, "frequency_penalty": frequency}
    for counts, penalties in penalties_at_each_step(server, **fields):
        expected = {i: presence * (counts[i] > 0) + frequency * counts[i] for i in penalties}
        assert penalties == pytest.approx(expected, abs=1e-3)
    assert max(counts.values()) > 1


@pytest.mark.parametrize("scope", ["output", "all"])
def test_the_repetition_penalty_has_a_scope_and_survives_the_other_penalties(server, scope):
    fields = {"repetition_penalty": 1.1, "repetition_penalty_scope": scope, "presence_penalty": 0.1}
    for counts, penalties in penalties_at_each_step(server, **fields):
        for word, penalty in penalties.items():
            assert (penalty > 1) == (scope == "all" or counts[word] > 0)


def test_a_temperature_does_not_leak_into_the_next_request(server):
    def sample(**fields):
        reply = server.reply(COMPLETIONS, prompt="Once", seed=3, max_gen_len=6, **fields)
        return reply["choices"][0]["text"]

    before, hot, after = sample(), sample(temperature=2), sample()
    assert before == after != hot


def test_the_first_stop_wins_and_no_text_before_it_is_lost(server):
    (token,) = ids_of(server, prompt=" banana")
    assert complete(server, allowed_token_ids=[token], stop="an")["text"] == " b"
    assert content(chat(server, stop=["Paris", "ital"])) == "The cap"


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 2.9},
        {"frequency_penalty": -2.9},
        {"repetition_penalty": 0},
        {"max_gen_len": -2},
        {"mean_gen_len": -1},
        {"mean_gen_len": SHORT_CONTEXT},
        {"top_p": "high"},
    ],
)
def test_a_bad_value_is_a_400(short_server, fields):
    response = short_server.post(CHAT, messages=[ASK], **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_a_stream_has_its_envelope_every_choice_and_one_finish_for_each(server):
    chunks = server.chunks(CHAT, messages=[ASK], n=2, temperature=0, max_gen_len=3)
    assert len({(chunk["id"], chunk["object"], chunk["created"]) for chunk in chunks}) == 1
    for index in range(2):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert "".join(part["delta"]["content"] for part in parts) == "The capital of"
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_a_stream_leaks_neither_half_a_character_nor_the_start_of_a_stop(server):
    def streamed(prompt, **fields):
        chunks = server.chunks(COMPLETIONS, prompt=prompt, **GREEDY | fields)
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    size = len(ids_of(server, prompt="🦩"))
    assert size > 1
    assert streamed("🦩" * 8, max_gen_len=2 * size) == "🦩🦩"
    assert streamed(COUNTING, stop=", six, s") == " five"


def test_a_reply_that_ends_at_its_first_token_still_has_a_chunk(server):
    eos = ids_of(server, prompt="<|im_end|>")
    chunks = server.chunks(CHAT, messages=[ASK], allowed_token_ids=eos)
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_any_history_and_several_prompts_are_served(server):
    assert "Paris" in content(chat(server, [SYSTEM, *TURN, SYSTEM, ASK]))
    assert chat(server, TURN, max_gen_len=1)["usage"]["completion_tokens"] == 1
    reply = server.reply(COMPLETIONS, prompt=[COUNTING, "a, b, c,"], temperature=0, max_gen_len=1)
    assert [choice["text"] for choice in reply["choices"]] == [" five", " d"]


def test_a_completion_has_no_chat_template_around_it(server):
    choice = complete(server, max_gen_len=1, return_token_ids=True)
    assert server.reply("/detokenize", tokens=choice["prompt_token_ids"])["prompt"] == COUNTING


def test_neither_other_requests_nor_a_reset_disturb_a_request(server):
    fields = {"prompt": COUNTING, "temperature": 0, "max_gen_len": 32}
    alone, pieces = complete(server, **fields)["text"], []
    with (
        ThreadPoolExecutor() as pool,
        server.http.stream("POST", COMPLETIONS, json=fields | {"stream": True}) as response,
    ):
        other = pool.submit(chat, server)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                assert server.http.post("/chat/reset").json() is None
    assert ("".join(pieces), content(other.result())) == (alone, REPLY)


def test_statistics_count_from_the_last_reset(short_server):
    http = short_server.http
    complete(short_server, max_gen_len=2)
    http.post("/chat/reset")
    assert http.get("/stats").json() == "prefill: 0.0 tok/s, decode: 0.0 tok/s"
    complete(short_server, max_gen_len=5, cache_salt="statistics")
    speeds = re.fullmatch(
        r"prefill: (\d+\.\d) tok/s, decode: (\d+\.\d) tok/s", http.get("/stats").json()
    )
    verbose = http.get("/verbose_stats").json()
    sections = re.findall(r"- (\w+) -+\nthroughput: (\S+) tok/s\ntotal tokens: (\d+)", verbose)
    assert [(phase, int(count)) for phase, _, count in sections] == [("prefill", 8), ("decode", 5)]
    for short, (_, exact, _) in zip(speeds.groups(), sections, strict=True):
        assert float(exact) > 0
        assert float(short) == pytest.approx(float(exact), abs=0.051)


def test_a_servers_defaults_stand_in_for_the_model_config(short_server):
    defaults = {"temperature": 0, "max_gen_len": 6, "mean_gen_len": 64, "stop": [" France"]}
    defaults |= {"repetition_penalty": 1.2, "repetition_penalty_scope": "output"}
    defaults |= {"presence_penalty": 0.2, "frequency_penalty": 0.1}
    flags = ["--max-model-len", str(SHORT_CONTEXT), "--override-generation-config"]
    asked = {"logprobs": 1, "logprobs_mode": "processed_logprobs"}
    with start_server(MODEL, *flags, json.dumps(defaults)) as server:
        for route, fields in (
            (CHAT, {"messages": [SYSTEM, *TURN * 10, ASK]}),
            (COMPLETIONS, {"prompt": COUNTING, "temperature": 1, "seed": 1}),
            (COMPLETIONS, {"prompt": COUNTING, "max_tokens": 8, "stop": []}),
        ):
            reply = server.reply(route, **asked | fields)
            explicit = defaults | {"max_gen_len": fields.get("max_tokens", 6)} | asked | fields
            same = short_server.reply(route, **explicit)
            assert reply["choices"] == same["choices"]
            assert reply.get("dropped_messages") == same.get("dropped_messages")
        assert content(server.reply(CHAT, messages=[ASK])) == "The capital of"


@pytest.mark.parametrize("config", ['{"presence_penalty": 2.9}', '{"presence_penalty": '])
def test_a_bad_generation_config_stops_the_start(config):
    flags = ["--port", "0", "--threads", "1", "--override-generation-config", config]
    done = subprocess.run(
        [*COMMAND, "serve", MODEL, *flags], capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    assert "--override-generation-config" in done.stderr and "Traceback" not in done.stderr

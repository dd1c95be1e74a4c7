"""caikit's fields, finish reasons and errors. Most tests run over gRPC and over HTTP."""

import re

import grpc
import pytest
from compat.caikit_callers import (
    ANSWER,
    CAIKIT_NAME,
    COUNTING,
    GENERATE,
    NO_PROXY,
    QUESTION,
    ROUTES,
    SHORT_CONTEXT,
    STREAM,
    TOKENIZE,
    Caller,
    Refused,
    rpc,
    whole_of,
)
from support.serving import COMPLETIONS

pytestmark = pytest.mark.slow

DETAILS = dict.fromkeys(["input_tokens", "generated_tokens", "token_logprobs", "token_ranks"], True)
STORY = "Write a story about a dog."
SAMPLED = {"decoding_method": "SAMPLING", "seed": 7, "min_new_tokens": 12, "max_new_tokens": 12}


def outcome(result):
    return result["generated_text"], result["finish_reason"], result["generated_tokens"]


def test_the_whole_http_reply(t5_server):
    assert t5_server.reply(ROUTES[GENERATE], model_id=CAIKIT_NAME, inputs=QUESTION) == {
        "generated_text": ANSWER,
        "generated_tokens": 5,
        "finish_reason": "EOS_TOKEN",
        "producer_id": {"name": "Text Generation", "version": "0.1.0"},
        "input_token_count": t5_server.reply("/tokenize", prompt=QUESTION)["count"],
        "seed": None,
        "tokens": [],
        "input_tokens": [],
    }


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, (ANSWER, "EOS_TOKEN", 5)),
        ({"max_new_tokens": 5}, (ANSWER, "EOS_TOKEN", 5)),
        ({"max_new_tokens": 2}, ("74", "MAX_TOKENS", 2)),
        ({"stop_sequences": ["deg"]}, ("74 deg", "STOP_SEQUENCE", 3)),
        ({"stop_sequences": ["deg"], "include_stop_sequence": False}, ("74 ", "STOP_SEQUENCE", 3)),
        ({"stop_sequences": ["deg"], "min_new_tokens": 4}, (ANSWER, "EOS_TOKEN", 5)),
        ({"preserve_input_text": True}, (QUESTION + ANSWER, "EOS_TOKEN", 5)),
        ({"temperature": 0.01, "top_k": 5, "top_p": 0.1, "seed": 3}, (ANSWER, "EOS_TOKEN", 5)),
        (
            dict.fromkeys(["max_new_tokens", "max_time", "repetition_penalty", "typical_p"], 0),
            (ANSWER, "EOS_TOKEN", 5),
        ),
    ],
)
def test_the_answer_and_why_it_ended(t5, parameters, expected):
    assert outcome(t5.generate(QUESTION, **parameters)) == expected
    assert outcome(whole_of(t5.stream(QUESTION, **parameters))) == expected


@pytest.mark.parametrize("name", ["t5_server", "short_server"])
@pytest.mark.parametrize(
    ("cause", "parameters", "fields"),
    [
        ("EOS_TOKEN", {}, {}),
        ("MAX_TOKENS", {"max_new_tokens": 2}, {"max_tokens": 2}),
        ("STOP_SEQUENCE", {"stop_sequences": ["e"]}, {"stop": "e"}),
        ("TIME_LIMIT", {"max_time": 1e-6}, {"max_time": 1e-6}),
    ],
)
def test_each_kind_of_model_names_the_cause_over_grpc_and_http(
    request, name, cause, parameters, fields
):
    server = request.getfixturevalue(name)
    text = QUESTION
    if name == "short_server":
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        ids = server.reply("/tokenize", messages=messages)["tokens"]
        text = server.reply("/detokenize", tokens=ids)["prompt"]
    for caller in (Caller(server, "grpc"), Caller(server, "http")):
        assert caller.generate(text, **parameters)["finish_reason"] == cause
    reply = server.reply(COMPLETIONS, prompt=text, temperature=0, **fields)
    assert reply["choices"][0]["finish_cause"] == cause


@pytest.mark.parametrize("name", ["t5_server", "short_server"])
def test_a_full_context_is_token_limit(request, name):
    server, text = request.getfixturevalue(name), "word " * 200
    limits = {"truncate_input_tokens": SHORT_CONTEXT - 2, "min_new_tokens": 9}
    for caller in (Caller(server, "grpc"), Caller(server, "http")):
        result = caller.generate(text, **limits)
        assert outcome(result)[1:] == ("TOKEN_LIMIT", 2)
        assert result["input_token_count"] == SHORT_CONTEXT - 2
    fields = {"truncate_prompt_tokens": SHORT_CONTEXT - 2, "min_tokens": 9}
    choice = server.reply(COMPLETIONS, prompt=text, **fields)["choices"][0]
    assert (choice["finish_cause"], choice["finish_reason"]) == ("TOKEN_LIMIT", "length")


def test_the_count_of_generated_tokens_leaves_out_the_prompt_and_stops_at_twenty(decoder):
    result = decoder.generate(COUNTING, max_new_tokens=0)
    assert outcome(result)[1:] == ("MAX_TOKENS", 20)
    assert result["generated_text"].startswith(" five, six")
    assert result["input_token_count"] == 8


def test_a_stop_must_appear_whole_and_in_the_output(decoder):
    stops = ["two, three", " five hundred"]
    result = decoder.generate(COUNTING, stop_sequences=stops, max_new_tokens=4)
    assert outcome(result) == (" five, six,", "MAX_TOKENS", 4)


def test_a_stream_opens_before_the_model_runs_and_adds_up(decoder):
    parameters = {**DETAILS, "max_new_tokens": 6, "preserve_input_text": True}
    stream, whole = decoder.stream(COUNTING, **parameters), decoder.generate(COUNTING, **parameters)
    del whole["producer_id"]
    assert whole_of(stream) == whole
    details = [message["details"] for message in stream]
    counts = [detail["generated_tokens"] for detail in details]
    assert (stream[0]["generated_text"], counts[0]) == (COUNTING, 0)
    assert counts == sorted(counts)
    assert {detail["input_token_count"] for detail in details} == {8}
    assert {detail["finish_reason"] for detail in details[:-1]} == {"NOT_FINISHED"}


def test_a_seed_decides_the_sample(t5):
    first, again, other = (t5.generate(STORY, **SAMPLED | {"seed": s}) for s in (0, 0, 2**64 - 1))
    assert first == again
    assert first["generated_text"] != other["generated_text"]
    assert (first["seed"], other["seed"]) == (0, 2**64 - 1)


def test_a_stream_reports_the_seed_that_it_drew(t5):
    drawn = whole_of(t5.stream(STORY, **SAMPLED | {"seed": None}))
    assert outcome(t5.generate(STORY, **SAMPLED | {"seed": drawn["seed"]})) == outcome(drawn)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.3},
        {"top_k": 2},
        {"top_p": 0.2},
        {"typical_p": 0.2},
        {"repetition_penalty": 0.3},
    ],
)
def test_each_sampling_field_does_what_it_does_on_openais_route(t5, option):
    text = t5.generate(STORY, **SAMPLED, **option)["generated_text"]
    same = t5.server.reply(
        COMPLETIONS, prompt=STORY, seed=7, min_tokens=12, max_tokens=12, **option
    )
    assert text == same["choices"][0]["text"] != t5.generate(STORY, **SAMPLED)["generated_text"]


def test_zero_is_off_and_not_greedy(t5):
    zeros = dict.fromkeys(["temperature", "top_k", "top_p", "typical_p"], 0)
    assert t5.generate(STORY, **SAMPLED, **zeros) == t5.generate(STORY, **SAMPLED)


def test_the_length_penalty_brings_eos_forward_after_its_start(t5):
    def ending(**penalty):
        return outcome(t5.generate(STORY, exponential_decay_length_penalty=penalty))[1:]

    assert ending(start_index=2, decay_factor=1) == outcome(t5.generate(STORY))[1:]
    assert ending(start_index=2, decay_factor=10) == ("EOS_TOKEN", 4)
    assert ending(start_index=5, decay_factor=10) == ("EOS_TOKEN", 7)


def test_truncation_keeps_the_end(decoder):
    result = decoder.generate(COUNTING, truncate_input_tokens=3, max_new_tokens=1, **DETAILS)
    assert [token["text"] for token in result["input_tokens"]] == [",", " four", ","]


@pytest.mark.parametrize("field", ["token_logprobs", "token_ranks"])
def test_token_details_come_only_as_asked(t5, field):
    result = t5.generate(QUESTION, generated_tokens=True, **{field: True})
    assert [token["text"] for token in result["tokens"]] == [" ", "74", " degrees", " F", "</s>"]
    assert {bool(token["logprob"]) for token in result["tokens"]} == {field == "token_logprobs"}
    assert {token["rank"] or 0 for token in result["tokens"]} == {int(field == "token_ranks")}
    assert result["input_tokens"] == []


def test_an_encoders_input_is_listed_without_scores(t5):
    result = t5.generate(QUESTION, **DETAILS)
    assert "".join(token["text"] for token in result["input_tokens"]) == f" {QUESTION}</s>"
    assert not any(token["logprob"] or token["rank"] for token in result["input_tokens"])


def test_tokenization_counts_what_generation_reads(t5):
    counted = t5.call(TOKENIZE, CAIKIT_NAME, QUESTION, {})
    assert counted["token_count"] == t5.generate(QUESTION)["input_token_count"]
    assert not counted["results"]


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_new_tokens": -1},
        {"min_new_tokens": 3, "max_new_tokens": 2},
        {"truncate_input_tokens": -1},
        {"decoding_method": "greedy"},
        {"top_k": -1},
        {"top_p": 1.5},
        {"typical_p": float("nan")},
        {"temperature": -1},
        {"temperature": 0.01, "decoding_method": "SAMPLING"},
        {"repetition_penalty": -1},
        {"max_time": -1},
        {"exponential_decay_length_penalty": {"start_index": 1, "decay_factor": 11}},
        {"stop_sequences": [""]},
        {"stop_sequences": ["é" * 121]},
        {"stop_sequences": list("abcdefg")},
        {"token_logprobs": True},
        {"token_ranks": True},
    ],
)
def test_a_bad_value_is_refused_by_its_own_name(t5, parameters):
    name = "parameters" if t5.protocol == "http" and "typical_p" in parameters else None
    for method in (GENERATE, STREAM):
        with pytest.raises(Refused, match=name or next(iter(parameters))) as refused:
            t5.call(method, CAIKIT_NAME, QUESTION, parameters)
        assert refused.value.status == 400


@pytest.mark.parametrize("method", [GENERATE, STREAM, TOKENIZE])
@pytest.mark.parametrize(("model", "status"), [(None, 400), ("other", 404)])
def test_the_model_must_be_named(t5, method, model, status):
    with pytest.raises(Refused, match=CAIKIT_NAME) as refused:
        t5.call(method, model, QUESTION, {})
    assert refused.value.status == status


def test_a_long_input_is_refused_with_the_field_that_would_cut_it(t5):
    with pytest.raises(Refused, match=f"{SHORT_CONTEXT} tokens.*202 tokens.*truncate_input_tokens"):
        t5.generate("word " * 200)


@pytest.mark.parametrize("route", ROUTES.values())
@pytest.mark.parametrize(
    ("fields", "status", "name"),
    [
        ({"inputs": None}, 400, "inputs"),
        ({"inputs": 5}, 422, "inputs"),
        ({"colour": "red"}, 422, "colour"),
        ({"parameters": {"colour": "red"}}, 422, "parameters.colour"),
        ({"parameters": {"max_new_tokens": "many"}}, 422, "parameters.max_new_tokens"),
    ],
)
def test_http_errors_have_caikits_body(t5_server, route, fields, status, name):
    response = t5_server.post(route, **{"model_id": CAIKIT_NAME, "inputs": "Hi", **fields})
    body = response.json()
    assert response.status_code == body["code"] == status
    assert name in body["details"]
    assert bytes.fromhex(body["id"])
    assert ("additional_info" in body) == (status == 422)


def test_a_grpc_call_is_logged_under_its_request_id(t5_server):
    with grpc.insecure_channel(t5_server.grpc_address, NO_PROXY) as channel:
        rpc(channel, GENERATE, CAIKIT_NAME, metadata=[("x-request-id", "mine-1")], text=QUESTION)
    assert re.search(f"gRPC .*{GENERATE} OK id=mine-1 .*generated_tokens=5", t5_server.log())


def test_a_task_that_is_not_offered_has_caikits_body_too(t5_server):
    assert t5_server.post("/api/v1/task/embedding", inputs="Hi").json()["code"] == 404

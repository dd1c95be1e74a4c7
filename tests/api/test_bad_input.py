import codecs
import json

import openai
import pytest
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

PROBE = {"prompt": "Hello there", "max_tokens": 2, "temperature": 0, "logprobs": 1}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}

# The last field of each case is the one that the error must name.
ON_BOTH = [
    {"temperature": -1},
    {"temperature": 2.5},
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"top_p": 1.5},
    {"top_k": -2},
    {"min_p": 2},
    {"typical_p": 0},
    {"presence_penalty": 2.5},
    {"frequency_penalty": -3},
    {"repetition_penalty": 0},
    {"repetition_penalty_scope": "prompt"},
    {"max_tokens": -2},
    {"n_predict": -2},
    {"repeat_penalty": 0},
    {"max_tokens": 1.5},
    {"max_tokens": True},
    {"max_completion_tokens": -2},
    {"max_gen_len": -2},
    {"max_tokens": 2, "min_tokens": 3},
    {"max_time": 0},
    {"n": 0},
    {"n": 10**6},
    {"n": 3, "best_of": 2},
    {"seed": 2**70},
    {"stop": [1]},
    {"stop": ["\ud800"]},
    {"stop": ["a" * 5000]},
    {"stop": [str(i) for i in range(5000)]},
    {"stop_token_ids": [10**6]},
    {"stop_token_ids": "12"},
    {"logit_bias": {"999999": 1}},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"5": 101}},
    {"logit_bias": [5]},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [[1]]},
    {"allowed_token_ids": [2], "min_tokens": 1},
    {"allowed_token_ids": [260], "bad_words": ["the"]},
    {"bad_words": [""]},
    {"logprobs": 21},
    {"logprobs": -1},
    {"logprobs": "many"},
    {"prompt_logprobs": 21},
    {"logprob_token_ids": [-1]},
    {"logprobs_mode": "raw_logits"},
    {"truncate_prompt_tokens": 0},
    {"cache_salt": ""},
    {"n": 128, "logprobs": 20, "ignore_eos": True, "max_tokens": 8000},
    {"echo": "perhaps"},
    {"stream_options": 1},
    {"use_beam_search": True},
    {"suffix": "the end"},
    {"priority": 1},
]
ON_COMPLETIONS = [
    {"prompt": prompt}
    for prompt in (None, "", [], [[]], 5, {}, ["a", 1], [-1], [True], [1.5], [[10**6]], "\ud800")
] + [{"prompt": [[5]] * 3000}, {"prompt": [[5]] * 100, "n": 100}, {"top_logprobs": 2}]
ON_CHAT = [
    {"messages": None},
    {"messages": []},
    {"messages": "Hello"},
    {"messages": [{"content": "Hello"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    {"top_logprobs": 2},
    {"logprobs": True, "top_logprobs": 21},
    {"add_generation_prompt": True, "continue_final_message": True},
    {"chat_template": "{{ messages }}"},
    {"modalities": ["audio"]},
]
CASES = [(COMPLETIONS, PROBE, bad) for bad in ON_BOTH + ON_COMPLETIONS] + [
    (CHAT, HELLO, bad) for bad in ON_BOTH + ON_CHAT
]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(("route", "good", "bad"), CASES, ids=lambda value: ascii(value)[:40])
def test_a_bad_field_is_named_before_any_stream_starts(server, route, good, bad):
    *_, field = bad
    for stream in (False, True):
        error = error_of(server.post(route, **good | bad, stream=stream))
        assert (error["param"], error["type"]) == (field, "invalid_request_error")
        assert field in error["message"] and len(error["message"]) < 300


def test_streaming_contradictions(server):
    assert error_of(server.post(COMPLETIONS, **PROBE, stream=True, best_of=2))["param"] == "best_of"
    response = server.post(COMPLETIONS, **PROBE, stream_options={"include_usage": True})
    assert error_of(response)["param"] == "stream_options"


@pytest.mark.parametrize(
    ("prompt", "length"),
    [([5] * 8193, "has 8193"), (" a" * 9000, "has 9000"), ("word " * 2**20, "has at least")],
    ids=["ids", "text", "huge"],
)
def test_a_prompt_past_the_context_gives_both_lengths(server, prompt, length):
    with pytest.raises(openai.BadRequestError, match=f"8192 tokens.*{length}") as caught:
        server.client.completions.create(model=server.model, prompt=prompt)
    assert caught.value.code == "context_length_exceeded"


def test_a_wrong_model_points_to_the_flag(server):
    with pytest.raises(openai.NotFoundError, match="--served-model-name") as caught:
        server.client.completions.create(model="gpt-5", prompt="Hello")
    assert caught.value.code == "model_not_found"


def test_wrong_routes_get_openais_error_body(server):
    error_of(server.post("/v1/images/generations"), 404)
    error_of(server.http.get(COMPLETIONS), 405)


def test_bodies_as_people_type_them_get_the_clean_answer(server):
    clean = json.dumps(PROBE)
    asks_nothing = {"tools": [], "suffix": "", "use_beam_search": False, "top_k": -1, "stop": []}
    bodies = [
        codecs.BOM_UTF8 + clean.encode() + b"\r\n",
        clean.encode("utf-16"),
        json.dumps(PROBE | {"max_tokens": 2.0, "logprobs": 1.0}),
        json.dumps(PROBE | dict.fromkeys(["model", "n", "stream", "seed", "response_format"])),
        json.dumps(PROBE | asks_nothing),
        json.dumps(PROBE | {"user": '\\"[{' * 1000 + "\\"}),
    ]
    headers = {"content-type": "application/x-www-form-urlencoded"}
    expected = server.reply(COMPLETIONS, **PROBE)["choices"]
    for body in bodies:
        response = server.http.post(COMPLETIONS, content=body, headers=headers)
        assert response.json().get("choices") == expected, response.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b"[]", "object"),
        (b"{'prompt': 'a'}", "not valid JSON"),
        (b'{"prompt": "d\xf6r"}', "UTF-8"),
        (b'{"prompt":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"prompt":[' + b"[]," * 300_000 + b"[]]}", "arrays and objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_body_is_told_why(server, body, cause):
    assert cause in error_of(server.http.post(COMPLETIONS, content=body))["message"]


def test_an_oversize_body_is_refused_with_or_without_a_length(server):
    pieces = [b" " * 2**20] * 17
    error_of(server.http.post(COMPLETIONS, content=b"".join(pieces)), 413)
    error_of(server.http.post(COMPLETIONS, content=iter(pieces)), 413)


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        server.reply(COMPLETIONS, **PROBE, favourite_colour="teal")
    assert server.log().count("favourite_colour") == 1

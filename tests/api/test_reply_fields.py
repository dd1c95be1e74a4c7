"""The fields of replies, which programs rely on. A released line of reply_fields.txt never goes.

After adding a field on purpose, add the lines that this test reports as new.
"""

import json
from pathlib import Path

import pytest
from support.serving import MODEL, start_server
from support.tiny_encoders import tiny_encoder

pytestmark = pytest.mark.slow

PINNED = Path(__file__).with_name("reply_fields.txt")
SHORT = {"max_tokens": 2, "temperature": 0, "colour": "draws a warning"}
DETAILS = {"logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True, "mean_gen_len": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TEXT = {"prompt": "a b", **SHORT, **DETAILS}
HI = {"messages": [{"role": "user", "content": "Hi"}], **SHORT}
CALL = {
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "max_tokens": 40,
}
CAIKIT = {
    "model_id": MODEL,
    "inputs": "a b",
    "parameters": {"max_new_tokens": 1, "generated_tokens": True, "input_tokens": True},
}
QUESTIONS = {
    "N": {"type": "noul"},
    "C": {"type": "choice", "criteria": {"A": None, "B": None}},
    "S": {"type": "score", "criteria": ["a", "b"]},
}
DECISIONS = [
    {"type": "predicate", "instructions": "?"},
    {"type": "choice", "instructions": "?", "choices": [{"value": "a"}, {"value": "b"}]},
    {"type": "score", "instructions": "?", "levels": [{"label": "a"}, {"label": "b"}]},
]
RESPONSE = {"input": "Hi", "max_output_tokens": 2, "temperature": 0, "top_logprobs": 1, "colour": 1}
CALLED = {"tools": [{"type": "function", "name": "f"}], "max_output_tokens": 40}
CALLED["tool_choice"] = CALLED["tools"][0]
USED = {"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}, "max_tokens": 40}
REQUESTS = [
    *(("POST /v1/responses", RESPONSE | more) for more in ({}, CALLED, {"stream": True})),
    *(("POST /v1/messages", HI | more) for more in ({}, USED, {"stream": True}, {"top_p": 7})),
    ("POST /v1/messages/count_tokens", {"messages": HI["messages"]}),
    *(("POST /v1/completions", TEXT | more) for more in ({}, STREAM, {"top_p": 7})),
    *(("POST /v1/chat/completions", HI | more) for more in (DETAILS, DETAILS | STREAM)),
    *(("POST /v1/chat/completions", HI | more) for more in (CALL, CALL | STREAM)),
    *(("POST /completions", TEXT | more) for more in ({}, {"top_p": 7})),
    ("PUT /api", {"prompts": ["a"], "tokens_to_generate": 1, "logprobs": True}),
    ("POST /v1/loglikelihood", {"context": "a", "continuations": [" b"], "top_logprobs": 1}),
    ("POST /v1/systemone", {"state": "a", "questions": QUESTIONS}),
    ("POST /v1/decisions", {"input": "a", "questions": DECISIONS}),
    ("POST /v1/loglikelihood", {"context": "The cabinet", "continuations": ["s are"]}),
    ("POST /v1/loglikelihood", {"context": "", "continuations": ["a"], "by": "word", "entropy": 1}),
    ("POST /tokenize", {"prompt": "a"}),
    ("POST /detokenize", {"tokens": [5]}),
    *(("POST /api/v1/task/text-generation", CAIKIT | more) for more in ({}, {"colour": 1})),
    ("POST /api/v1/task/server-streaming-text-generation", CAIKIT),
    ("POST /api/v1/task/tokenization", {"model_id": MODEL, "inputs": "a"}),
    ("GET /v1/models", None),
    ("GET /version", None),
]
POOLED = {"colour": "draws a warning"}
RERANK = {"query": "a", "documents": ["b"], "model": "reranker", **POOLED}
POOLING_REQUESTS = [
    ("POST /v1/embeddings", {"input": "a", **POOLED}),
    *((f"POST {path}", RERANK) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    ("POST /score", {"text_1": "a", "text_2": "b", "model": "reranker", **POOLED}),
    ("POST /classify", {"input": "a", "model": "classifier", **POOLED}),
]


def fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, path)
    elif isinstance(value, dict):
        is_by_token = path.endswith((".logprobs.top_logprobs", ".prompt_logprobs"))
        for key, item in value.items():
            inner = f"{path}.{'*' if is_by_token else key}"
            yield inner[1:]
            yield from fields(item, inner)


def reply_fields(server, requests):
    for route, body in requests:
        response = server.http.request(*route.split(), json=body)
        texts, kind = [response.text], "reply" if response.is_success else "error"
        if response.headers["content-type"].startswith("text/event-stream"):
            events = (line.removeprefix("data: ") for line in response.text.split("\n"))
            texts, kind = [event for event in events if event.startswith("{")], "event"
        yield from (f"{route} {kind} {name}" for name in fields(list(map(json.loads, texts))))


def test_the_fields_of_replies_are_the_pinned_ones(server):
    current, pinned = set(reply_fields(server, REQUESTS)), set(PINNED.read_text().splitlines())
    names = ("--served-model-name", "embedder", "reranker", "classifier")
    with start_server(*(str(tiny_encoder(labels)) for labels in (0, 1, 3)), *names) as encoders:
        current.update(reply_fields(encoders, POOLING_REQUESTS))
    assert not sorted(pinned - current), "these were promised"
    assert not sorted(current - pinned), "these are new"

"""One request has the same tokens and logprobs, to the bit, whichever way it comes in."""

import pytest
from compat.caikit_callers import Caller, whole_of
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Name a river."}]
COUNT = 8


def pairs(texts, logprobs):
    """The first token has no logprob."""
    return list(zip(texts, logprobs, strict=True))[1:]


def by_completions(server, route, prompt, fields):
    fields = {"prompt": prompt, "max_tokens": COUNT, "echo": True, "logprobs": 0, **fields}
    for replies in ([server.reply(route, **fields)], server.chunks(route, **fields)):
        parts = [reply["choices"][0]["logprobs"] for reply in replies]
        yield pairs(*([x for p in parts for x in p[key]] for key in ("tokens", "token_logprobs")))


def by_chat(server, route, fields):
    fields = {"max_gen_len": COUNT, "logprobs": True, "prompt_logprobs": 0, **fields}
    reply = server.reply(route, messages=MESSAGES, **fields)
    scored = [entry for row in reply["prompt_logprobs"][1:] for entry in row.values()]
    generated = reply["choices"][0]["logprobs"]["content"]
    yield [(e.get("token") or e["decoded_token"], e["logprob"]) for e in (*scored, *generated)]


def by_megatron_api(server, text, fields):
    body = {"prompts": [text], "tokens_to_generate": COUNT, "logprobs": True, **fields}
    reply = server.http.put("/api", json=body).json()
    yield pairs(reply["segments"][0], [None, *reply["logprobs"][0]])


def by_caikit(caller, text, fields):
    details = dict.fromkeys(["input_tokens", "generated_tokens", "token_logprobs"], True)
    fields = {"max_new_tokens": COUNT, **details, **fields}
    for result in (caller.generate(text, **fields), whole_of(caller.stream(text, **fields))):
        tokens = result["input_tokens"] + result["tokens"]
        yield [(token["text"], token["logprob"]) for token in tokens[1:]]


@pytest.mark.parametrize(
    "sampling", [{"top_k": 1, "seed": 0}, {"temperature": 1.5, "top_k": 40, "seed": 11}]
)
def test_one_request_through_every_protocol(short_server, sampling):
    server = short_server
    ids = server.reply("/tokenize", messages=MESSAGES)["tokens"]
    text = server.reply("/detokenize", tokens=ids)["prompt"]
    caikit = {"decoding_method": "SAMPLING", **sampling}
    first, *others = [
        *by_completions(server, COMPLETIONS, text, sampling),
        *by_completions(server, "/completions", ids, sampling),
        *by_chat(server, CHAT, sampling),
        *by_chat(server, "/chat/completions", sampling),
        *by_megatron_api(server, text, {"random_seed": sampling["seed"], **sampling}),
        *by_caikit(Caller(server, "grpc"), text, caikit),
        *by_caikit(Caller(server, "http"), text, caikit),
    ]
    assert len(first) > len(ids)
    assert others == [first] * 10


def test_caikits_ranks_are_those_of_prompt_logprobs(decoder):
    text = "The capital of France is Lyon"
    reply = decoder.server.reply(COMPLETIONS, prompt=text, max_tokens=0, prompt_logprobs=0)
    rows = reply["choices"][0]["prompt_logprobs"][1:]
    ranks = [entry["rank"] for row in rows for entry in row.values()]
    result = decoder.generate(text, max_new_tokens=1, input_tokens=True, token_ranks=True)
    assert [token["rank"] or None for token in result["input_tokens"]] == [None, *ranks]
    assert max(ranks) > 1

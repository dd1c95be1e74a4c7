"""The library gives the server's results, and transformers' numbers."""

import json
from math import exp, fsum
from typing import Literal

import numpy as np
import pydantic
import pytest
import transformers
from support import random_models
from support.commands import run_here
from support.serving import CHAT, COMPLETIONS, MODEL

from truetoken import LLM, InvalidRequestError, ToolCall, TruetokenWarning

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, threads=1) as loaded:
        yield loaded


def test_the_library_the_route_and_an_echo_give_one_number(llm, server):
    context, labels = "The capital of France is", [" Paris", " not Rome, but Orléans"]
    scores = llm.score(context, labels)
    data = server.reply("/v1/loglikelihood", context=context, continuations=labels)["data"]
    prompts = [context + label for label in labels]
    echo = server.reply(COMPLETIONS, prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    for score, item, choice in zip(scores, data, echo["choices"], strict=True):
        rows = zip(*map(choice["logprobs"].get, ("token_logprobs", "text_offset")), strict=True)
        summed = fsum(logprob for logprob, offset in rows if offset >= len(context))
        assert score.logprob == item["logprob"] == summed
        assert score.perplexity == exp(-summed / len(item["tokens"]))
    assert [(s.text, s.is_greedy) for s in scores] == [(labels[0], True), (labels[1], False)]
    assert llm.fingerprint == echo["system_fingerprint"]


def test_text_that_is_left_unscored_is_named_and_can_be_scored(llm, server, tmp_path, caplog):
    context, texts = "The key to the cabinet", ["s is rusty", " is rusty"]
    with pytest.warns(TruetokenWarning, match=r"continuations\[0\]: .* 's' was not scored") as said:
        scores = llm.score(context, texts)
    assert (scores[0].logprob, [s.unscored for s in scores]) == (scores[1].logprob, ["s", ""])
    apart = llm.score(context, texts, tokenize_apart=True)
    assert "".join(token.text for token in apart[0].tokens) == texts[0]
    assert apart[1] == scores[1]

    body = {"context": context, "continuations": texts}
    reply = server.reply("/v1/loglikelihood", **body)
    assert [item.get("unscored") for item in reply["data"]] == ["s", None]
    assert reply["warnings"] == [str(warning.message) for warning in said]
    reply = server.reply("/v1/loglikelihood", **body, tokenize_apart=True)
    assert (reply["data"][0]["logprob"], "warnings" in reply) == (apart[0].logprob, False)

    (tmp_path / "in.csv").write_text(f"q,text\n{context},{texts[0]}\n")
    files = (tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", "--context-column", "q")
    for flags, expected in [((), scores[0]), (("--tokenize-apart",), apart[0])]:
        run_here("score", *files, "-m", MODEL, *flags)
        row = json.loads((tmp_path / "out.jsonl").read_text())
        assert (row["logprob"], row.get("unscored", "")) == (expected.logprob, expected.unscored)
    assert caplog.text.count("line 2: a token spans context and text") == 1


def test_seeded_results_are_the_server_s(llm, server):
    options = {"seed": 5, "max_tokens": 4, "temperature": 1.3, "top_p": 0.95, "n": 2}
    reply = server.reply(COMPLETIONS, prompt=["Once", "Twice"], **options)
    results = llm.generate(["Once", "Twice"], **options)
    assert [r.text for r in results] == [choice["text"] for choice in reply["choices"]]
    reply = server.reply(CHAT, messages=[{"role": "user", "content": "Hi"}], **options)
    assert [(r.text, r.finish_reason) for r in llm.chat("Hi", **options)] == [
        (choice["message"]["content"], choice["finish_reason"]) for choice in reply["choices"]
    ]


def test_a_tool_call_is_the_chat_route_s(llm, server):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}}
    city |= {"required": ["city"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    [served] = server.reply(CHAT, messages=messages, **options)["choices"]
    [expected] = served["message"]["tool_calls"]
    reply = llm.chat(messages, **options)
    assert reply.tool_calls == (ToolCall(expected["id"], **expected["function"]),)
    assert (reply.text, reply.finish_reason) == ("", served["finish_reason"]) == ("", "tool_calls")
    pieces = [call for part in llm.stream(messages, **options) for call in part.tool_calls]
    assert {(piece.id, piece.name) for piece in pieces} == {(expected["id"], "weather")}
    assert "".join(piece.arguments for piece in pieces) == expected["function"]["arguments"]


def test_structured_output(llm):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    for reply in llm.chat("A colour?", json_schema=Answer, seed=1, n=3, max_tokens=30):
        assert json.loads(reply.text) in ({"colour": "red"}, {"colour": "blue"})
    assert json.loads(llm.chat("Well?", json_schema={"type": "boolean"}).text) in (True, False)
    assert llm.generate("Pick:", choice=["xq", "zj"]).text in ("xq", "zj")
    assert "".join(map(str, llm.stream("Code: ", regex="[0-9]{3}"))).isdecimal()
    with pytest.raises(InvalidRequestError, match="only one of regex and choice"):
        llm.generate("a", regex="a", choice=["a"])


def test_t5_targets_match_transformers():
    name, source = "google/flan-t5-small", "translate English to German: The house is small."
    targets = ["Das Haus ist klein.", "Nein", "Das Haus ist sehr groß."]
    reference = random_models.load_reference(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with LLM(name, threads=1) as t5:
        scores = t5.score(source, targets, top_logprobs=1)
        with pytest.warns(TruetokenWarning, match="no token for a part of '東京'"):
            t5.score(source, ["Haus", "東京"])
    for target, score in zip(targets, scores, strict=True):
        ids = tokenizer.encode(target, add_special_tokens=False)
        rows = random_models.reference_logprobs(reference, tokenizer.encode(source), ids)[:-1]
        assert [token.id for token in score.tokens] == ids
        logprobs = [token.logprob for token in score.tokens]
        np.testing.assert_allclose(logprobs, rows[range(len(ids)), ids], atol=1e-3, rtol=0)
        assert [token.top_logprobs[0].id for token in score.tokens] == rows.argmax(1).tolist()
        assert score.is_greedy == (rows.argmax(1).tolist() == ids)

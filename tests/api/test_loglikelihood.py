"""/v1/loglikelihood against the other routes of the same server."""

from math import fsum

import pytest
from support.serving import CHAT, COMPLETIONS, MODEL

from truetoken import LLM

pytestmark = pytest.mark.slow

ROUTE = "/v1/loglikelihood"
QUESTION = [{"role": "user", "content": "Name a colour."}]


def ids_of(server, text):
    return server.reply("/tokenize", prompt=text)["tokens"]


def without_offsets(tokens):
    """They count in the continuation as it was given."""
    return [token | {"start": None, "end": None} for token in tokens]


def test_a_greedy_reply_scores_as_chat_reported_it(server):
    body = {"messages": QUESTION, "top_logprobs": 2}
    chat = server.reply(CHAT, **body, logprobs=True, temperature=0, max_tokens=4)
    choice = chat["choices"][0]
    reply = server.reply(ROUTE, **body, continuations=[choice["message"]["content"], "Zinc é🙂"])
    greedy, other = reply["data"]
    assert [(item["index"], item["is_greedy"]) for item in reply["data"]] == [(0, True), (1, False)]
    entries = choice["logprobs"]["content"]
    assert [{key: token[key] for key in entries[0]} for token in greedy["tokens"]] == entries
    assert greedy["logprob"] == fsum(entry["logprob"] for entry in entries)
    assert bytes(b for token in other["tokens"] for b in token["bytes"]).decode() == "Zinc é🙂"
    assert other["tokens"][0]["rank"] > 1
    assert reply["model"] == server.model
    assert reply["system_fingerprint"] == chat["system_fingerprint"]
    scored = len(greedy["tokens"]) + len(other["tokens"])
    assert reply["usage"]["total_tokens"] == chat["usage"]["prompt_tokens"] + scored


def test_text_ids_and_a_trailing_space_give_one_result(server):
    context, label = ids_of(server, "The sky is"), ids_of(server, " pale blue")
    pairs = [("The sky is ", "pale blue"), (context, " pale blue"), ("The sky is", label)]
    data = server.reply(ROUTE, context="The sky is", continuations=[" pale blue"])["data"]
    assert [token["id"] for token in data[0]["tokens"]] == label
    assert "top_logprobs" not in data[0]["tokens"][0]
    for context, continuation in pairs:
        [item] = server.reply(ROUTE, context=context, continuations=[continuation])["data"]
        assert without_offsets(item["tokens"]) == without_offsets(data[0]["tokens"])
        assert item["logprob"] == data[0]["logprob"]


def test_a_continued_message_scores_like_the_rest_of_a_reply(server):
    whole = server.reply(ROUTE, messages=QUESTION, continuations=["I like green"])["data"][0]
    messages = [*QUESTION, {"role": "assistant", "content": "I like "}]
    rest = server.reply(
        ROUTE, messages=messages, continue_final_message=True, continuations=["green"]
    )
    assert without_offsets(rest["data"][0]["tokens"]) == without_offsets(whole["tokens"][-1:])


def test_truncation_keeps_the_end_of_the_context(server):
    body = {"continuations": [" blue"]}
    cut = server.reply(ROUTE, context="Look: the sky is", truncate_prompt_tokens=2, **body)
    assert cut["data"] == server.reply(ROUTE, context=" sky is", **body)["data"]


def test_a_salt_keeps_the_cache_apart(server):
    def cached(salt):
        reply = server.reply(ROUTE, context="Salt and", continuations=[" pepper"], cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    count = server.reply(COMPLETIONS, prompt="Salt and", max_tokens=1)["usage"]["prompt_tokens"]
    assert [cached("one"), cached("one"), cached("two")] == [0, count, 0]


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"context": None}, "context", "give either context"),
        ({"messages": QUESTION}, "context", "give either context"),
        ({"context": 5}, "context", "must be a text"),
        ({"context": ["a", "b"]}, "context", "not a token id"),
        ({"context": "\ud800"}, "context", "surrogate"),
        ({"context": [7] * 9000}, "context", "has 9000 tokens"),
        ({"context": [7] * 8192}, "context", "have 8193 tokens"),
        ({"continuations": None}, "continuations", "required"),
        ({"continuations": []}, "continuations", "must not be empty"),
        ({"continuations": "b"}, "continuations", "must be a list"),
        ({"continuations": 5}, "continuations", "must be a list"),
        ({"continuations": ["b", ""]}, "continuations", "continuations[1] is empty"),
        ({"continuations": ["b", None]}, "continuations", "continuations[1] must be"),
        ({"continuations": [[10**9]]}, "continuations", "not a token id"),
        ({"continuations": ["b"] * 9000}, "continuations", "the limit is"),
        ({"context": "a ", "continuations": ["b", [5]]}, "continuations", "all text or all"),
        ({"top_logprobs": 21}, "top_logprobs", "--max-logprobs"),
        ({"spans": [["b"]]}, "spans", 'needs by: "word"'),
        ({"by": "word", "spans": ["b", "c"]}, "spans", "one list for each"),
        ({"by": "word", "spans": [[[1, 9]]]}, "spans", "within the text's 2 characters"),
        ({"by": "word", "continuations": [[5]], "spans": [["b"]]}, "spans", "need a text"),
        ({"by": "word", "continuations": [5, None]}, "continuations", "continuations[0] must"),
        ({"start_token": "two words"}, "start_token", "must be one token"),
        ({"temperature": 0}, "temperature", "must be"),
        ({"within_word": True}, "within_word", "needs a masked model"),
        ({"continuations": [[7] * 9000], "window": 2}, "continuations", "9000 sequences"),
        ({"continuations": [[7] * 16000], "stride": 1}, "continuations", "would hold at least"),
        ({"stream": True}, "stream", "not supported"),
        ({"continue_final_message": True}, "continue_final_message", "needs messages"),
    ],
)
def test_bad_input_names_its_field(server, change, param, words):
    response = server.post(ROUTE, **{"context": "a", "continuations": [" b"], **change})
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == param
    assert words in error["message"]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"entropy": True, "temperature": 1.5, "start_token": "\n"},
        {"window": 4, "correct_spaces": True},
        {"context": "Look:", "spans": ["The old", [9, 12]]},
        {"start_token": False},
    ],
)
def test_words_and_tokens_are_the_library_s(server, llm, options):
    text = " The old man the 猫 boats."
    spans = {"spans": [options["spans"]]} if "spans" in options else {}
    body = {"context": "", **options, **spans}
    reply = server.reply(ROUTE, continuations=[text], by="word", **body)
    [item], expected = reply["data"], llm.score_words(text, **options)
    assert reply.get("start_token") == expected.start_token
    for by, found in (("word", item["words"]), ("token", item["tokens"])):
        for entry, row in zip(found, expected.to_rows(by), strict=True):
            del row["position"]
            assert {name: entry.get(name) for name in row} == {
                name: None if value != value else value for name, value in row.items()
            }

"""One server with a chat model, an embedder, a reranker and a classifier."""

import base64
import json
import math
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from support.serving import start_server, wait_until
from support.tiny_encoders import WIDTH, tiny_encoder
from support.tiny_model import PACED, tiny_model

from truetoken import LLM

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"
TRUNCATE, PER_DOC = "truncate_prompt_tokens", "max_tokens_per_doc"
QUERY, TEXTS = "is it blue?", ["the sky is blue.", "a lemon", "b", "a lemon"]
RERANK = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def server():
    """Each step takes 10 ms. The embedder is the default model."""
    others = map(str, (tiny_model(), tiny_encoder(1), tiny_encoder(3)))
    names = ("--served-model-name", "embedder", "chat", "reranker", "classifier")
    with start_server(tiny_encoder(), *others, *names, command=PACED) as running:
        yield running
        assert "Traceback" not in running.log(), running.log()


def scores(reply):
    return [item["score"] for item in reply["data"]]


def test_the_sdk_plain_json_and_the_library_get_the_same_bits(server):
    with LLM(tiny_encoder(), threads=1) as llm:
        expected, ids = llm.embed(TEXTS), llm.tokenize(TEXTS)
    reply = server.client.embeddings.create(model="embedder", input=TEXTS)
    assert [item.embedding for item in reply.data] == expected.tolist()
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    for given in (TEXTS[0], ids[0], ids):
        assert server.reply(EMBEDDINGS, input=given)["data"][0]["embedding"] == expected[0].tolist()
    bare = server.reply(
        EMBEDDINGS, input=ids[0][1:-1], add_special_tokens=True, encoding_format="base64"
    )
    assert base64.b64decode(bare["data"][0]["embedding"]) == expected[0].tobytes()


def test_dimensions_keep_the_first_ones_at_unit_length(server):
    whole, short = (
        np.array(server.reply(EMBEDDINGS, input="a", dimensions=count)["data"][0]["embedding"])
        for count in (WIDTH, 5)
    )
    np.testing.assert_allclose(short, whole[:5] / np.linalg.norm(whole[:5]), atol=1e-6)


def test_every_dialect_ranks_alike(server):
    scored = scores(server.reply("/score", queries=QUERY, documents=TEXTS))
    order = sorted(range(4), key=lambda index: -scored[index])
    expected = [
        {"index": i, "relevance_score": scored[i], "document": {"text": TEXTS[i]}} for i in order
    ]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert server.reply(route, **RERANK, top_n=0)["results"] == expected
    objects = [{"body": text, "id": 1} for text in TEXTS]
    cohere = {"documents": objects, "rank_fields": ["body"], "top_n": 1, "return_documents": False}
    best = {"index": order[0], "relevance_score": scored[order[0]]}
    assert server.reply("/v1/rerank", query=QUERY, **cohere)["results"] == [best]
    tei = server.reply("/rerank", query=QUERY, texts=TEXTS, return_text=True)
    assert tei == [{"index": i, "score": scored[i], "text": TEXTS[i]} for i in order]
    raw = server.reply("/rerank", query=QUERY, texts=TEXTS, raw_scores=True)
    assert [1 / (1 + math.exp(-x["score"])) for x in raw] == pytest.approx(
        [scored[i] for i in order]
    )
    assert scores(server.reply("/v1/score", text_1=[QUERY] * 4, text_2=TEXTS)) == scored


def test_each_text_of_a_pair_can_be_cut(server):
    cut = server.reply(
        "/score", data_1="ab cd", data_2="ef gh " * 99, max_tokens_per_query=2, max_tokens_per_doc=4
    )
    assert scores(cut) == scores(server.reply("/score", queries="ab", items="ef gh"))
    assert cut["usage"]["prompt_tokens"] == 9
    assert (
        server.reply("/rerank", query="a", documents=["b " * 99], truncate=True)["usage"][
            "prompt_tokens"
        ]
        == 48
    )


def test_coheres_route_cuts_long_documents_and_names_them(server):
    body = {"query": "a", "documents": ["b", "c " * 99, "d", "e " * 200_000]}
    reply, asked = (
        server.reply("/v2/rerank", **body),
        server.reply("/rerank", **body, truncate=True),
    )
    assert reply["results"] == asked["results"]
    assert reply["warnings"] == [
        "Cut to fit the model's context of 48 tokens: documents[1], documents[3]."
    ]
    assert "warnings" not in asked


def test_the_operator_can_have_long_inputs_cut_and_named(server):
    texts = ["a " * 99, "b", "c " * 99]
    with start_server(tiny_encoder(), "--auto-truncate") as cutting:
        reply = cutting.reply(EMBEDDINGS, input=texts)
        assert cutting.post(EMBEDDINGS, input=texts, truncate=False).status_code == 400
        pairs = cutting.reply("/score", text_1=texts[0], text_2=texts[1:])
    assert reply["data"] == server.reply(EMBEDDINGS, input=texts, truncate=True)["data"]
    assert reply["warnings"][0].endswith("48 tokens: input[0], input[2].")
    assert pairs["warnings"][0].endswith("48 tokens: text_1, text_2[1].")


def test_fields_of_documents_that_are_not_read_are_named(server):
    documents = [{"text": "a"}, {"text": "b", "title": "c", "id": None}, {"text": "d", "title": ""}]
    (warning,) = server.reply("/rerank", query="a", documents=documents)["warnings"]
    assert "'documents[1].title' was ignored" in warning
    best, other = server.reply("/rerank", query="a", texts=["a", "b"], rank_fields=["title"])
    assert "rank_fields was ignored" in best["warnings"][0] and "warnings" not in other


def test_a_classifier_gives_its_labels(server):
    reply = server.reply("/classify", input=TEXTS, colour=1)
    logits = server.reply("/classify", input=TEXTS, use_activation=False)
    assert "'colour'" in reply["warnings"][0]
    for index, (item, raw) in enumerate(zip(reply["data"], logits["data"], strict=True)):
        powers = np.exp(raw["probs"])
        probs, label = pytest.approx(powers / powers.sum()), "xyz"[powers.argmax()]
        assert item == {"index": index, "label": label, "probs": probs, "num_classes": 3}


def test_a_request_that_names_no_model_goes_to_the_first_that_can(server):
    for route, body, name in (
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}, "chat"),
        (EMBEDDINGS, {"input": "a"}, "embedder"),
        ("/v2/rerank", RERANK, "reranker"),
        ("/classify", {"input": "a"}, "classifier"),
    ):
        assert server.reply(route, **body)["model"] == name


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        (EMBEDDINGS, {"input": "a", "model": "chat"}, "model", "cannot make embeddings"),
        (EMBEDDINGS, {"input": "a", "model": "reranker"}, "model", "it reranks"),
        ("/classify", {"input": "a", "model": "embedder"}, "model", "cannot classify"),
        ("/rerank", RERANK | {"model": "classifier"}, "model", "classifies with 3 labels"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "model", "cannot generate"),
        (EMBEDDINGS, {"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [[9, 19]]}, "input", "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": []}, "input", "must not be empty"),
        (EMBEDDINGS, {"input": ["a", 5]}, "input", "must be texts"),
        (EMBEDDINGS, {"input": "\ud800"}, "input", "surrogate"),
        (EMBEDDINGS, {"input": "", "add_special_tokens": False}, "input", "is empty"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        (EMBEDDINGS, {"input": ["a", "a " * 47]}, "input", "input[1] makes 49 tokens"),
        (EMBEDDINGS, {"input": "a " * 900_000}, "input", "at least"),
        (EMBEDDINGS, {"input": "a", "dimensions": WIDTH + 1}, "dimensions", "from 1 to 24"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "x"}, "prompt_name", "'query' or 'document'"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ("/rerank", {"query": "a", "texts": ["a " * 47]}, "texts", "texts[0] makes 51"),
        ("/rerank", {"query": "a"}, "documents", "either documents or texts"),
        ("/rerank", {"query": "a", "documents": [{"a": 1}]}, "documents", "objects with 'text'"),
        (
            "/v2/rerank",
            {"query": "a", "texts": ["a " * 47], "truncate": False},
            "texts",
            "makes 51",
        ),
        ("/rerank", RERANK | {"rank_fields": ["text"] * 100_000}, "rank_fields", "limit is 256"),
        (EMBEDDINGS, {"input": "a", TRUNCATE: 2}, TRUNCATE, "no room for the text"),
        (EMBEDDINGS, {"input": [[0, 5, 2]], TRUNCATE: 1}, TRUNCATE, "no room for the text"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "query", TRUNCATE: 4}, TRUNCATE, "no room"),
        ("/classify", {"input": "a", TRUNCATE: 2}, TRUNCATE, "no room for the text"),
        ("/rerank", RERANK | {TRUNCATE: 4}, TRUNCATE, "no room for the text"),
        ("/rerank", RERANK | {"model": "embedder", PER_DOC: 2}, PER_DOC, "no room for the text"),
        ("/rerank", RERANK | {"top_n": -1}, "top_n", "at least 0"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1", "one text or 4"),
        ("/score", {"text_1": "a", "items": "b"}, "queries", "one of these pairs"),
        ("/score", {"queries": "a", "items": [None]}, "items", "must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(server, route, body, param, words):
    response = server.post(route, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_client_that_leaves_cancels_its_inputs(server):
    def waiting():
        return server.metrics()["vllm:num_requests_waiting"]

    before = server.metrics()["vllm:prompt_tokens_total"]
    body, address = json.dumps({"input": ["a " * 46] * 2048}), urlsplit(server.url)
    head = f"POST {EMBEDDINGS} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(waiting)
    wait_until(lambda: not waiting())
    assert server.metrics()["vllm:prompt_tokens_total"] - before < 48 * 2048


def test_a_replica_on_ray_gives_the_same_bits(server):
    with start_server(tiny_encoder(), str(tiny_encoder(1)), "--replicas", "1") as replicated:
        for route, body, field in (
            (EMBEDDINGS, {"input": TEXTS}, "data"),
            ("/v2/rerank", RERANK, "results"),
        ):
            assert replicated.reply(route, **body)[field] == server.reply(route, **body)[field]

import re

import openai
import pytest
from support.serving import CHAT, COMPLETIONS

from truetoken import __version__

pytestmark = pytest.mark.slow


def test_models(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (server.model, 8192)
    assert server.client.models.retrieve(server.model) == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_health_and_version(server):
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/version").json() == {"version": __version__}


def test_tokenize_parses_control_tokens_and_detokenize_undoes_it(server):
    reply = server.reply("/tokenize", prompt="Hello world<|im_end|>", return_token_strs=True)
    assert (reply["count"], reply["max_model_len"]) == (3, 8192)
    assert reply["token_strs"] == ["Hello", " world", "<|im_end|>"]
    assert server.reply("/detokenize", tokens=reply["tokens"]) == {
        "prompt": "Hello world<|im_end|>"
    }


def test_tokenize_is_not_bound_by_the_context(server):
    assert server.reply("/tokenize", prompt=" a" * 9000)["count"] == 9000
    assert server.reply("/tokenize", prompt="")["tokens"] == []
    assert server.reply("/detokenize", tokens=[]) == {"prompt": ""}


def test_tokenizer_routes_refuse_bad_input(server):
    assert server.post("/tokenize").status_code == 400
    assert server.post("/tokenize", prompt="a", model="other").status_code == 404
    assert server.post("/detokenize", tokens=[10**6]).json()["error"]["param"] == "tokens"


def test_tokenizer_info_has_plain_strings(server):
    info = server.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>"
    assert "add_generation_prompt" in info["chat_template"]


def test_the_description_holds_every_body(server):
    assert 'href="openapi.json"' in server.http.get("/docs").text
    response = server.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= schemas.keys()
    for route, field in ((COMPLETIONS, "prompt"), (CHAT, "messages")):
        content = response.json()["paths"][route]["post"]["requestBody"]["content"]
        schema = schemas[content["application/json"]["schema"]["$ref"].rpartition("/")[2]]
        assert schema["required"] == [field]
        assert {"temperature", "stop", "prompt_logprobs"} <= schema["properties"].keys()

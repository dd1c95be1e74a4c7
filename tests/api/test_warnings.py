"""Whatever has no effect is named in the reply."""

import pytest
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
STREAMED = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": HI, "max_tokens": 2},
    "/completions": {"prompt": "a", "max_tokens": 2},
    "/chat/completions": {"messages": HI, "max_tokens": 2},
}
WHOLE = {
    **STREAMED,
    "/v1/loglikelihood": {"context": "a", "continuations": [" b"]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/api": {"prompts": ["a"], "tokens_to_generate": 1},
}


@pytest.mark.parametrize("route", WHOLE)
def test_an_unknown_field_is_named_unless_it_is_null(server, route):
    def reply(**more):
        method = "PUT" if route == "/api" else "POST"
        return server.http.request(method, route, json=WHOLE[route] | more).json()

    assert reply(colour="red")["warnings"] == ["The unknown field 'colour' was ignored."]
    assert "warnings" not in reply(colour=None)


@pytest.mark.parametrize("route", STREAMED)
def test_a_stream_has_them_in_its_first_chunk(server, route):
    options = {"include_usage": True, "colour": 1}
    first, *rest = server.chunks(route, **STREAMED[route], temprature=0, stream_options=options)
    assert first["warnings"] == [
        "The unknown field 'temprature' was ignored. Did you mean 'temperature'?",
        "The unknown field 'stream_options.colour' was ignored.",
    ]
    assert rest and not any("warnings" in chunk for chunk in rest)


def test_their_number_and_length_are_bounded(server):
    fields = {f"{number}{'x' * 1000}": 1 for number in range(1000)}
    warnings = server.reply("/tokenize", prompt="a", **fields)["warnings"]
    assert len(warnings) == 33 and max(map(len, warnings)) < 120


def test_a_chats_field_beside_a_plain_prompt_is_named(server):
    reply = server.reply("/tokenize", prompt="a", chat_template_kwargs={"x": 1})
    assert "chat_template_kwargs" in reply["warnings"][0]


def test_llama_cpps_names_take_effect(server):
    asked = {"prompt": "ha ha ha ha", "temperature": 0}
    ours = server.reply(COMPLETIONS, **asked, max_tokens=3, repetition_penalty=9)
    theirs = server.reply(COMPLETIONS, **asked, max_tokens=-1, n_predict=3, repeat_penalty=9)
    assert "warnings" not in theirs and "ha" not in theirs["choices"][0]["text"].split()
    assert theirs["choices"] == ours["choices"]


@pytest.mark.parametrize(
    ("path", "more"), [("/tokenize", {}), ("/v1/loglikelihood", {"continuations": ["a"]})]
)
def test_routes_that_do_not_generate_name_what_a_chat_lost(server, path, more):
    messages = [{"role": "user", "content": "Hi", "images": ["x"]}]
    (warning,) = server.reply(path, messages=messages, **more)["warnings"]
    assert "'images'" in warning


def test_a_misspelled_keyword_is_named_and_an_annotation_is_not(server):
    schema = {"type": "string", "maxlength": 2, "title": "a", "examples": ["a"], "minItems": 1}
    (warning,) = server.reply(COMPLETIONS, prompt="a", max_tokens=1, guided_json=schema)["warnings"]
    assert "'maxlength'" in warning
    assert "Did you mean 'maxLength'?" in warning

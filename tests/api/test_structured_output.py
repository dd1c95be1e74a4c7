import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

DEAD_END = 'start: " red" loop\nloop: loop "a"'
ASK = [{"role": "user", "content": "Ada is 36 and has a cat. Describe her as JSON."}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "cat": {"type": "boolean"}},
    "required": ["name", "cat"],
    "additionalProperties": False,
}


def as_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


class Person(pydantic.BaseModel):
    name: str
    age: int
    pet: Pet | None


def test_the_sdk_parses_a_pydantic_model(server):
    reply = server.client.chat.completions.parse(
        model=server.model, messages=ASK, response_format=Person, temperature=0, max_tokens=60
    )
    person = reply.choices[0].message.parsed
    assert (person.name, person.age) == ("Ada", 36)


def test_hot_choices_keep_to_the_schema_streamed_or_not(server):
    body = {"prompt": "Ada:", "response_format": as_format(SCHEMA), "max_tokens": 80}
    body |= {"n": 3, "temperature": 2, "seed": 1, "logprobs": 1}
    whole, chunks = server.reply(COMPLETIONS, **body), server.chunks(COMPLETIONS, **body)
    for choice in whole["choices"]:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        values = [value for part in parts for value in part["logprobs"]["token_logprobs"]]
        assert values == choice["logprobs"]["token_logprobs"]
        assert choice["finish_cause"] == "EOS_TOKEN"


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", '{"enum": [[1, 2]]}', r"\[\s*1\s*,\s*2\s*\]"),
        ("regex", r"\d{3}-[A-Z]", r"[0-9]{3}-[A-Z]"),
        ("choice", ["Lyon", "Nice"], "Lyon|Nice"),
        ("grammar", 'start: "x=" DIGIT\nDIGIT: /[0-9]/', r"x=\d"),
        ("grammar", 'root ::= "y=" digit\ndigit ::= [0-9]', r"y=\d"),
    ],
)
def test_both_of_vllms_spellings(server, kind, value, pattern):
    for field in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        reply = server.reply(COMPLETIONS, prompt="The capital of France is", **field)
        assert re.fullmatch(pattern, reply["choices"][0]["text"])


def test_a_model_that_wants_whitespace_gets_little(server):
    spaces = [server.reply("/tokenize", prompt=text)["tokens"][0] for text in (" ", "\n", "\t")]
    body = {"prompt": "a", "max_tokens": 50, "seed": 0, "logit_bias": dict.fromkeys(spaces, 100)}

    def text(**style):
        outputs = {"json": {"type": "array", "const": [1, 2]}, **style}
        return server.reply(COMPLETIONS, **body, structured_outputs=outputs)["choices"][0]["text"]

    assert json.loads(text()) == [1, 2]
    assert max(map(len, re.findall(r"\s+", text()))) <= 9
    assert text(disable_any_whitespace=True) == "[1,2]"
    assert text(whitespace_pattern=r"\n?") == "[\n1\n,\n2\n]"


def test_llama_cpps_names(server):
    for field in ({"grammar": 'root ::= "1"'}, {"json_schema": {"const": 1}, "grammar": ""}):
        assert server.reply(COMPLETIONS, prompt="a", **field)["choices"][0]["text"].strip() == "1"


def test_a_grammar_that_fails_in_the_middle_is_the_callers_error(server):
    body = {
        "prompt": "a",
        "guided_grammar": DEAD_END,
        "max_tokens": 40,
        "temperature": 0,
    }
    whole = server.post(COMPLETIONS, **body)
    assert whole.status_code == 400
    assert "the grammar cannot go on" in whole.json()["error"]["message"]
    assert server.chunks(COMPLETIONS, **body)[-1] == whole.json()


def test_json_object_is_an_object(server):
    closer = server.reply("/tokenize", prompt="}")["tokens"][0]
    body = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 40}
    reply = server.reply(CHAT, messages=ASK, **body, logit_bias={closer: 20})
    assert isinstance(json.loads(reply["choices"][0]["message"]["content"]), dict)


CHAINED = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(15_000)}
LENIENT = {"uniqueItems": True, "x-guidance": {"lenient": True}}


@pytest.mark.parametrize(
    ("param", "value", "reason"),
    [
        ("response_format", as_format(LENIENT, strict=True), "uniqueItems"),
        ("response_format", as_format({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        ("response_format", as_format({"$ref": "#"}), "no text"),
        ("response_format", as_format({"$ref": "#/$defs/0", "$defs": CHAINED}), "too costly"),
        ("response_format", as_format({"description": "a" * 2**20}), "the limit is"),
        ("response_format", as_format([]), "JSON schema"),
        ("response_format", {"type": "json_schema"}, "needs json_schema.schema"),
        ("response_format", {"type": "yaml"}, "'yaml'"),
        ("guided_json", "{", "no valid JSON schema"),
        ("guided_regex", "(?=a)a", "look-around"),
        ("guided_regex", "\ud800", "surrogate"),
        ("guided_grammar", "nonsense", "not GBNF"),
        ("guided_choice", [], "one or more"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "exactly one"),
        ("structured_outputs", {"regex": 1}, "must be text"),
        ("structured_outputs", {"regex": "a", "whitespace_pattern": " "}, "JSON alone"),
        ("structured_outputs", {"structural_tag": "{}"}, "structural_tag"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_cannot_be_enforced_is_refused_with_its_reason(server, param, value, reason):
    response = server.post(CHAT, messages=ASK, stream=True, **{param: value})
    error = response.json()["error"]
    assert response.status_code == 400
    assert reason in error["message"]
    assert error["param"] == param or reason == "surrogate"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_tokens", 3),
        ("ignore_eos", True),
        ("bad_words", ["a"]),
        ("allowed_token_ids", [5]),
        ("guided_regex", "a"),
    ],
)
def test_options_that_contradict_a_grammar_are_named(server, name, value):
    response = server.post(CHAT, messages=ASK, response_format=as_format(SCHEMA), **{name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name)
    assert "response_format" in error["message"]


def test_a_dead_end_in_the_middle_of_a_reply_is_the_callers_error(server):
    too_hard = {"structured_outputs": {"regex": "(.*[aeiou ].{40}){3}!"}}
    body = {"prompt": "Once upon a time", "max_tokens": 40, "temperature": 0, **too_hard}
    reply = server.post(COMPLETIONS, **body)
    assert reply.status_code == 400
    assert "the grammar cannot go on" in reply.json()["error"]["message"]
    events = server.post(COMPLETIONS, **body, stream=True).text
    assert events.startswith("data:")
    assert "invalid_request_error" in events

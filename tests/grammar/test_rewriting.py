"""The rewritten schema allows nothing that the original does not, unless it says so."""

import json
import random

import pytest
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
from llguidance import LLMatcher, LLTokenizer

from truetoken.grammar.rewriting import rewrite

BYTES = LLTokenizer("byte")
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
KEYS = ["a", "b", "kind"]
ATOMS = [None, True, False, 0, 1, 1.5, -3, 2**63, -1e30, "", "a", "b", "ab", "-a", "kind"]


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def grammar_accepts(schema, value):
    source = json.dumps({"grammars": [{"json_schema": schema}]})
    matcher = LLMatcher(BYTES, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    text = list(json.dumps(value).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def tagged(tag):
    return obj(kind={"const": tag, "default": tag}, a=WHOLE)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (TEXT | {"nullable": True, "maxLength": 1}, None, "ab"),
        (TEXT | {"nullable": True, "enum": ["a"]}, None, "b"),
        (TEXT | {"nullable": False}, "a", None),
        (
            obj(a={"$ref": "#/$defs/a", "nullable": True}) | {"$defs": {"a": TEXT}},
            {"a": None},
            {"a": 1},
        ),
        ({"oneOf": [TEXT | {"nullable": True}, WHOLE]}, None, True),
        (TEXT | {"format": "path"}, "/a b", 1),
        (TEXT | {"format": "uri-reference"}, "../a?b#c", "a b"),
        (TEXT | {"uniqueItems": True, "maxLength": 2.0, "minLength": None}, "ab", "abc"),
        (TEXT | {"pattern": r"^[[a&&]{[^]$"}, "[{\n", "a"),
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 2**63),
        (WHOLE | {"maximum": 2**53 + 3}, 2**53, 2**53 + 4),
        ({"type": "number", "minimum": -3.4e38, "maximum": 1.7e308}, -12345.5, "1"),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        (
            {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
            {"a": 1},
            {"a": ""},
        ),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"b": 1}, {"ab": 1}),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [2, 1], [1, 1]),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "array", "items": [TEXT], "additionalItems": False}, ["a"], ["a", "b"]),
        (obj(a=TEXT) | {"unevaluatedProperties": False}, {"a": ""}, {"b": ""}),
        (obj(a=TEXT, b=TEXT) | {"minProperties": 1}, {"b": ""}, {}),
        (obj(a=TEXT, b=TEXT) | {"dependencies": {"a": ["b"]}}, {"b": ""}, {"a": ""}),
        (obj(a=TEXT | {"required": True}), {"a": ""}, {}),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"not": {"type": "null"}}, 1, None),
        ({"oneOf": [tagged("x"), tagged("y")]}, {"kind": "y"}, {"a": 1}),
        ({"oneOf": [{"const": n, "title": "a"} for n in range(400)]}, 399, 400),
        (
            obj(a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": ""},
            {"a": "", "b": ""},
        ),
        (
            obj("a", a={"enum": [1, 2]}, b=TEXT)
            | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
            {"a": 2},
            {"a": 1},
        ),
        ({"$schema": "urn:unknown", "$ref": "#/a%20b/c~1d", "a b": {"c/d": TEXT}}, "", 1),
        (
            {"$ref": "#name", "$defs": {"x": TEXT | {"$anchor": "name"}, "y": {"contains": {}}}},
            "",
            1,
        ),
        (obj(a={"$ref": "#"}) | {"$id": "urn:tree"}, {"a": {"a": {}}}, {"a": {"a": 1}}),
    ],
)
def test_what_generators_write_is_enforced_without_a_warning(schema, allowed, refused):
    rewritten, left_out, _ = rewrite(schema)
    assert not left_out
    assert grammar_accepts(rewritten, allowed)
    assert not grammar_accepts(rewritten, refused)


@pytest.mark.parametrize(
    ("schema", "keyword", "allowed", "refused"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "uniqueItems", ["a", "a"], [1]),
        (TEXT | {"pattern": r"^(?!-(a|\)))[a-z-]+\b$"}, "pattern", "-a", "A"),
        (TEXT | {"pattern": r"(a)\1"}, "pattern", "b", 1),
        ({"oneOf": [TEXT, TEXT | {"minLength": 1}]}, "oneOf", "a", 1),
        (TEXT | {"not": {"const": "a"}}, "not", "a", 1),
        (TEXT | {"$ref": "other.json"}, "$ref", "a", 1),
        ({"type": "array", "contains": TEXT}, "contains", [], 1),
    ],
)
def test_the_rest_is_named_and_its_neighbours_still_hold(schema, keyword, allowed, refused):
    rewritten, left_out, _ = rewrite(obj(v=schema))
    assert left_out == {keyword: "#/properties/v"}
    assert grammar_accepts(rewritten, {"v": allowed})
    assert not grammar_accepts(rewritten, {"v": refused})


def random_value(rng, depth=2):
    if not depth or (kind := rng.random()) < 0.4:
        return rng.choice(ATOMS)
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def count():
        return rng.randrange(3)

    makers = {
        "type": lambda: rng.choice(
            ["object", "object", "array", "string", "integer", ["null", "number"]]
        ),
        "enum": lambda: rng.sample(ATOMS, 3),
        "const": lambda: rng.choice(ATOMS),
        "required": keys,
        "pattern": lambda: rng.choice(["^a", "b$", "^(?!-)", r"\ba"]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {key: keys() for key in keys()},
        **dict.fromkeys(["minimum", "exclusiveMaximum"], lambda: rng.choice([1, 2**63, -1e30])),
        **dict.fromkeys(["maxLength", "minItems", "maxItems"], count),
        **dict.fromkeys(["minProperties", "maxProperties"], count),
    }
    nested = {
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {k: inner() for k in keys()}),
        **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], inner),
        **dict.fromkeys(["if", "unevaluatedProperties", "unevaluatedItems", "contains"], inner),
        "patternProperties": lambda: {"^a": inner()},
    }
    if rng.random() < 0.1:
        return rng.choice([True, False, {"$ref": "#/$defs/shared"} if depth > 0 else {}])
    makers |= nested if depth > 0 else {}
    often = ["type", "required", *(["properties", "oneOf"] if depth > 0 else ["const"])]
    names = rng.choices([*makers, *often * 5], k=rng.randint(1, 3))
    schema = {name: makers[name]() for name in names}
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


@pytest.mark.parametrize("simplifies", [False, True])
def test_whatever_the_rewritten_schema_allows_the_original_allows(simplifies):
    rng, num_allowed = random.Random(0), 0
    values = ATOMS + [random_value(rng) for _ in range(45)]
    for _ in range(1000):
        if not isinstance(schema := random_schema(rng), dict):
            continue
        schema["$defs"] = {"shared": random_schema(rng, 0)}
        rewritten, left_out, _ = rewrite(schema, simplifies=simplifies)
        assert all(f'"{keyword}"' in json.dumps(schema) for keyword in left_out), schema
        if not left_out:
            original = Draft202012Validator(schema)
            for value in filter(Draft202012Validator(rewritten).is_valid, values):
                assert original.is_valid(value), (schema, rewritten, value)
                num_allowed += 1
    assert num_allowed > 5000


@pytest.mark.parametrize("validator", [Draft4Validator, Draft7Validator])
def test_older_drafts_ignore_what_stands_beside_a_reference(validator):
    branches = [{"$ref": "#/definitions/any", "type": "string"}, WHOLE]
    schema = {"oneOf": branches, "definitions": {"any": {}}}
    assert not validator(schema).is_valid(1)
    assert rewrite(schema).left_out == {"oneOf": "#"}


def test_a_schema_that_would_grow_without_bound_is_refused():
    schema = TEXT
    for _ in range(12):
        schema = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    with pytest.raises(ValueError, match="too large"):
        rewrite(schema)

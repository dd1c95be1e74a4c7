"""Turns `oneOf` and `not`, which a grammar cannot express, into `anyOf` where that is sound.

A result may allow fewer values than the original, never more.
"""

from itertools import permutations
from typing import Any

from truetoken.grammar.references import References

SchemaNode = dict[str, Any]

JSON_TYPES = ("object", "array", "string", "number", "boolean", "null")
_MAX_STEPS = 20_000  # of all the proofs for one schema
_MAX_DEPTH = 8
_ANNOTATIONS = frozenset({"title", "description", "$comment", "default", "examples"})
_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def listed(node: SchemaNode, key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def named(node: SchemaNode, key: str) -> SchemaNode:
    value = node.get(key)
    return value if isinstance(value, dict) else {}


def required(node: SchemaNode) -> list[str]:
    return [key for key in listed(node, "required") if isinstance(key, str)]


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "number")


def values_of(node: SchemaNode) -> list[Any] | None:
    """A superset of the values that the node allows, if they are few enough to be listed."""
    null = [None] * is_nullable(node)
    if "const" in node:
        return [node["const"], *null]
    if isinstance(node.get("enum"), list):
        return listed(node, "enum") + null if null else listed(node, "enum")
    return [True, False, *null] if node.get("type") == "boolean" else None


def types_of(node: SchemaNode) -> set[str]:
    """A superset of the types that the node allows. Integers count as numbers."""
    if (values := values_of(node)) is not None:
        return set(map(type_of, values))
    names = [*(listed(node, "type") or [node.get("type")]), *["null"] * is_nullable(node)]
    names = ["number" if name == "integer" else name for name in names]
    return set(names if all(name in JSON_TYPES for name in names) else JSON_TYPES)


def is_nullable(node: SchemaNode) -> bool:
    """Whether the node has OpenAPI's `nullable`, which allows null besides its other values."""
    return node.get("nullable") is True


def identity(value: Any) -> Any:
    """A key that is equal where JSON Schema calls values equal: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return type_of(value), tuple(map(identity, value)) if isinstance(value, list) else value


class Alternatives:
    def __init__(self, references: References) -> None:
        self._follow = references.follow
        self._steps_left = _MAX_STEPS

    def exclusions(self, parent: SchemaNode) -> list[SchemaNode] | None:
        """For each branch of the `oneOf`, what it must also fit so that it fits no other.

        None if no such thing is found.
        """
        branches = list(map(self._follow, parent["oneOf"]))
        additions: list[SchemaNode] = [{} for _ in branches]
        values = [values_of(branch) for branch in branches]
        if None not in values:  # often hundreds, each with its own description
            found = [identity(value) for some in values for value in some or ()]
            return additions if len(set(found)) == len(found) else None
        for (own, addition), (other, _) in permutations(zip(branches, additions, strict=True), 2):
            narrowed = {"type": parent.get("type"), **own}
            narrowed["required"] = required(parent) + required(own)
            self._steps_left -= (len(own) + len(narrowed["required"])) // 16
            if not (
                self._are_disjoint(narrowed, other) or self._exclude(narrowed, other, addition)
            ):
                return None
        return additions

    def complement(self, schema: Any, parent: SchemaNode) -> list[SchemaNode] | None:
        """Schemas that between them allow what `parent` allows and `schema` does not."""
        if isinstance(schema, bool):
            return [] if schema else [{}]
        self._steps_left -= 1 + len(listed(parent, "enum")) // 16
        if not isinstance(schema, dict) or self._steps_left <= 0:
            return None
        options: list[SchemaNode] = []
        for key in (key for key in schema if key not in _ANNOTATIONS):
            if key == "type" and "integer" not in str(schema[key]):
                others = [name for name in JSON_TYPES if name not in types_of({key: schema[key]})]
                options += [{"type": others}] if others else []
            elif key == "required":
                options += [_object_with(name, False) for name in required(schema)]
            elif key in ("const", "enum") and (values := values_of(parent)) is not None:
                unwanted = set(map(identity, values_of({key: schema[key]}) or ()))
                rest = [value for value in values if identity(value) not in unwanted]
                options += [{"enum": rest}] if rest else []
            elif key == "properties":
                for name, inner in named(schema, key).items():
                    own = self._follow(named(parent, key).get(name))
                    if (found := self.complement(inner, own)) is None:
                        return None
                    options += [_object_with(name, each) | {"required": [name]} for each in found]
            else:
                return None
        return options

    def _exclude(self, own: SchemaNode, other: SchemaNode, addition: SchemaNode) -> bool:
        """Adds a key to demand or to forbid, by which an object of `own` cannot fit `other`."""
        types, keys = types_of(own), named(own, "properties")
        is_untyped = len(types) == len(JSON_TYPES) and (keys or required(own))
        if self._steps_left <= 0 or not (types == {"object"} or is_untyped):
            return False
        addition |= {"type": "object"} if is_untyped else {}
        if self._are_disjoint(own | {"type": "object"}, other):
            return True
        # A tag with a default value, which generators do not list as required.
        for key in filter(named(other, "properties").__contains__, keys):
            if self._are_disjoint(keys[key], other["properties"][key]):
                addition["required"] = list(dict.fromkeys([*required(addition), key]))
                return True
        for key in required(other):
            if key not in keys and key not in required(own):
                addition.setdefault("properties", {})[key] = False
                return True
        return False

    def _are_disjoint(self, first: Any, second: Any, depth: int = 0) -> bool:
        """True only if no value fits both."""
        first, second = self._follow(first), self._follow(second)
        self._steps_left -= 1 + len(listed(first, "enum") + listed(second, "enum")) // 16
        if self._steps_left <= 0 or depth > _MAX_DEPTH:
            return False
        if not (shared := types_of(first) & types_of(second)):
            return True
        if (ours := values_of(first)) is not None and (theirs := values_of(second)) is not None:
            return set(map(identity, ours)).isdisjoint(map(identity, theirs))
        for one, other in ((first, second), (second, first)):
            for key, test in (("anyOf", all), ("oneOf", all), ("allOf", any)):
                parts = listed(one, key)
                if parts and test(self._are_disjoint(part, other, depth + 1) for part in parts):
                    return True
        return shared == {"object"} and any(
            self._are_disjoint(_schema_at(first, key), _schema_at(second, key), depth + 1)
            for key in required(first) + required(second)
        )


def _schema_at(node: SchemaNode, key: str) -> Any:
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    return named(node, "properties").get(key, others)


def _object_with(key: str, schema: object) -> SchemaNode:
    return {"type": "object", "properties": {key: schema}}

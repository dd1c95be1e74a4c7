"""Fits tools to a template, so that the model sees every field of their schemas.

Most templates print a schema as JSON. Those that spell it out in a notation of their own drop what
they do not expect, such as all that lies behind a `$ref`, or fail on it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from truetoken.chat.habits import Fields, Habits
from truetoken.chat.unknown_fields import Watched, bounded, ignored
from truetoken.grammar.alternatives import SchemaNode, listed, named
from truetoken.grammar.references import References

_TOOL_KEYS = frozenset({"type", "function"})
# transformers' get_json_schema writes `return`.
_FUNCTION_KEYS = frozenset({"name", "description", "parameters", "strict", "return"})
_DEFINITIONS = ("$defs", "definitions")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_MAX_GROWTH = 4  # of a schema whose references are written out
_LABEL = re.compile("9[0-9]{6}")


def listed_tools(
    tools: list[Fields], habits: Habits, keywords: frozenset[object]
) -> tuple[list[Fields], tuple[str, ...]]:
    """The tools for the template, and warnings. `keywords` are the constants of its source."""
    fitted, warnings = [], list[str]()
    for given in tools:
        tool, dropped = _without_unknown_keys(given, habits)
        fitted.append(_fitted(tool, habits, keywords) if habits.shows_tools else tool)
        warnings += dropped
    return fitted, bounded(warnings)


def _without_unknown_keys(tool: Fields, habits: Habits) -> tuple[Fields, tuple[str, ...]]:
    """Drops and warns of a tool's unknown keys, unless the template asks for them by name."""
    function, outer, inner = tool["function"], set(_TOOL_KEYS), set(_FUNCTION_KEYS)
    if outer.issuperset(tool) and inner.issuperset(function):
        return tool, ()
    if habits.shows_tools:
        habits.listing(
            Watched(tool | {"function": Watched(_filled(tool)["function"], inner)}, outer)
        )
    warnings = ignored(tool, outer, "a tool") + ignored(function, inner, "a tool's function")
    known = {key: value for key, value in tool.items() if key in outer}
    return known | {"function": {k: v for k, v in function.items() if k in inner}}, warnings


def _fitted(tool: Fields, habits: Habits, keywords: frozenset[object]) -> Fields:
    """The tool as it is, if the template shows all of it. Otherwise in plainer keywords, with the
    schema of what is still not shown added to its description.
    """
    for candidate in (tool, _filled(tool)):
        if (lost := _lost(candidate, habits, keywords)) is not None:
            if not lost:
                return candidate
            break
    schema = _filled(tool)["function"]["parameters"]
    plain = _plain(schema)
    for parameters in (plain, _with_defaults_as_text(plain)):
        candidate = _with(_filled(tool), parameters=parameters)
        if (lost := _lost(candidate, habits, keywords)) is not None:
            return _described(candidate, schema, lost)
    candidate = _described(_with(_filled(tool), parameters=_NO_PARAMETERS), schema, {None})
    return tool if habits.listing(candidate) is None else candidate


def _with(tool: Fields, **fields: object) -> Fields:
    return tool | {"function": tool["function"] | fields}


def _filled(tool: Fields) -> Fields:
    """The tool with an empty description or parameters for missing ones, as templates need."""
    usual = {"description": "", "parameters": _NO_PARAMETERS}
    return _with(tool, **{key: tool["function"].get(key) or value for key, value in usual.items()})


def _described(tool: Fields, schema: SchemaNode, lost: set[str | None]) -> Fields:
    if not lost:
        return tool
    if None not in lost:
        part: SchemaNode = {
            "properties": {k: v for k, v in schema["properties"].items() if k in lost}
        }
        has_references = '"$ref"' in json.dumps(part)
        schema = part | {k: schema[k] for k in _DEFINITIONS if k in schema and has_references}
    note = f"More on its parameters, as JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
    return _with(tool, description=f"{tool['function']['description']} {note}".lstrip())


def _lost(tool: Fields, habits: Habits, keywords: frozenset[object]) -> set[str | None] | None:
    """The parameters of which the template drops a part; None stands for the rest of the schema.

    The result is None if the template refuses the tool.
    """
    labeller, schema = _Labeller(keywords), tool["function"].get("parameters")
    name = labeller.label(None)
    labelled = {"parameters": labeller.root(schema)} if schema else {}
    if (text := habits.listing(_with(tool, name=name, **labelled))) is None:
        return None
    shown = set(_LABEL.findall(text))
    lost = {owner for label, owner in labeller.owners.items() if label not in shown}
    return lost if name in shown else set()


class _Labeller:
    """Copies a schema with a number in the place of each name, description and list of values."""

    def __init__(self, keywords: frozenset[object]) -> None:
        self._keywords = keywords
        self.owners: dict[str, str | None] = {}  # by label, the parameter that holds it

    def label(self, owner: str | None) -> str:
        self.owners[label := f"9{len(self.owners):06}"] = owner
        return label

    def root(self, schema: SchemaNode) -> SchemaNode:
        # Generators copy the tool's description here, and templates show that instead.
        rest = {k: v for k, v in schema.items() if k not in ("properties", "description")}
        own = dict(self._property(k, v, k) for k, v in named(schema, "properties").items())
        labelled: SchemaNode = self._schema(rest, None)
        return schema | labelled | ({"properties": own} if own else {})

    def _schema(self, node: Any, owner: str | None) -> Any:
        if not isinstance(node, dict):
            return node
        copy = _mapped(node, lambda inner: self._schema(inner, owner), skipped=("properties",))
        if properties := named(node, "properties"):
            copy["properties"] = dict(self._property(k, v, owner) for k, v in properties.items())
        for key in ("anyOf", "oneOf"):
            if branches := listed(copy, key):
                pairs = zip(node[key], branches, strict=True)
                copy[key] = [self._visible(given, branch, owner) for given, branch in pairs]
        for key in _DEFINITIONS:
            if definitions := named(node, key):
                copy[key] = {
                    k: self._visible(v, copy[key][k], owner) for k, v in definitions.items()
                }
        if node.get("description"):
            copy["description"] = self.label(owner)
        if values := listed(node, "enum"):
            copy["enum"] = [self._value(values[0], owner)]
        if "const" in node:
            copy["const"] = self._value(node["const"], owner)
        return copy

    def _property(self, name: str, schema: Any, owner: str | None) -> tuple[str, Any]:
        if name in self._keywords:  # Gemma 4's template skips a property that is called `type`
            return name, self._visible(schema, self._schema(schema, owner), owner)
        return self.label(owner), self._schema(schema, owner)

    def _visible(self, given: Any, labelled: Any, owner: str | None) -> Any:
        """`labelled` if it holds a label, or else a stand-in schema that does."""
        if labelled != given or given == {"type": "null"}:
            return labelled
        return {"type": "string", "enum": [self.label(owner)]}

    def _value(self, value: object, owner: str | None) -> object:
        return self.label(owner) if isinstance(value, str) else int(self.label(owner))


def _mapped(
    node: SchemaNode, change: Callable[[Any], Any], skipped: tuple[str, ...] = ()
) -> SchemaNode:
    """A copy of the schema in which `change` has made each of its own subschemas."""

    def changed() -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            match key, value:
                case _ if key in skipped:
                    yield key, value
                case "properties" | "patternProperties" | "$defs" | "definitions", dict():
                    yield key, {name: change(inner) for name, inner in value.items()}
                case "anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", list():
                    yield key, list(map(change, value))
                case "items" | "additionalProperties", dict():
                    yield key, change(value)
                case _:
                    yield key, value

    return dict(changed())


def _plain(root: SchemaNode, growth: int = _MAX_GROWTH) -> SchemaNode:
    """The schema with its references written out, and with `nullable` for an optional value.

    A reference stays if it leads back to itself. All stay if the schema would grow too much.
    """
    references, room, has_references = References(root), growth * len(repr(root)), False
    sizes: dict[int, int] = {}

    def plain(node: Any, inside: frozenset[int]) -> Any:
        nonlocal room, has_references
        if not isinstance(node, dict):
            return node
        own = _mapped(_without(node, *_DEFINITIONS), lambda inner: plain(inner, inside))
        if isinstance(target := references.target(node), dict):
            if id(target) not in sizes and room > 0:
                sizes[id(target)] = len(repr(target))
            if id(target) in inside or room <= 0:
                has_references = True
            else:
                room -= sizes[id(target)]
                own = plain(target, inside | {id(target)}) | _without(own, "$ref")
        match own:
            case {"allOf": [dict(only)]}:
                return only | _without(own, "allOf")
            case {"anyOf": [dict(only), {"type": "null"}] | [{"type": "null"}, dict(only)]}:
                return only | _without(own, "anyOf") | {"nullable": True}
        return own

    written: SchemaNode = plain(root, frozenset({id(root)}))
    if growth and room <= 0:
        return _plain(root, 0)
    return written | {key: root[key] for key in _DEFINITIONS if key in root and has_references}


def _with_defaults_as_text(node: Any) -> Any:
    """Writes each choice's default as text, since gpt-oss's template joins it to a string."""
    if not isinstance(node, dict):
        return node
    copy = _mapped(node, _with_defaults_as_text)
    if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
        copy["default"] = json.dumps(node["default"], ensure_ascii=False)
    return copy


def _without(node: Mapping[str, Any], *keys: str) -> SchemaNode:
    return {key: value for key, value in node.items() if key not in keys}

"""Writes a schema's grammar for arguments that are not JSON: bare keys, and unescaped strings.

llguidance knows only JSON's syntax. This module lays out objects, arrays and strings itself, and
leaves numbers, and whatever a format writes as JSON, to llguidance.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from truetoken.grammar import patterns
from truetoken.grammar.alternatives import (
    SchemaNode,
    identity,
    listed,
    named,
    required,
    type_of,
    values_of,
)
from truetoken.grammar.rewriting import Rewritten
from truetoken.grammar.schemas import subschemas
from truetoken.grammar.writer import ANY_TEXT, escape, quote

_STEPS_PER_SUBSCHEMA = 200  # far more than one needs, unless alternatives multiply
_MAX_STEPS = 100_000
_MAX_CHARS = 2**22
_MAX_VALUES = 2**20  # enum values in all, counted again at each use
_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"  # of a property that the schema does not list
_DATE = (
    "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
    "|02-(0[1-9]|[12][0-9]))"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IN_URI = r"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": f"[a-z][a-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_TYPES = ("string", "number", "boolean", "null", "object", "array")


class Syntax(ABC):
    """A subclass says how one object of arguments is written. Methods return Lark expressions."""

    def __init__(self, version: Rewritten) -> None:
        self._root, self._left_out = version.schema, version.left_out
        self._lines: list[str] = []
        self._num_chars = self._num_values = 0
        self._names: dict[str, str] = {}  # by what the rule or terminal is for
        num_subschemas = 1 + len(list(subschemas(version.schema)))
        self._steps_left = min(_STEPS_PER_SUBSCHEMA * num_subschemas, _MAX_STEPS)

    @classmethod
    def write(cls, version: Rewritten) -> str:
        """The whole grammar. It is empty, and so fails to compile, if the schema has none."""
        syntax = cls(version)
        try:
            start = " | ".join(map(syntax.arguments, syntax.cases(version.schema)))
        except (TypeError, ValueError, RecursionError):
            return ""
        return "\n".join([f"start: {start}", *syntax._lines]) if start else ""

    @abstractmethod
    def arguments(self, node: SchemaNode) -> str:
        """One of the `cases` of the whole schema, with the text that closes the arguments."""

    def key(self, name: str) -> str:
        """How a property's name is written."""
        return name

    def rule(self, purpose: str, expression: Callable[[], str], prefix: str = "rule") -> str:
        """The name of the rule for `purpose`. It is defined once, so that schemas may recurse."""
        if (purpose := prefix + purpose) not in self._names:
            self._names[purpose] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {expression()}")
            self._num_chars += len(self._lines[-1])
            if self._num_chars > _MAX_CHARS:
                raise ValueError("the grammar repeats too much of the schema")
        return self._names[purpose]

    def terminal(self, expression: str) -> str:
        return self.rule(expression, lambda: expression, "TERMINAL")

    def cases(self, schema: Any) -> list[SchemaNode]:
        """The schema's alternatives. Each has one type, and no `$ref`, `allOf` or `anyOf`."""
        cases = []
        for node in self._expand(schema):
            names = listed(node, "type") or ([node["type"]] if "type" in node else _TYPES)
            for name in names:
                case = node | {"type": name}
                if "enum" in node or "const" in node:
                    self._num_values += len(listed(node, "enum"))
                    if self._num_values > _MAX_VALUES:
                        raise ValueError("the schema repeats too many values")
                    case["enum"] = self._fitting_values(case)
                    case.pop("const", None)
                cases += [case] if case.get("enum") != [] else []
        return cases

    def members(
        self,
        node: SchemaNode,
        around_key: tuple[str, str],
        value: Callable[[Any], str],
        separator: str,
    ) -> str:
        """An object's properties in the schema's order, and then any others that it allows."""
        self._leave_out(node, "patternProperties", "minProperties", "maxProperties", "enum")
        others, needed = node.get("additionalProperties", {}), dict.fromkeys(required(node))
        others = {} if "patternProperties" in node else others
        properties = named(node, "properties")
        properties = properties | {key: others for key in needed if key not in properties}
        before, after = around_key
        gap = quote(separator) if separator else ""
        first = rest = '""'  # all that may follow: at the start, and after some member
        if self.cases(others):
            key = f"({_KEY} & ~({' | '.join(map(quote, properties))}))" if properties else _KEY
            other = f"{self.terminal(f'{quote(before)} {key} {quote(after)}')} ({value(others)})"
            rest = self._plain_rule(f"({gap} {other})*")
            first = self._plain_rule(f"({other} {rest})?")
        for key, schema in reversed(properties.items()):
            if not self.cases(schema):
                if key in needed:
                    raise ValueError("no value fits a required property")
                continue
            member = f"{quote(before + self.key(key) + after)} ({value(schema)}) {rest}"
            first = self._plain_rule(member if key in needed else f"{member} | {first}")
            rest = self._plain_rule(f"{gap} {member}" + ("" if key in needed else f" | {rest}"))
        return first

    def items(self, node: SchemaNode, value: Callable[[Any], str], separator: str) -> str:
        """An array's items."""
        prefix, others = listed(node, "prefixItems"), node.get("items", {})
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        prefix = (prefix or [others])[:most]
        gap, rest = quote(separator), ""
        if self.cases(others) and (most is None or most > len(prefix)):
            count = f"{max(fewest - len(prefix), 0)},{'' if most is None else most - len(prefix)}"
            rest = f"({gap} ({value(others)})){{{count}}}"
        elif fewest > len(prefix):
            raise ValueError("no array is long enough")
        for number, schema in reversed(list(enumerate(prefix))):
            if self.cases(schema) or number < fewest:
                rest = (
                    f"({gap if number else ''} ({value(schema)}) {rest}){'?' * (number >= fewest)}"
                )
            else:
                rest = ""
        return rest

    def raw_string(self, node: SchemaNode, *ends: str) -> str:
        """For a terminal: a string without escapes, which therefore holds none of its `ends`."""
        from llguidance import regex_to_lark

        if "enum" in node:
            texts = (text for text in node["enum"] if not any(end in text for end in ends))
            return f"({' | '.join(map(quote, texts))})"
        rules = [ANY_TEXT]
        if "minLength" in node or "maxLength" in node:
            rules = [f"/(?s:.){{{node.get('minLength', 0)},{node.get('maxLength', '')}}}/"]
        if "pattern" in node:
            rules.append(f"/{regex_to_lark(patterns.whole_match(node['pattern']), 'dw')}/")
        if node.get("format") in _FORMATS:
            rules.append(f"/{_FORMATS[node['format']]}/")
        else:
            self._leave_out(node, "format")
        return f"({' & '.join(rules)} & ~/(?s:.*)({'|'.join(map(escape, ends))})(?s:.*)/)"

    def json(self, node: SchemaNode) -> str:
        """The value in JSON's own syntax, which is spaced as the templates space it."""
        schema = node | {"x-guidance": {"whitespace_flexible": False}}
        schema["x-guidance"] |= {"item_separator": ", ", "key_separator": ": "}
        if any("$ref" in inner for inner in subschemas(node)):
            schema["$defs"] = self._root["$defs"]
        text = json.dumps(schema)
        self._spend(len(text) // 100)
        return self._plain_rule(f"%json {text}")

    def python_words(self, node: SchemaNode) -> list[str]:
        """Python's names of the booleans or the null that one case allows."""
        values = {"boolean": values_of(node), "null": [None]}.get(node["type"])
        return [quote(repr(value)) for value in values or ()]

    def _plain_rule(self, expression: str) -> str:
        return self.rule(expression, lambda: expression)

    def _expand(self, schema: Any) -> list[SchemaNode]:
        self._spend(1)
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = {
            k: v for k, v in dict(schema).items() if k not in ("$ref", "allOf", "anyOf", "$defs")
        }
        factors = [self._expand(part) for part in listed(schema, "allOf")]
        if "$ref" in schema:
            factors.append(self._expand(self._root["$defs"][schema["$ref"].rpartition("/")[2]]))
        if "anyOf" in schema:
            factors.append([case for part in schema["anyOf"] for case in self._expand(part)])
        nodes = [own]
        for factor in factors:
            nodes = [self._intersect(node, other) for node in nodes for other in factor]
        return [node for node in nodes if node.get("type") != []]

    def _intersect(self, first: SchemaNode, second: SchemaNode) -> SchemaNode:
        self._spend(1 + len(named(first, "properties")) + len(named(second, "properties")))
        both = second | first
        for key in (key for key in first if key in second and first[key] != second[key]):
            ours, theirs = first[key], second[key]
            if key == "type":
                ours, theirs = (listed(node, key) or [node[key]] for node in (first, second))
                ours, theirs = ([*n, *["integer"] * ("number" in n)] for n in (ours, theirs))
                both[key] = [name for name in dict.fromkeys(ours) if name in theirs]
            elif key == "required":
                both[key] = ours + theirs
            elif key == "enum":
                self._spend((len(ours) + len(theirs)) // 100)
                shared = set(map(identity, theirs))
                both[key] = [value for value in ours if identity(value) in shared]
            elif key in ("minLength", "minItems", "minimum", "maxLength", "maxItems", "maximum"):
                both[key] = (max if key.startswith("min") else min)(ours, theirs)
            elif key in ("items", "additionalProperties"):
                both[key] = _all_of(ours, theirs)
            elif key != "properties":
                self._leave_out(first, key)
        if keys := named(first, "properties") | named(second, "properties"):
            both["properties"] = {
                key: _all_of(_property(first, key), _property(second, key)) for key in keys
            }
        return both

    def _fitting_values(self, case: SchemaNode) -> list[Any]:
        kind = "number" if case["type"] == "integer" else case["type"]
        values = [value for value in values_of(case) or () if type_of(value) == kind]
        if kind == "array":
            fewest, most = case.get("minItems", 0), case.get("maxItems", 2**31)
            values = [value for value in values if fewest <= len(value) <= most]
        elif kind == "string":
            fewest, most = case.get("minLength", 0), case.get("maxLength", 2**31)
            values = [value for value in values if fewest <= len(value) <= most]
            self._leave_out(case if values else {}, "pattern")
        return values

    def _leave_out(self, node: SchemaNode, *keywords: str) -> None:
        for keyword in filter(node.__contains__, keywords):
            self._left_out.setdefault(keyword, "#")

    def _spend(self, num_steps: int) -> None:
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise ValueError("the schema has too many alternatives")


def _all_of(first: Any, second: Any) -> Any:
    """The intersection of two schemas. It adds no needless `allOf`, so recursion is noticed."""
    if first in ({}, True, second):
        return second
    return first if second in ({}, True) else {"allOf": [first, second]}


def _property(node: SchemaNode, key: str) -> Any:
    return named(node, "properties").get(key, node.get("additionalProperties", {}))

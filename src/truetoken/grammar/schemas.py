"""A caller's JSON schema, as the schemas that llguidance is to enforce."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from truetoken.errors import InvalidRequestError
from truetoken.grammar.alternatives import SchemaNode, listed, named, required
from truetoken.grammar.rewriting import Rewritten, rewrite
from truetoken.grammar.structured import Structured

# Between two of JSON's tokens. Denied the line break that it expects, a model writes worse JSON.
_WHITESPACE = r" |\n {0,8}"
_ONLY_WHITESPACE = re.compile(r"(\\[snrt]|\\x(20|0[9aAdD])|[ \t\n\r\[\]()|?*+]|\{\d+(,\d*)?\})*")


class Schema(NamedTuple):
    """A caller's JSON schema, unchecked."""

    value: object
    style: Structured  # its whitespace, whether objects are closed, and whether it is strict
    name: str  # what an error calls it
    param: str


def versions(schema: Schema, max_chars: int) -> list[Rewritten]:
    """The schema rewritten and, unless it is strict, a simpler one in case that cannot compile."""
    value, style, _, param = schema
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        check_size(len(text), param, max_chars)
        copy = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
        copy = {} if copy is True else copy
        if not isinstance(copy, dict):
            raise InvalidRequestError(f"{param} must hold a JSON schema, which is an object", param)
        found = [rewrite(copy)]
        if not style.disable_relaxing and (simpler := rewrite(copy, simplifies=True)) != found[0]:
            found.append(simpler)
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{param} holds no valid JSON schema: {error}", param) from None
    for version in found if style.disable_additional_properties else ():
        _close_objects(version.schema)
    return found


def check_size(num_chars: int, param: str, max_chars: int) -> None:
    if num_chars > max_chars:
        message = f"{param} has {num_chars} characters; the limit is {max_chars}"
        raise InvalidRequestError(message, param)


def text_for_llguidance(schema: SchemaNode, style: Structured) -> str:
    pattern = _WHITESPACE if style.whitespace_pattern is None else style.whitespace_pattern
    settings: SchemaNode = {"whitespace_pattern": pattern.replace(r"\s", r"[ \t\n\r]")}
    if style.disable_any_whitespace or not pattern:
        settings = {"whitespace_flexible": False}
    elif not _ONLY_WHITESPACE.fullmatch(pattern):
        message = "whitespace_pattern must match nothing but spaces, tabs and line ends"
        raise InvalidRequestError(message, "whitespace_pattern")
    return json.dumps(schema | {"x-guidance": settings})


def describes_objects(schema: SchemaNode) -> bool:
    return any(node.get("type") == "object" or "properties" in node for node in subschemas(schema))


def subschemas(schema: SchemaNode) -> Iterator[SchemaNode]:
    """Yields a rewritten schema and every schema inside it."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += map(node.get, ("items", "additionalProperties"))
            for key in ("prefixItems", "anyOf", "allOf"):
                pending += listed(node, key)
            for key in ("properties", "patternProperties", "$defs"):
                pending += named(node, key).values()


def _close_objects(schema: SchemaNode) -> None:
    """Forbids other properties in each object that lists its own."""
    nodes = list(subschemas(schema))
    # Where several schemas describe one object, none of them lists all of its properties.
    if any(_num_descriptions(node) > 1 for node in nodes):
        return
    for node in nodes:
        if (
            (_lists_properties(node) or (node is schema and node.get("properties") == {}))
            and "minProperties" not in node
            and all(key in node["properties"] for key in required(node))
        ):
            node.setdefault("additionalProperties", False)


def _lists_properties(node: SchemaNode) -> bool:
    return any(value is not False for value in named(node, "properties").values())


def _num_descriptions(node: Any) -> int:
    if not isinstance(node, dict):
        return 0
    others = sum(map(_num_descriptions, listed(node, "allOf")))
    return _lists_properties(node) + ("$ref" in node) + ("anyOf" in node) + others

"""A caller's JSON schema, as the text that llguidance is to enforce."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from truetoken.errors import InvalidRequestError
from truetoken.grammar.structured import Structured

# Between two of JSON's tokens. Denied the line break that it expects, a model writes worse JSON.
_WHITESPACE = r" |\n {0,8}"
_ONLY_WHITESPACE = re.compile(r"(\\[snrt]|\\x(20|0[9aAdD])|[ \t\n\r\[\]()|?*+]|\{\d+(,\d*)?\})*")
_ONE_SUBSCHEMA = ("items", "additionalProperties")
_LISTED_SUBSCHEMAS = ("prefixItems", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ADDS_PROPERTIES = frozenset({"$ref", "anyOf", "oneOf"})


def schema_text(schema: object, style: Structured, param: str, max_chars: int) -> str:
    """`style` gives the whitespace, and says whether objects are closed to other keys."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        check_size(len(text), param, max_chars)
        copy = json.loads(text)
        copy = {} if copy is True else copy
        if not isinstance(copy, dict):
            raise InvalidRequestError(f"{param} must hold a JSON schema, which is an object", param)
        if style.disable_additional_properties:
            _close_objects(copy)
        # This also replaces a caller's own settings, one of which ignores unknown keywords.
        copy["x-guidance"] = _whitespace(style)
        return json.dumps(copy, allow_nan=False)
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} holds no valid JSON schema: {error}", param) from None


def check_size(num_chars: int, param: str, max_chars: int) -> None:
    if num_chars > max_chars:
        message = f"{param} has {num_chars} characters; the limit is {max_chars}"
        raise InvalidRequestError(message, param)


def needs_braces(schema: object) -> bool:
    """Whether the schema describes an object. It has passed `schema_text`."""
    root: Any = json.loads(schema) if isinstance(schema, str) else schema
    return isinstance(root, Mapping) and any(
        node.get("type") == "object" or "properties" in node for node in _subschemas(root)
    )


def _whitespace(style: Structured) -> dict[str, Any]:
    pattern = _WHITESPACE if style.whitespace_pattern is None else style.whitespace_pattern
    if style.disable_any_whitespace or not pattern:
        return {"whitespace_flexible": False}
    if not _ONLY_WHITESPACE.fullmatch(pattern):
        message = "whitespace_pattern must match nothing but spaces, tabs and line ends"
        raise InvalidRequestError(message, "whitespace_pattern")
    return {"whitespace_pattern": pattern.replace(r"\s", r"[ \t\n\r]")}


def _close_objects(schema: dict[str, Any]) -> None:
    """Leaves each object that lists its properties with those alone."""
    nodes = list(_subschemas(schema))
    # Where several schemas describe one object, none of them lists all of its properties.
    if any(
        len(_listed(node, "allOf")) > 1
        or ("properties" in node and not _ADDS_PROPERTIES.isdisjoint(node))
        for node in nodes
    ):
        return
    for node in nodes:
        listed = node.get("properties")
        if (
            isinstance(listed, dict)
            and (listed or node is schema)
            and "minProperties" not in node
            and all(isinstance(key, str) and key in listed for key in _listed(node, "required"))
        ):
            node.setdefault("additionalProperties", False)


def _subschemas(schema: Mapping[str, Any]) -> Iterator[Any]:
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), Mapping):
            yield node
            pending += map(node.get, _ONE_SUBSCHEMA)
            for key in _LISTED_SUBSCHEMAS:
                pending += _listed(node, key)
            for key in _NAMED_SUBSCHEMAS:
                pending += node[key].values() if isinstance(node.get(key), Mapping) else ()


def _listed(node: Mapping[str, Any], key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []

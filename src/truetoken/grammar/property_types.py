"""Which JSON types a schema lets each property of its object have."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from truetoken.grammar.alternatives import (
    JSON_TYPES,
    SchemaNode,
    is_nullable,
    listed,
    named,
    types_of,
)
from truetoken.grammar.references import References

_MAX_STEPS = 256  # for one property, since this runs on the event loop


class PropertyTypes:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = dict(schema)
        self._references = References(self._root)
        self._steps_left = 0

    @cached_property
    def names(self) -> frozenset[str]:
        """The properties that the schema lists."""
        return frozenset(named(self._references.follow(self._root), "properties"))

    def of(self, key: str) -> set[str]:
        """A superset of the types that the property may have. Integers count as numbers."""

        def in_object(node: SchemaNode) -> set[str]:
            own = named(node, "properties").get(key, node.get("additionalProperties"))
            return self._combined(own, types_of)

        self._steps_left = _MAX_STEPS
        return self._combined(self._root, in_object) or set(JSON_TYPES)

    def _combined(self, node: Any, own_types: Callable[[SchemaNode], set[str]]) -> set[str]:
        self._steps_left -= 1
        if not isinstance(node, dict) or self._steps_left < 0:
            return set() if node is False else set(JSON_TYPES)
        types = own_types(node)
        target = [self._references.target(node)] if "$ref" in node else []
        for part in (*target, *listed(node, "allOf")[:_MAX_STEPS]):
            types &= self._combined(part, own_types)
        for key in ("anyOf", "oneOf"):
            if parts := listed(node, key)[:_MAX_STEPS]:
                types &= set().union(*(self._combined(part, own_types) for part in parts))
        return types | {"null"} if is_nullable(node) else types

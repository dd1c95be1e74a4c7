"""Finds what a schema's `$ref` points at, within the same document."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_DATA = ("const", "default", "enum", "examples")  # their values are no schemas
_MAX_HOPS = 16
_MAX_ADDRESS_CHARS = 512  # each id and reference inside a schema repeats the schema's own


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def target(self, node: dict[str, Any]) -> Any:
        """The schema that the node's `$ref` names. None if it is not in this document."""
        if not isinstance(reference := node.get("$ref"), str):
            return None
        bases, named = self._index
        # Many schemas give ids to their parts, and still mean the root by `#`.
        for base in (bases.get(id(node), ""), bases[id(self._root)]):
            address, fragment = urldefrag(_join(base, reference))
            if fragment and not fragment.startswith("/"):
                found = named.get(f"{address}#{fragment}")
            else:
                found = _follow_pointer(named.get(address), unquote(fragment))
            if isinstance(found, dict | bool):
                return found
        return None

    def follow(self, node: Any) -> dict[str, Any]:
        """The end of a chain of references. It allows at least what `node` allows."""
        for _ in range(_MAX_HOPS):
            if not isinstance(node, dict):
                return {"enum": []} if node is False else {}
            if "$ref" not in node:
                return node
            node = self.target(node)
        return {}

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, Any]]:
        """Each object's base address, and the objects that have an address or an anchor."""
        bases: dict[int, str] = {}
        named: dict[str, Any] = {"": self._root}
        pending: list[tuple[Any, str]] = [(self._root, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, list):
                pending += ((item, base) for item in node)
            elif isinstance(node, dict):
                if isinstance(own := node.get("$id", node.get("id")), str):
                    base, anchor = urldefrag(_join(base, own))
                    base = base[-_MAX_ADDRESS_CHARS:]
                    named.setdefault(f"{base}#{anchor}" if anchor else base, node)
                if isinstance(node.get("$anchor"), str):
                    named.setdefault(f"{base}#{node['$anchor']}", node)
                bases[id(node)] = base
                pending += ((value, base) for key, value in node.items() if key not in _DATA)
        return bases, named


def _join(base: str, reference: str) -> str:
    # urljoin drops a base that has no path, such as a URN.
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _follow_pointer(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node

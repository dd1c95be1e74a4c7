"""Names the keys inside messages and tools that have no effect."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

_MAX_WARNINGS = 16
_MAX_NAME_CHARS = 64


def unread_keys(given: Mapping[str, Any], read: Container[str]) -> Iterator[str]:
    """The keys that are not among those `read`, cut short for a warning. Null means left out."""
    unread = (key for key, value in given.items() if key not in read and value is not None)
    return (str(key)[:_MAX_NAME_CHARS] for key in unread)


def ignored(given: Mapping[str, Any], known: Container[str], place: str) -> tuple[str, ...]:
    """A warning for each key that is not `known`, up to one more than `bounded` keeps."""
    keys = islice(unread_keys(given, known), _MAX_WARNINGS + 1)
    return tuple(f"The unknown field {key!r} in {place} was ignored." for key in keys)


def bounded(warnings: Iterable[str]) -> tuple[str, ...]:
    """Drops repeated warnings, and keeps only the first few."""
    distinct: dict[str, None] = {}
    for warning in warnings:
        distinct[warning] = None
        if len(distinct) > _MAX_WARNINGS:
            return (*islice(distinct, _MAX_WARNINGS), "More of the chat's fields were ignored.")
    return tuple(distinct)


class Watched(dict[str, Any]):
    """An object for a template, which adds to `asked` each key that the template asks for."""

    def __init__(self, fields: Mapping[str, Any], asked: set[Any]) -> None:
        super().__init__(fields)
        self._asked = asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

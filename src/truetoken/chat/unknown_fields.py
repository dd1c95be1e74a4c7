"""Names the keys inside messages and tools that have no effect."""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

_MAX_WARNINGS = 16
_MAX_NAME_CHARS = 64


def ignored(given: Mapping[str, Any], known: Collection[str], place: str) -> tuple[str, ...]:
    """A warning for each key that is not `known`, up to one more than `bounded` keeps."""
    unknown = (key for key, value in given.items() if key not in known and value is not None)
    return tuple(
        f"The unknown field {str(key)[:_MAX_NAME_CHARS]!r} in {place} was ignored."
        for key in islice(unknown, _MAX_WARNINGS + 1)
    )


def bounded(warnings: Iterable[str]) -> tuple[str, ...]:
    """Each warning once, and only the first few."""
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

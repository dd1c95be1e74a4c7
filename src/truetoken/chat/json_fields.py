"""Reads typed fields of a request's JSON. `where` is a path for errors, such as `input[2]`."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from truetoken.errors import InvalidRequestError


def text_field(item: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(text := item.get(key), str):
        raise fault(f"{where}.{key}", f"must be text, not {reprlib.repr(text)}")
    return text


def object_field(item: Mapping[str, Any], key: str, where: str) -> dict[str, Any]:
    if not isinstance(value := item.get(key), dict):
        raise fault(f"{where}.{key}", "must be an object")
    return value


def objects(value: object, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The items of a list of objects, each with its place."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise fault(where, "must be a list of objects")
    return ((item, f"{where}[{number}]") for number, item in enumerate(value))


def fault(where: str, reason: str) -> InvalidRequestError:
    """An error whose `param` is the first name in the path."""
    return InvalidRequestError(f"{where} {reason}", where.partition("[")[0].partition(".")[0])

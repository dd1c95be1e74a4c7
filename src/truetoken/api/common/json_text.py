"""Parses a JSON body in any Unicode encoding, within limits on its depth and its containers."""

import json
from itertools import accumulate
from typing import Any

import orjson

from truetoken.errors import InvalidRequestError
from truetoken.service import Limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


class InvalidJsonError(InvalidRequestError):
    """The body is no JSON object within the limits."""


def parse_json_body(content: bytes, limits: Limits) -> dict[str, Any]:
    content = _as_utf8(content)
    if not content or content.isspace():
        raise InvalidJsonError("the body is empty; send a JSON object")
    _check_structure(content, limits)
    try:
        value = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise _explain(content, error) from None
    if not isinstance(value, dict):
        raise InvalidJsonError("the body must be a JSON object")
    return value


def _as_utf8(content: bytes) -> bytes:
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeDecodeError as bad:
        message = f"the body is not valid {bad.encoding.upper()} at byte {bad.start}"
        raise InvalidJsonError(message) from None


def _check_structure(content: bytes, limits: Limits) -> None:
    """Bounds nesting and the number of containers before the parser allocates any."""
    if content.count(b"[") + content.count(b"{") <= limits.max_json_depth:
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two adjacent quotes leaves every bracket inside or outside a string, as it was.
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = bytearray()
    for outside_strings in marks.split(b'"')[::2]:
        brackets += outside_strings
    if len(brackets) > 2 * limits.max_json_containers:
        message = f"the body holds more than {limits.max_json_containers} arrays and objects"
        raise InvalidJsonError(message)
    depths = accumulate(memoryview(brackets.translate(_DEPTH_STEPS)).cast("b"))
    if max(depths, default=0) > limits.max_json_depth:
        raise InvalidJsonError(f"the body is nested more than {limits.max_json_depth} deep")


def _explain(content: bytes, error: orjson.JSONDecodeError) -> InvalidRequestError:
    """Names the field where the fault is a value that laxer writers emit, such as NaN."""
    try:
        fields = json.loads(content.decode())
    except ValueError:
        fields = None
    for key, value in fields.items() if isinstance(fields, dict) else ():
        name = ascii(key[:100])[1:-1]
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return InvalidJsonError(f"{name} holds half of a surrogate pair", name)
        except ValueError:
            return InvalidJsonError(f"{name} holds a number that is not finite", name)
    return InvalidJsonError(f"the body is not valid JSON: {error}")

"""Reads values that are written almost as JSON, and passes them on as JSON."""

import json
import re
from collections.abc import Callable

from truetoken.chat.scanner import MalformedError, Reading, Scanner, Sink, UnfinishedError

# Reads a string if one comes next, and says whether it did. It writes the quotes too.
StringReader = Callable[[Scanner, Sink], Reading[bool]]

BARE_KEY = re.compile(r"[\w$@.-]+")  # any other key needs quotes
WORDS = {"True": "true", "False": "false", "None": "null"}
_ATOM = re.compile(r"[\w.+-]*")
_JSON_ATOM = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"[": "]", "(": ")"}
_MAX_DEPTH = 128
_UNESCAPED = re.compile(r"""[^'"\\]*""")
_HEX = tuple("0123456789abcdefABCDEF")
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {**dict(zip("nrtbfav0", "\n\r\t\b\f\a\v\0", strict=True)), "\n": ""}
_ESCAPES |= {char: char for char in "'\"\\/"}


def escaped(text: str) -> str:
    """Escapes text for the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(text: Scanner, out: Sink, string: StringReader, depth: int = 0) -> Reading[None]:
    yield from text.run()
    if depth > _MAX_DEPTH:
        raise MalformedError
    if (yield from string(text, out)):
        return
    if (yield from text.accept("{")):
        yield from read_members(text, out, string, ":}", depth + 1)
    elif opener := (yield from text.accept(*_CLOSERS)):
        out("[")
        count = 0
        while (yield from _has_more(text, _CLOSERS[opener], count)):
            out(", " if count else "")
            yield from read_value(text, out, string, depth + 1)
            count += 1
        out("]")
    else:
        atom = yield from text.run(_ATOM)
        if (yield from text.at_end()):
            raise UnfinishedError
        if not _JSON_ATOM.fullmatch(atom := WORDS.get(atom, atom)):
            raise MalformedError
        out(atom)


def read_members(
    text: Scanner, out: Sink, string: StringReader, signs: str, depth: int = 0
) -> Reading[None]:
    """Reads an object after its opening bracket. `signs` follow a key, and close the object."""
    after_key, closer = signs[0], signs[1]
    bare_key = re.compile(f"[^{re.escape(signs)},<]*")
    out("{")
    count = 0
    while (yield from _has_more(text, closer, count)):
        out(", " if count else "")
        if not (yield from string(text, out)):
            key = yield from text.run(bare_key)
            out(f'"{escaped(key.rstrip())}"')
        yield from text.run()
        yield from text.expect(after_key)
        out(": ")
        yield from read_value(text, out, string, depth)
        count += 1
    out("}")


def read_python_string(text: Scanner, out: Sink) -> Reading[bool]:
    if not (quote := (yield from text.accept('"""', "'''", '"', "'"))):
        return False
    out('"')
    while True:
        yield from text.run(_UNESCAPED, lambda piece: out(escaped(piece)))
        sign = yield from text.expect(quote, "\\", '"', "'")
        if sign == quote:
            out('"')
            return True
        out((yield from _read_escape(text)) if sign == "\\" else escaped(sign))


def _read_escape(text: Scanner) -> Reading[str]:
    """Reads a Python escape as JSON. An unknown one, such as a regex's, keeps its backslash."""
    kind = yield from text.accept(*_ESCAPES, *_NUM_DIGITS)
    if kind not in _NUM_DIGITS:
        return escaped(_ESCAPES.get(kind, "\\"))
    digits = ""
    while len(digits) < _NUM_DIGITS[kind]:
        digits += yield from text.expect(*_HEX)
    if (code := int(digits, 16)) > 0x10FFFF:
        raise MalformedError
    return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else escaped(chr(code))


def python_as_json(value: str) -> str:
    """Converts a whole Python literal to JSON text. Raises MalformedError."""
    text, pieces = Scanner(), list[str]()
    text.feed(f"{value} ", is_last=True)
    next(read_value(text, pieces.append, read_python_string), None)
    if value[text.offset :].strip():
        raise MalformedError
    return "".join(pieces)


def _has_more(text: Scanner, closer: str, count: int) -> Reading[bool]:
    """Reads past a comma, the closing bracket, or both. Returns whether an item follows."""
    yield from text.run()
    if count and (yield from text.expect(",", closer)) == closer:
        return False
    yield from text.run()
    return not (yield from text.accept(closer))

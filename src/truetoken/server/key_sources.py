"""Reads API keys from a flag, the environment or a file. No message here quotes a key."""

import os
import re
from typing import NamedTuple

from truetoken.errors import LoadError
from truetoken.settings import read_text

_VARIABLES = ("TRUETOKEN_API_KEY", "VLLM_API_KEY")
_KEY = re.compile(r"[!-~]+")
_UNEXPANDED = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+|\{\{.*\}\}|%[A-Z_]+%")
# A name is logged, so it must not be a likely key. Nor is it one of those that unnamed keys get.
_NAME = re.compile(r"(?!key-\d+$|sk[-_])[\w.@-]{1,31}")
_COMMENT = re.compile(r"(?:^|\s)#.*")
# Base64 ends a key with `=`. Anywhere else, one of these marks may as well follow a name.
_SEPARATOR = re.compile(r"\s*[:=,;|]\s+|\s+[:=,;|]\s*|\s+")
_UNSPACED_SEPARATOR = re.compile(r"[:,;|]|=[^=]")
_MIN_FILE_KEY_CHARS = 16  # so that a title or a header never becomes a key


class NamedKey(NamedTuple):
    name: str | None
    secret: str


def parse_key(text: str) -> str:
    # An empty one is most likely a shell variable that was not set.
    if not _KEY.fullmatch(text):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    if _UNEXPANDED.fullmatch(text):
        raise ValueError("a key looks like a variable, and variables are not expanded here")
    return text


def keys_in_environment(*, is_exposed: bool) -> tuple[str, ...]:
    """The keys of the first variable that has any. An empty one must not open a server to all."""
    for variable in _VARIABLES:
        try:
            if keys := tuple(map(parse_key, os.environ.get(variable, "").split())):
                return keys
        except ValueError as error:
            raise LoadError(f"{variable}: {error}") from None
    if is_exposed and (empty := [variable for variable in _VARIABLES if variable in os.environ]):
        raise LoadError(f"{empty[0]} is empty; give it a key, or unset it to let anyone call")
    return ()


def read_key_file(path: str) -> list[NamedKey]:
    """Reads lines of `KEY` or `NAME KEY`, skipping blank lines and comments behind `#`."""
    keys = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if text := _COMMENT.sub("", line).strip():
                keys.append(_named_key(text))
        except ValueError as error:
            raise LoadError(f"{path}, line {number}: {error}") from None
    if not keys:
        raise LoadError(f"{path} holds no key")
    return keys


def _named_key(line: str) -> NamedKey:
    *names, key = map(_unquoted, _SEPARATOR.split(line))
    if len(names) > 1 or (not names and _UNSPACED_SEPARATOR.search(key)):
        raise ValueError("write a name, a space and the key; begin any other line with #")
    if len(parse_key(key)) < _MIN_FILE_KEY_CHARS:
        raise ValueError(
            f"a key here has at least {_MIN_FILE_KEY_CHARS} characters; begin any other line with #"
        )
    if names and not _NAME.fullmatch(names[0]):
        raise ValueError(
            "a name comes before its key, has up to 31 letters, digits or any of _.@-, "
            "and is neither key-N nor sk-..."
        )
    return NamedKey(names[0] if names else None, key)


def _unquoted(word: str) -> str:
    return word[1:-1] if word[:1] == word[-1:] and word[:1] in ('"', "'") else word

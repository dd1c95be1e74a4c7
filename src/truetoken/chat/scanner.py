"""Lets a parser read text that arrives in pieces as if it had all of it.

A parser is a generator that reads with `yield from`. A read yields while the text so far cannot
decide it, so where the text is cut never changes what a parser finds.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = " \t\r\n"  # JSON's whitespace, which is also the grammars'
_SPACES = re.compile(f"[{SPACES}]*")
_ESCAPED_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"<{}\[\]]*')


class MalformedError(Exception):
    """The text is not what the parser expects."""


class UnfinishedError(MalformedError):
    """The text ended too early."""


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._read: list[str] = []
        self._record: list[str] | None = None
        self._is_last = False
        self.offset = 0  # characters read so far

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._at, self._is_last = self._text[self._at :] + text, 0, is_last

    def drain(self) -> str:
        """Returns the text that has been read since the last `drain`."""
        text, self._read = "".join(self._read), []
        return text

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Collects all that is read meanwhile, whether or not it is drained."""
        self._record = []
        yield self._record
        self._record = None

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._is_last:
            yield
        return self._at == len(self._text)

    def peek(self, *words: str) -> Reading[str]:
        """The first of `words` that comes next, or nothing."""
        for word in words:
            while not self._is_last and self.ends_inside(word):
                yield
            if self._text.startswith(word, self._at):
                return word
        return ""

    def accept(self, *words: str) -> Reading[str]:
        return self._take(len((yield from self.peek(*words))))

    def expect(self, *words: str) -> Reading[str]:
        if word := (yield from self.accept(*words)):
            return word
        if self.ends_inside(*words):
            self._take(len(self._text))
            raise UnfinishedError
        raise MalformedError

    def run(self, characters: re.Pattern[str] = _SPACES, sink: Sink | None = None) -> Reading[str]:
        """Reads a run of one class of characters: by default, whitespace."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._take(len(match[0]) if match else 0, sink))
            if self._at < len(self._text) or self._is_last:
                return "".join(pieces)
            yield

    def until(self, *tags: str, sink: Sink | None = None, trim: str = "") -> Reading[str]:
        """Reads up to the first of `tags` and returns it, or to the end and returns nothing.

        The tag stays unread, and so do the characters of `trim` that lie directly before it.
        """
        pattern = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        while not (match := pattern.search(self._text, self._at)):
            rest = self._text[self._at :]
            if self._is_last:
                self._take(len(rest), sink)
                return ""
            held = max((_num_begun(rest, tag) for tag in tags), default=0)
            self._take(len(rest[: len(rest) - held].rstrip(trim)), sink)
            yield
        self._take(len(self._text[self._at : match.start()].rstrip(trim)), sink)
        return match[0]

    def through(self, tag: str) -> Reading[str]:
        """Reads past the next `tag`, and returns what lay before it."""
        pieces: list[str] = []
        yield from self.until(tag, sink=pieces.append)
        yield from self.expect(tag)
        return "".join(pieces)

    def json_object(self, sink: Sink) -> Reading[None]:
        """Reads up to the bracket that closes an object. Only the nesting is checked.

        Models often write a raw line break or tab in a string, and `sink` gets its escape.
        """
        sink((yield from self.expect("{")))
        depth = 1
        while depth:
            yield from self.run(_BETWEEN_STRINGS, sink)
            sink(char := (yield from self.expect(*'"{}[]')))  # `<` begins a tag, and so fails
            depth += (char in "{[") - (char in "}]")
            while char == '"':
                yield from self.run(_IN_STRING, lambda run: sink(run.translate(_ESCAPED_CONTROLS)))
                sink(end := (yield from self.expect('"', "\\")))
                if end == '"':
                    break
                yield from self.at_end()
                self._take(1, sink)

    def ends_inside(self, *words: str) -> bool:
        """Whether all that is left so far is the beginning of one of `words`."""
        num_left = len(self._text) - self._at
        return any(num_left < len(w) and w.startswith(self._text[self._at :]) for w in words)

    def _take(self, length: int, sink: Sink | None = None) -> str:
        if text := self._text[self._at : self._at + length]:
            self._at += len(text)
            self.offset += len(text)
            self._read.append(text)
            if self._record is not None:
                self._record.append(text)
            if sink:
                sink(text)
        return text


def _num_begun(text: str, tag: str) -> int:
    """How much of the end of `text` may yet grow into `tag`."""
    return next((n for n in range(len(tag) - 1, 0, -1) if text.endswith(tag[:n])), 0)

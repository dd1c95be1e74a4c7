"""Builds a grammar in llguidance's Lark dialect, out of literals, schemas and regexes."""

import json
import re
from collections.abc import Callable
from typing import Literal

from truetoken.errors import InvalidRequestError
from truetoken.grammar import schemas
from truetoken.grammar.rewriting import Rewritten
from truetoken.grammar.schemas import Schema
from truetoken.grammar.structured import Structured
from truetoken.types import Grammar, GrammarPart

ANY_TEXT = "/(?s:.*)/"
ANY_OBJECT = {"type": "object"}
STRUCTURED = "structured"  # the option that errors name
_SPACE = r"[ \t\r\n]"
_MAX_SPACES = 24  # in a row, where a model must not be able to write them for ever
SOME_SPACE = f"/{_SPACE}{{1,{_MAX_SPACES}}}/"

# Writes a rewritten schema as a whole Lark grammar, and adds to its `left_out`.
SyntaxWriter = Callable[[Rewritten], str]


class GrammarWriter:
    """Builds one grammar.

    Each method but `finish` returns a Lark expression and keeps its rules.
    """

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._num_chars = 0
        self._rules: list[str] = []
        self._parts: list[GrammarPart] = []
        self._characters: set[str] = set()
        self.may_start_with_space = False

    def literal(self, text: str) -> str:
        self._characters.update(text)
        return quote(text)

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        """Defines a rule. A lazy one is a single regex or literal, and ends at its first match."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * is_lazy}: {expression}")
        return name

    def text_through(self, tag: str) -> str:
        """Any text, up to and including the first `tag`."""
        return self.rule(f"/(?s:.*){escape(tag)}/", is_lazy=True)

    def opening(self, regex: str) -> str:
        """The start of a text. Free text that begins so counts as this, and not as free."""
        return self.rule(f"/{regex}/", is_lazy=True)

    def series(self, item: str, separator: str, *, is_single: bool) -> str:
        """One `item` or more."""
        name = self.rule(item)
        return name if is_single else f"{name} ({self.literal(separator)} {name})*"

    def answer(self, structured: Structured) -> str:
        if structured.choice is not None:
            self._count(sum(len(choice) + 1 for choice in structured.choice), STRUCTURED)
            self.may_start_with_space = any(
                choice[:1] in (" ", "\n") for choice in structured.choice
            )
            self._rules.append(f"CHOICE: {' | '.join(map(self.literal, structured.choice))}")
            return "CHOICE"
        if structured.regex is not None or structured.grammar is not None:
            self.may_start_with_space = True
            if structured.regex is not None:
                return self._add(GrammarPart("regex", structured.regex, STRUCTURED, STRUCTURED))
            return self._add(
                GrammarPart("grammar", structured.grammar or "", STRUCTURED, STRUCTURED)
            )
        schema = ANY_OBJECT if structured.json is None else structured.json
        return self.json(Schema(schema, structured, STRUCTURED, STRUCTURED))

    def json(self, schema: Schema, syntax: SyntaxWriter | None = None) -> str:
        """A value that fits the schema: as JSON, or in another syntax."""
        versions = schemas.versions(schema, self._max_chars)
        if schemas.describes_objects(versions[0].schema):
            self._characters.update("{}")
        if (
            schema.param == "tools"
            and not schema.style.disable_relaxing
            and schema.value != ANY_OBJECT
        ):
            # One tool must not fail the others, whatever is wrong with it.
            versions.append(Rewritten(dict(ANY_OBJECT), {"every keyword": "#"}))
        part = None
        for version in reversed(versions):
            kind: Literal["lark", "schema"] = "lark" if syntax else "schema"
            text = (
                syntax(version)
                if syntax
                else schemas.text_for_llguidance(version.schema, schema.style)
            )
            if not text and schema.style.disable_relaxing:
                message = f"{schema.name} cannot be enforced: nothing fits it, or it is too large"
                raise InvalidRequestError(message, schema.param)
            part = GrammarPart(
                kind, text, schema.name, schema.param, _warnings(schema, version), part
            )
        assert part is not None
        return self._add(part)

    def finish(self, start: str, param: str) -> Grammar:
        return Grammar(
            lark="\n".join([f"start: {start}", *self._rules]),
            parts=tuple(self._parts),
            characters="".join(sorted(self._characters)),
            param=param,
        )

    def _add(self, part: GrammarPart) -> str:
        self._count(len(part.text), part.param)
        self._parts.append(part)
        return f"@part{len(self._parts) - 1}"

    def _count(self, num_chars: int, param: str) -> None:
        self._num_chars += num_chars
        schemas.check_size(self._num_chars, param, self._max_chars)


def _warnings(schema: Schema, version: Rewritten) -> tuple[str, ...]:
    """A warning for each keyword that is misspelled or left out.

    Under `strict`, the latter raises.
    """
    places = [f"{key} at {at!a}" for key, at in version.left_out.items()]
    if places and schema.style.disable_relaxing:
        message = f"{schema.name} cannot be enforced: it has {places[0]}; drop that, or strict"
        raise InvalidRequestError(message, schema.param)
    name = "the schema" if schema.name == STRUCTURED else schema.name
    return (
        *(f"In {name}, {place} is not enforced." for place in places),
        *(
            f"In {name}, {key!a} at {at!a} is no keyword and was ignored. Did you mean {meant!r}?"
            for key, at, meant in version.misspelled
        ),
    )


def quote(text: str) -> str:
    """`text` as a Lark literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def spaced(*words: str) -> str:
    """One lexeme of the words, each of which may have some whitespace before it."""
    return f"/{''.join(f'{_SPACE}{{0,{_MAX_SPACES}}}{escape(word)}' for word in words)}/"


def in_any_space(*words: str) -> str:
    """A regex for the words, each behind as much whitespace as free text could have."""
    return "".join(f"{_SPACE}*{escape(word)}" for word in words)


def escape(text: str) -> str:
    """`text` as part of a regex between Lark's slashes."""
    return re.sub(r"[^\w<>]", lambda char: f"\\x{{{ord(char[0]):x}}}", text)

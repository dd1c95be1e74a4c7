"""Builds a grammar in llguidance's Lark dialect, out of literals, schemas and regexes."""

import json
import re
from typing import Literal, NamedTuple

from truetoken.grammar import schemas
from truetoken.grammar.structured import Structured
from truetoken.types import Grammar, GrammarPart

ANY_TEXT = "/(?s:.*)/"
ANY_OBJECT = {"type": "object"}
STRUCTURED = "structured"  # the option that errors name


class Schema(NamedTuple):
    """A caller's JSON schema, unchecked."""

    value: object
    style: Structured
    name: str  # what an error calls it
    param: str


class GrammarWriter:
    """Each method but `finish` returns a Lark expression, and collects what that refers to."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._num_chars = 0
        self._rules: list[str] = []
        self._parts: list[GrammarPart] = []
        self._characters: set[str] = set()
        self.may_start_with_space = False

    def literal(self, text: str) -> str:
        self._characters.update(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        """A lazy rule is one regex or literal, and ends at its first match."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * is_lazy}: {expression}")
        return name

    def text_through(self, tag: str) -> str:
        """Any text, up to and including the first `tag`."""
        return self.rule(f"/(?s:.*){escape(tag)}/", is_lazy=True)

    def series(self, item: str, separator: str, *, is_single: bool) -> str:
        """One `item` or more."""
        name = self.rule(item)
        return name if is_single else f"{name} ({self.literal(separator)} {name})*"

    def answer(self, structured: Structured) -> str:
        if structured.choice is not None:
            self._count(sum(len(choice) + 1 for choice in structured.choice), STRUCTURED)
            self.may_start_with_space = any(choice[:1] == " " for choice in structured.choice)
            self._rules.append(f"CHOICE: {' | '.join(map(self.literal, structured.choice))}")
            return "CHOICE"
        if structured.regex is not None or structured.grammar is not None:
            self.may_start_with_space = True
            if structured.regex is not None:
                return self._part("regex", structured.regex, STRUCTURED, STRUCTURED)
            return self._part("grammar", structured.grammar or "", STRUCTURED, STRUCTURED)
        schema = ANY_OBJECT if structured.json is None else structured.json
        return self.json(Schema(schema, structured, STRUCTURED, STRUCTURED))

    def json(self, schema: Schema) -> str:
        text = schemas.schema_text(schema.value, schema.style, schema.param, self._max_chars)
        if schemas.needs_braces(schema.value):
            self._characters.update("{}")
        return self._part("schema", text, schema.name, schema.param)

    def finish(self, start: str, param: str, marker_ids: frozenset[int]) -> Grammar:
        return Grammar(
            lark="\n".join([f"start: {start}", *self._rules]),
            parts=tuple(self._parts),
            characters="".join(sorted(self._characters)),
            marker_ids=marker_ids,
            param=param,
        )

    def _part(
        self, kind: Literal["schema", "regex", "grammar"], text: str, name: str, param: str
    ) -> str:
        self._count(len(text), param)
        self._parts.append(GrammarPart(kind, text, name, param))
        return f"@part{len(self._parts) - 1}"

    def _count(self, num_chars: int, param: str) -> None:
        self._num_chars += num_chars
        schemas.check_size(self._num_chars, param, self._max_chars)


def escape(text: str) -> str:
    """`text` as part of a regex between Lark's slashes."""
    return re.sub(r"[^\w<>]", lambda char: f"\\x{{{ord(char[0]):x}}}", text)

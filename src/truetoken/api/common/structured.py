"""The ways to ask for structured output: OpenAI's, vLLM's two, and llama.cpp's."""

import reprlib
from dataclasses import fields
from typing import Any

from pydantic import Field

from truetoken.api.common.body import Body
from truetoken.chat.unknown_fields import bounded, ignored
from truetoken.errors import InvalidRequestError
from truetoken.grammar.structured import FORMS, Structured

_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_GUIDED |= {"json_schema": "json", "grammar": "grammar"}  # llama.cpp's names
_KEYS = frozenset(field.name for field in fields(Structured))


class StructuredFields(Body):
    """At most one of these may ask for a form."""

    response_format: dict[str, Any] | None = Field(
        None, description="Its type is text, json_object or json_schema."
    )
    structured_outputs: dict[str, Any] | None = Field(
        None,
        description="One of json, regex, choice, grammar and json_object. For JSON, also "
        "whitespace_pattern, disable_any_whitespace, disable_additional_properties "
        "(an object that lists its properties gets no others, unless it joins "
        "several schemas) and disable_relaxing (a keyword that cannot be enforced "
        "is a 400, not a warning).",
    )
    guided_json: dict[str, Any] | str | None = Field(
        None, description="A JSON schema, or its text."
    )
    guided_regex: str | None = Field(
        None,
        description="Matches the whole output. In Rust's syntax: no lookaround or backreferences.",
    )
    guided_choice: list[Any] | None = Field(None, description="The output is one of these texts.")
    guided_grammar: str | None = Field(None, description="In Lark (start:) or GBNF (root ::=).")
    guided_whitespace_pattern: str | None = Field(
        None, description="A regex for the whitespace between JSON's tokens."
    )
    json_schema: dict[str, Any] | str | None = Field(None, description="llama.cpp's guided_json.")
    grammar: str | None = Field(None, description="llama.cpp's guided_grammar; empty is left out.")

    def structured(self) -> Structured | None:
        asked = self._asked()
        self.warnings.extend(
            w for w in _unread(self.response_format or {}) if w not in self.warnings
        )
        values: dict[str, Any] = {}
        for name, given in asked.items():
            if values.keys() & set(FORMS) and given.keys() & set(FORMS):
                message = f"{self.structured_field()} and {name} each ask for a form; give one"
                raise InvalidRequestError(message, name)
            values |= given
        return Structured(**values) if values else None

    def structured_field(self) -> str:
        """The field that errors should name."""
        return next(iter(self._asked()), "structured_outputs")

    def _asked(self) -> dict[str, dict[str, Any]]:
        """The arguments of a Structured that each given field asks for, by the field's name."""
        asked = {"response_format": _read_format(self.response_format or {})}
        for name, kind in _GUIDED.items():
            asked[name] = _without_nulls({kind: getattr(self, name)})
        if not self.grammar:
            del asked["grammar"]
        outputs = asked["structured_outputs"] = _without_nulls(self.structured_outputs or {})
        for key in sorted(outputs.keys() - _KEYS):
            message = f"structured_outputs does not support {reprlib.repr(key)}"
            raise InvalidRequestError(message, "structured_outputs", "unsupported_parameter")
        pattern = {"whitespace_pattern": self.guided_whitespace_pattern}
        asked["guided_whitespace_pattern"] = _without_nulls(pattern)
        return {name: given for name, given in asked.items() if given}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _unread(given: dict[str, Any]) -> tuple[str, ...]:
    """Warnings of the keys of a `response_format` that have no effect. Its name is only a label."""
    warnings = ignored(given, ("type", "json_schema", "schema"), "response_format")
    if isinstance(inner := given.get("json_schema"), dict):
        known = ("name", "description", "schema", "strict")
        warnings += ignored(inner, known, "response_format.json_schema")
        if inner.get("description"):
            warnings += (
                "The model does not see response_format's description; put it in a message.",
            )
    return bounded(warnings)


def _read_format(given: dict[str, Any]) -> dict[str, Any]:
    match _without_nulls(given):
        case {"type": "text"}:
            return {}
        case {"type": "json_object" | "json_schema", "schema": schema}:  # as MLC-LLM writes it
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            is_strict = given["json_schema"].get("strict") is True or None
            return {
                "json": schema,
                "disable_relaxing": is_strict,
                "disable_additional_properties": is_strict,
            }
        case {"type": "json_schema"}:
            message = "response_format of type json_schema needs json_schema.schema"
        case other if not other:
            return {}
        case other:
            kind = reprlib.repr(other.get("type"))
            message = f"response_format.type must be text, json_object or json_schema, not {kind}"
    raise InvalidRequestError(message, "response_format")

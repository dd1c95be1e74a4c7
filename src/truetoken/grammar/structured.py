"""What a caller asks of the output's form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(frozen=True, kw_only=True)
class Structured:
    """The form that the output must have. Exactly one of the FORMS is given."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema, or its text
    regex: str | None = None  # must match the whole output
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    # For JSON alone. Whitespace is otherwise a space, or a line break and up to 8 spaces.
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    disable_relaxing: bool | None = None  # what cannot be enforced is an error, not a warning

"""The library's own names for options and settings, in errors."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from truetoken.errors import field_names
from truetoken.library.arguments import CONSTRAINTS


def in_library_terms(options: Mapping[str, object] | None = None) -> AbstractContextManager[None]:
    given = (name for name in CONSTRAINTS if options and options.get(name) is not None)
    names = {"logprobs": "top_logprobs", "structured": next(given, "structured")}
    return field_names(names, flags=False)

"""Chooses the formats for a chat template: those that the operator names, or those it shows."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from truetoken.chat.format import CallFormat, ReasoningFormat, call_formats, reasoning_formats
from truetoken.errors import LoadError, plain, setting

logger = logging.getLogger(__name__)

# The variable `tools`, outside the texts of a Jinja statement.
_USES_TOOLS = re.compile(r"""\{%[^%'"]*(?<![.\w])tools\b""")

F = TypeVar("F", CallFormat, ReasoningFormat)


@dataclass(frozen=True)
class Parsers:
    """None leaves the choice to the template."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        """Raises LoadError for a name that no format has."""
        for flag, names in (
            ("tool_call_parser", {name for form in call_formats() for name in form.names}),
            ("reasoning_parser", {name for form in reasoning_formats() for name in form.names}),
        ):
            if getattr(self, flag) not in (None, *names):
                raise LoadError(
                    f"{setting(flag, getattr(self, flag))} is not known. Leave it out, and the "
                    f"chat template decides, or name one of {', '.join(sorted(names))}"
                )

    def calls(self, template: str) -> CallFormat | None:
        return _choose(call_formats(), self.tool_call_parser, template)

    def reasoning(self, template: str) -> ReasoningFormat | None:
        return _choose(reasoning_formats(), self.reasoning_parser, template)


def warn_of_unknown_calls(template: str, model: str) -> None:
    """It reads the source alone, since compiling a template would slow the start."""
    if _USES_TOOLS.search(template) and Parsers().calls(template) is None:
        advice = plain(setting("tool_call_parser"))
        logger.warning(
            "The chat template of %s has tools in an unknown format. Calls are read in Hermes' "
            "format, and others stay in the text; see %s",
            model,
            advice,
        )


def _choose(formats: Sequence[F], name: str | None, template: str) -> F | None:
    """Several formats may share a name, as Mistral's do. The template then decides among them."""
    named = [form for form in formats if name is None or name in form.names]
    return next((form for form in named if form.detect(template)), named[0] if name else None)

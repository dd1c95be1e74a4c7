"""Chooses the formats for a chat template: those that the operator names, or those it shows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import jinja2

from truetoken.chat.formats import call_formats, reasoning_formats
from truetoken.chat.formats.base import CallFormat, ReasoningFormat
from truetoken.chat.formats.hermes import HERMES
from truetoken.errors import LoadError, plain, setting

logger = logging.getLogger(__name__)

F = TypeVar("F", CallFormat, ReasoningFormat)


@dataclass(frozen=True)
class Parsers:
    """The formats that the operator named. None leaves the choice to the template."""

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

    def calls_if_used(self, template: str) -> CallFormat | None:
        """As `calls`, but a template that takes no tools says nothing about the format."""
        return self.calls(template) if self.tool_call_parser or _uses_tools(template) else None

    def log(self, template: str, model: str) -> None:
        """Logs which formats are used. The template is not compiled, so it may be broken."""
        reasoning = self.reasoning(template)
        logger.info(
            "Chat formats of %s: tool calls %s, reasoning %s",
            model,
            self.tool_call_parser or (self.calls_if_used(template) or HERMES).names[0],
            self.reasoning_parser or (reasoning.names[0] if reasoning else "none"),
        )
        if _uses_tools(template) and self.calls(template) is None:
            logger.warning(
                "The template of %s has tools in an unknown format, so Hermes' is used; see %s",
                model,
                plain(setting("tool_call_parser")),
            )


def _uses_tools(template: str) -> bool:
    """Whether the template has a `tools` variable. Lexing tells, without the cost of compiling."""
    try:
        words = [
            (k, text) for _, k, text in jinja2.Environment().lex(template) if k != "whitespace"
        ]
    except jinja2.TemplateSyntaxError:
        return False
    return any(word == ("name", "tools") and before != "." for (_, before), word in pairwise(words))


def _choose(formats: Sequence[F], name: str | None, template: str) -> F | None:
    """The format with this name that the template shows, or else the first with the name.

    Without a name, only the template decides. Several formats may share one, as Mistral's do.
    """
    named = [form for form in formats if name is None or name in form.names]
    return next((form for form in named if form.detect(template)), named[0] if name else None)

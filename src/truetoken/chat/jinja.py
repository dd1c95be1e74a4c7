"""Jinja in the dialect that transformers gives chat templates."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from truetoken.chat.messages import ParsedArguments
from truetoken.errors import InvalidRequestError, LoadError

_max_chars: ContextVar[float] = ContextVar("max_chars", default=math.inf)


class RefusedError(InvalidRequestError):
    """The template failed on its input, and may take the same chat in another form."""


@contextmanager
def limited_rendering(max_chars: int) -> Iterator[None]:
    """Caps each rendering inside the block, since a template may repeat tools in every message."""
    token = _max_chars.set(max_chars)
    try:
        yield
    finally:
        _max_chars.reset(token)


class Template:
    """One compiled template. It runs in a sandbox and cannot change its input."""

    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            tree = environment.parse(source)
            self.variables = {node.name for node in tree.find_all(nodes.Name)}
            self.constants = frozenset(node.value for node in tree.find_all(nodes.Const))
            self.roles = _compared_roles(tree)
            self.is_quadratic = _rescans_messages(tree)
            self._compiled = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, SyntaxError) as error:
            reason = _one_line(error)
            raise LoadError(
                f"The chat template is broken at line {error.lineno}: {reason}"
            ) from None
        self.source = source
        self.functions = frozenset(environment.globals)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return _joined(self._compiled.generate(variables))
        except InvalidRequestError:  # a limit, which no other form of the chat would keep
            raise
        except Exception as error:  # a template is a program, and may fail in any way on odd data
            message = f"The chat template cannot render these messages: {_one_line(error)}"
            raise RefusedError(message, "messages") from None

    def probe(self, messages: list[dict[str, Any]], **variables: object) -> str | None:
        """What the template makes of a made-up chat. None if it refuses it."""
        variables = {"bos_token": "", "eos_token": "", "tools": None} | variables
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except RefusedError:
            return None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _compared_roles(tree: nodes.Template) -> frozenset[str]:
    """The words that the template compares a role with, such as Llama's `ipython`."""
    roles: set[str] = set()
    for comparison in tree.find_all(nodes.Compare):
        words = {n.value for n in comparison.find_all(nodes.Const) if isinstance(n.value, str)}
        names = {node.attr for node in comparison.find_all(nodes.Getattr)}
        names |= {node.name for node in comparison.find_all(nodes.Name)}
        if "role" in words | names:
            roles |= words - {"role", ""}
    return frozenset(roles)


def _rescans_messages(tree: nodes.Template) -> bool:
    """Whether an inner loop's range depends on the outer loop's index, as in Gemma 4's template."""
    ranges = (loop.iter for loop in tree.find_all(nodes.For))
    return any(name.name == "loop" for each in ranges for name in each.find_all(nodes.Name))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own would sort keys and escape for HTML."""
    is_plain = not (ensure_ascii or indent or separators or sort_keys)
    if is_plain and (verbatim := ParsedArguments.text_of(value, only_verbatim=True)):
        return verbatim
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indenting multiplies a value's items by its depth.
    return _joined(encoder.iterencode(value)) if indent else encoder.encode(value)


def _joined(pieces: Iterable[str]) -> str:
    kept, size, most = [], 0, _max_chars.get()
    for piece in pieces:
        if (size := size + len(piece)) > most:
            message = f"The chat template makes more than {most} characters of these messages."
            raise InvalidRequestError(message, "messages")
        kept.append(piece)
    return "".join(kept)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return date.today().strftime(pattern)


def _one_line(error: Exception) -> str:
    return " ".join(str(getattr(error, "message", None) or error).split())

"""Jinja in the dialect that transformers gives chat templates."""

import json
from collections.abc import Mapping
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from truetoken.errors import InvalidRequestError, LoadError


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
            self.constants = {node.value for node in tree.find_all(nodes.Const)}
            self.roles = _compared_roles(tree)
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
            return self._compiled.render(variables)
        except Exception as error:  # a template is a program, and may fail in any way on odd data
            message = f"The chat template cannot render these messages: {_one_line(error)}"
            raise InvalidRequestError(message, "messages") from None

    def probe(self, messages: list[dict[str, Any]], **variables: object) -> str | None:
        """What the template makes of a made-up chat. None if it refuses it."""
        variables |= {"bos_token": "", "eos_token": "", "tools": None}
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except InvalidRequestError:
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


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return date.today().strftime(pattern)


def _one_line(error: Exception) -> str:
    return " ".join(str(getattr(error, "message", None) or error).split())

"""Writes the grammar of a whole output: the thinking, then tool calls or the answer."""

import json
from typing import Literal

from truetoken.chat.reasoning import GAP, Thinking
from truetoken.chat.reply import ReplyFormat
from truetoken.chat.tool_calls import CallFormat
from truetoken.errors import InvalidRequestError
from truetoken.service import schemas
from truetoken.service.options import Structured
from truetoken.service.tools import Tool, ToolUse
from truetoken.text.markers import CALL, END_CALL, END_THINK, RESULT, THINK
from truetoken.types import Grammar, GrammarPart

_PARAM = "structured"
_ANY_OBJECT = {"type": "object"}
_TOOL_STYLE = Structured(whitespace_pattern=" ", disable_additional_properties=True)


def write_grammar(
    structured: Structured | None,
    use: ToolUse | None,
    reply: ReplyFormat,
    *,
    drops_first_space: bool,
    max_chars: int,
) -> Grammar | None:
    """None if the output is free."""
    writer = _Writer(max_chars)
    if use and reply.calls and reply.calls.is_guided:
        body = writer.calls_or_answer(use, reply.calls.format, structured)
    elif structured:
        body = writer.answer(structured)
    else:
        return None
    start = f"{writer.thinking(reply.thinking)} ({body})"
    if drops_first_space:
        # An answer that may itself begin with a space keeps it only behind the one that is dropped.
        start = ('" " ' if writer.may_start_with_space else '" "? ') + start
    return Grammar(
        lark="\n".join([f"start: {start}", *writer.rules]),
        parts=tuple(writer.parts),
        characters="".join(sorted(writer.characters)),
        param=_PARAM if structured else "tools",
    )


class _Writer:
    """Each public method returns a Lark expression, and collects what that refers to."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._num_chars = 0
        self.rules: list[str] = []
        self.parts: list[GrammarPart] = []
        self.characters: set[str] = set()
        self.may_start_with_space = False

    def thinking(self, thinking: Thinking) -> str:
        if thinking is Thinking.OFF:
            return ""
        thought = f"{self._text_up_to('thought', END_THINK)} {self._literal(GAP)}"
        if thinking is Thinking.OPEN:
            return thought
        # Lazy, so that free text cannot claim the tag as its own beginning.
        self.rules.append(f"think[lazy]: {self._literal(THINK)}")
        return f"(think {thought})?"

    def answer(self, structured: Structured) -> str:
        if structured.choice is not None:
            self._count(sum(len(choice) + 1 for choice in structured.choice), _PARAM)
            self.may_start_with_space = any(choice[:1] == " " for choice in structured.choice)
            self.rules.append(f"CHOICE: {' | '.join(map(self._literal, structured.choice))}")
            return "CHOICE"
        if structured.regex is not None or structured.grammar is not None:
            self.may_start_with_space = True
            if structured.regex is not None:
                return self._part("regex", structured.regex, _PARAM, _PARAM)
            return self._part("grammar", structured.grammar or "", _PARAM, _PARAM)
        schema = _ANY_OBJECT if structured.json is None else structured.json
        return self._schema(schema, structured, _PARAM, _PARAM)

    def calls_or_answer(self, use: ToolUse, form: CallFormat, structured: Structured | None) -> str:
        is_hermes = form is CallFormat.HERMES
        call = " | ".join(self._call(tool, use, form) for tool in use.tools)
        first = ""
        if is_hermes:
            first, before, after = map(self._literal, (CALL, "\n", f"\n{END_CALL}"))
            call = f"{before} ({call}) {after}"
        self.rules.append(f"call: {call}")
        separator = self._literal(f"\n{CALL}" if is_hermes else "; ")
        calls = "call" if use.is_single else f"call ({separator} call)*"
        if is_hermes and not use.is_single:
            # A model that sets out to invent the result must not be steered into one more call.
            calls += f' ("\\n" {self._literal(RESULT)}?)?'
        if use.is_required:
            return f"{first} {calls}"
        if structured and not is_hermes:
            raise InvalidRequestError(
                f"{_PARAM} cannot be combined with tool_choice 'auto' on this model, whose calls "
                "are bare JSON; use 'required' or 'none'",
                _PARAM,
            )
        if structured:
            return f"{first} {calls} | {self.answer(structured)}"
        if is_hermes:
            return f"{self._text_up_to('lead', CALL)} {calls} | /(?s:.*)/"
        return rf"{calls} | /\s*([^\s{{](?s:.*))?/"

    def _call(self, tool: Tool, use: ToolUse, form: CallFormat) -> str:
        schema = _ANY_OBJECT
        if use.is_required or tool.is_strict:
            if tool.parameters.get("type", "object") != "object":
                message = f"the parameters of {tool.name!r} must have the type 'object'"
                raise InvalidRequestError(message, "tools")
            schema = {**tool.parameters, **_ANY_OBJECT}
        head = self._literal(f'{{"name": "{tool.name}", "{form.value}": ')
        arguments = self._schema(schema, _TOOL_STYLE, f"the schema of {tool.name!r}", "tools")
        return f'{head} {arguments} "}}"'

    def _schema(self, schema: object, style: Structured, name: str, param: str) -> str:
        text = schemas.schema_text(schema, style, param, self._max_chars)
        if schemas.needs_braces(schema):
            self.characters.update("{}")
        return self._part("schema", text, name, param)

    def _part(
        self, kind: Literal["schema", "regex", "grammar"], text: str, name: str, param: str
    ) -> str:
        self._count(len(text), param)
        self.parts.append(GrammarPart(kind, text, name, param))
        return f"@part{len(self.parts) - 1}"

    def _count(self, num_chars: int, param: str) -> None:
        self._num_chars += num_chars
        schemas.check_size(self._num_chars, param, self._max_chars)

    def _text_up_to(self, rule: str, tag: str) -> str:
        pattern = tag.replace("/", r"\/")
        self.rules.append(f"{rule}[lazy]: /(?s:.*){pattern}/")
        return rule

    def _literal(self, text: str) -> str:
        self.characters.update(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

"""Writes the grammar of a whole output: the reasoning, then tool calls or the answer."""

from dataclasses import replace

from truetoken.chat.reply import CallRules, ReplyFormat
from truetoken.chat.tools import Tool
from truetoken.errors import InvalidRequestError
from truetoken.grammar.schemas import Schema
from truetoken.grammar.structured import Structured
from truetoken.grammar.writer import ANY_OBJECT, ANY_TEXT, STRUCTURED, GrammarWriter, escape
from truetoken.types import Grammar, ReasoningBudget

_TOOL_STYLE = Structured(whitespace_pattern=" ", disable_additional_properties=True)


def write_grammar(
    structured: Structured | None, reply: ReplyFormat, *, drops_first_space: bool, max_chars: int
) -> Grammar | None:
    """None if the output is free."""
    writer = GrammarWriter(max_chars)
    reasoning, budget, param = reply.reasoning, None, STRUCTURED if structured else "tools"
    if reasoning and reply.max_reasoning_tokens is not None:
        opener = "" if reply.is_reasoning_open else reasoning.opener
        budget = ReasoningBudget(reply.max_reasoning_tokens, opener, reasoning.closer)
    lead = writer.literal(reasoning.answer_opener) if reasoning and reasoning.answer_opener else ""
    if reply.calls and reply.calls.is_constrained:
        start = _calls_or_answer(writer, reply.calls, structured, lead)
    elif structured:
        start = f"{lead} {writer.answer(structured)}"
    elif budget:
        start, param = ANY_TEXT, "thinking_token_budget"
    else:
        return None
    start = f"{reasoning.grammar(writer, reply.is_reasoning_open) if reasoning else ''} ({start})"
    if drops_first_space:
        # An answer that may itself begin with a space keeps it only behind the one that is dropped.
        start = ('" " ' if writer.may_start_with_space else '" "? ') + start
    grammar = writer.finish(start, param)
    return replace(grammar, budget=budget, marker_ids=reply.marker_ids, prefill=reply.prefill)


def _calls_or_answer(
    writer: GrammarWriter, rules: CallRules, structured: Structured | None, lead: str
) -> str:
    """`lead` comes before an answer, and not before a call."""
    form, use = rules.format, rules.use
    schemas = {tool.name: _schema_of(tool, use.is_required) for tool in use.tools}
    calls = writer.rule(form.grammar(writer, schemas, use.is_single))
    opened = f"{writer.literal(form.opener)} {calls}" if form.opener else calls
    if use.is_required:
        return opened
    if structured and not form.opener:
        raise InvalidRequestError(
            f"{STRUCTURED} cannot be combined with tool_choice 'auto' on this model, whose calls "
            "have no tag; use 'required' or 'none'",
            STRUCTURED,
        )
    if structured:
        return f"{opened} | {lead} {writer.answer(structured)}"
    if form.opener:
        text = f"{writer.text_through(form.opener)} {calls} | {ANY_TEXT}"
        return f"{opened} | {lead} ({text})" if lead else text
    return rf"{calls} | /\s*([^\s{escape(form.starts[0])}](?s:.*))?/"


def _schema_of(tool: Tool, is_required: bool) -> Schema:
    value: object = ANY_OBJECT
    if is_required or tool.is_strict:
        # Arguments are an object, so a schema of another type is one that nothing fits.
        kind = tool.parameters.get("type") or "object"
        is_object = kind in ("object", "dict") or (isinstance(kind, list) and "object" in kind)
        value = {**tool.parameters, **ANY_OBJECT, **({} if is_object else {"not": {}})}
        if tool.is_strict and not is_object:
            message = f"the parameters of {tool.name!r} must have the type 'object'"
            raise InvalidRequestError(message, "tools")
    style = replace(_TOOL_STYLE, disable_relaxing=tool.is_strict)
    return Schema(value, style, f"the schema of {tool.name!r}", "tools")

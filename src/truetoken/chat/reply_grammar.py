"""Writes the grammar of a whole output: the reasoning, then tool calls or the answer."""

from dataclasses import replace

from truetoken.chat.formats.base import Arguments
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.tools import Tool
from truetoken.errors import InvalidRequestError
from truetoken.grammar.schemas import Schema
from truetoken.grammar.structured import Structured
from truetoken.grammar.writer import (
    ANY_OBJECT,
    ANY_TEXT,
    SOME_SPACE,
    STRUCTURED,
    GrammarWriter,
    spaced,
)
from truetoken.types import Grammar, ReasoningBudget

_TOOL_STYLE = Structured(whitespace_pattern=" ", disable_additional_properties=True)


def write_grammar(
    structured: Structured | None, reply: ReplyFormat, *, drops_first_space: bool, max_chars: int
) -> Grammar | None:
    """The grammar that the whole output must fit, or None if the output is free."""
    writer = GrammarWriter(max_chars)
    reasoning, budget, param = reply.reasoning, None, STRUCTURED if structured else "tools"
    if reasoning and reply.max_reasoning_tokens is not None:
        opener = "" if reply.is_reasoning_open else reasoning.opener
        budget = ReasoningBudget(reply.max_reasoning_tokens, opener, reasoning.closer)
    lead = writer.literal(reasoning.answer_opener) if reasoning and reasoning.answer_opener else ""
    draft, is_text_free = None, not structured
    if (rules := reply.calls) and rules.is_constrained:
        form, use = rules.format, rules.use
        arguments = {
            tool.name: writer.json(_schema_of(tool, use.is_required), form.syntax)
            for tool in use.tools
        }
        start = _calls_or_answer(writer, rules, arguments, structured, lead)
        is_text_free &= not use.is_required
        for tag in reply.tags_in_reasoning:
            call = form.after_tags(writer, arguments, use.is_single)[form.opener]
            draft = writer.rule(f"{writer.text_through(tag)} ({call})")
    elif structured:
        start = f"{lead} {writer.answer(structured)}"
    elif budget:
        start, param = ANY_TEXT, "thinking_token_budget"
    else:
        return None
    if reasoning:
        answer = writer.rule(start)
        start = f"{reasoning.closing_grammar(writer)} {answer}"
        if rules and draft:
            # A call in the reasoning is held to its schema too, since it may end the reply.
            start = f"{draft}* {start} | {draft}{'' if rules.use.is_single else '+'} {SOME_SPACE}?"
        if not reply.is_reasoning_open:
            start = f"{reasoning.opening_grammar(writer, is_text_free)} ({start}) | {answer}"
    if drops_first_space:
        # An answer that may itself begin with a space keeps it only behind the one that is dropped.
        start = ('" " ' if writer.may_start_with_space else '" "? ') + f"({start})"
    grammar = writer.finish(start, param)
    return replace(grammar, budget=budget, marker_ids=reply.marker_ids, prefill=reply.prefill)


def _calls_or_answer(
    writer: GrammarWriter,
    rules: CallRules,
    arguments: Arguments,
    structured: Structured | None,
    lead: str,
) -> str:
    """The grammar of what follows the reasoning. `lead` precedes an answer, but not a call.

    Where the model chooses, every opening that the parser knows must lead to a call here. Any
    other would count as free text, and so escape its schema.
    """
    form, use = rules.format, rules.use
    if use.is_required:
        calls = writer.rule(form.grammar(writer, arguments, use.is_single))
        return f"{writer.literal(form.opener)} {calls}" if form.opener else calls
    if structured and not form.opener:
        raise InvalidRequestError(
            f"{STRUCTURED} cannot be combined with tool_choice 'auto' on this model, whose calls "
            "have no tag; use 'required' or 'none'",
            STRUCTURED,
        )
    bodies = form.after_tags(writer, arguments, use.is_single)
    bodies = {tag: writer.rule(body) for tag, body in bodies.items()}
    end = f"{SOME_SPACE}?"
    if bodies and form.has_parallel_calls and not use.is_single:
        again = " | ".join(f"{spaced(tag)} {body}" for tag, body in bodies.items())
        # A model that sets out to invent the result must not be steered into one more call.
        result = f" | {spaced(form.result_tags[0])}" if form.result_tags else ""
        end = writer.rule(f"({again})* ({SOME_SPACE}{result})?")
    opened = [f"{writer.literal(tag)} {body} {end}" for tag, body in bodies.items()]
    if structured:
        answer = writer.answer(structured)
    else:
        after_text = [f"{writer.text_through(tag)} {body} {end}" for tag, body in bodies.items()]
        answer = " | ".join([*after_text, ANY_TEXT])
        opened = opened if lead else []
    if lead or not structured:
        opened += [f"{call} {end}" for call in form.untagged(writer, arguments, use.is_single)]
    return " | ".join([*opened, f"{lead} ({answer})"])


def _schema_of(tool: Tool, is_required: bool) -> Schema:
    value: object = ANY_OBJECT
    if is_required or tool.is_strict:
        # Arguments are an object, so a schema of another type is one that nothing fits.
        kind = tool.parameters.get("type") or "object"
        is_object = kind in ("object", "dict") or (isinstance(kind, list) and "object" in kind)
        keywords = {key: item for key, item in tool.parameters.items() if key != "nullable"}
        value = {**keywords, **ANY_OBJECT, **({} if is_object else {"not": {}})}
        if tool.is_strict and not is_object:
            message = f"the parameters of {tool.name!r} must have the type 'object'"
            raise InvalidRequestError(message, "tools")
    style = replace(_TOOL_STYLE, disable_relaxing=tool.is_strict)
    return Schema(value, style, f"the schema of {tool.name!r}", "tools")

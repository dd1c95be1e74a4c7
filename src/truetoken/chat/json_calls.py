"""What the formats share that write a call as `{"name": ..., "arguments": ...}`."""

import json
import re
from collections.abc import Mapping

from truetoken.chat.messages import ToolCall
from truetoken.chat.reply import CallCollector
from truetoken.chat.scanner import MalformedError, Reading, Scanner, UnfinishedError
from truetoken.grammar.schemas import Schema
from truetoken.grammar.writer import GrammarWriter

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_KEYS = frozenset({"name", "arguments", "parameters", "type", "id"})


def grammar(writer: GrammarWriter, tools: Mapping[str, Schema], key: str = "arguments") -> str:
    """One call."""
    heads = (writer.literal(f'{{"name": "{name}", "{key}": ') for name in tools)
    schemas = map(writer.json, tools.values())
    return " | ".join(f'{head} {schema} "}}"' for head, schema in zip(heads, schemas, strict=True))


def list_grammar(writer: GrammarWriter, tools: Mapping[str, Schema], is_single: bool) -> str:
    return f'"[" {writer.series(grammar(writer, tools), ", ", is_single=is_single)} "]"'


def write(call: ToolCall, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.text}}}'


def parse(text: Scanner, calls: CallCollector) -> Reading[None]:
    """One call, or a list of them."""
    yield from text.run()
    is_list = yield from text.accept("[")
    while True:
        yield from text.run()
        yield from (_parse_constrained if calls.is_constrained else _parse_free)(text, calls)
        if not is_list:
            return
        yield from text.run()
        if (yield from text.expect(",", "]")) == "]":
            text.drain()
            return


def parse_arguments(text: Scanner, calls: CallCollector, name: str) -> Reading[None]:
    """A call whose name has been read, and whose arguments come next."""
    calls.open(name)
    yield from text.run()
    yield from text.json_object(calls.add)
    calls.close()


def _parse_constrained(text: Scanner, calls: CallCollector) -> Reading[None]:
    """The grammar puts the name first, so the arguments can be passed on as they come."""
    head = [(yield from text.expect("{"))]
    if not (yield from text.until("{", sink=head.append)):
        raise UnfinishedError
    if not (match := _HEAD.match("".join(head) + "{")):
        raise MalformedError
    yield from parse_arguments(text, calls, match[1])
    yield from text.expect("}")
    text.drain()


def _parse_free(text: Scanner, calls: CallCollector) -> Reading[None]:
    pieces: list[str] = []
    try:
        yield from text.json_object(pieces.append)
        call = json.loads("".join(pieces))
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except UnfinishedError:
        if match := _HEAD.match("".join(pieces)):
            calls.open(match[1])
            calls.add(match.string[match.end() :])
        raise
    except (ValueError, RecursionError):
        raise MalformedError from None
    if not _KEYS.issuperset(call) or {"arguments", "parameters"}.issubset(call):
        raise MalformedError
    calls.open(call.get("name"))
    calls.add_json(arguments)
    calls.close()

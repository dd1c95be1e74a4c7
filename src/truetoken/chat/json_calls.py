"""What the formats share that write a call as `{"name": ..., "arguments": ...}`."""

import json
import re

from truetoken.chat.calls import CallCollector, CallStyle
from truetoken.chat.formats.base import Arguments
from truetoken.chat.messages import MessageToolCall
from truetoken.chat.scanner import MalformedError, Reading, Scanner, UnfinishedError
from truetoken.chat.tools import NAME_CHARACTERS
from truetoken.grammar.writer import GrammarWriter, in_any_space, spaced

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_ARGUMENTS_FIRST = re.compile(r'\{\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_KEYS = frozenset({"name", "arguments", "parameters", "type", "id"})
_TYPE = ('"type"', ":", '"function"', ",")  # Llama 3 often writes this before the name
_NAME = ('"name"', ":")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


def grammar(writer: GrammarWriter, arguments: Arguments, key: str = "arguments") -> str:
    """The grammar of one call, spaced as the templates space it."""
    heads = (writer.literal(f'{{"name": "{name}", "{key}": ') for name in arguments)
    return " | ".join(
        f'{h} {value} "}}"' for h, value in zip(heads, arguments.values(), strict=True)
    )


def list_grammar(writer: GrammarWriter, arguments: Arguments, is_single: bool) -> str:
    return f'"[" {writer.series(grammar(writer, arguments), ", ", is_single=is_single)} "]"'


class AnySpelling:
    """Writes the grammar of calls as the parser takes them: spaced freely, and in either order."""

    def __init__(
        self, writer: GrammarWriter, arguments: Arguments, is_single: bool, key: str = "arguments"
    ) -> None:
        self._writer, self._key = writer, f'"{key}"'
        # A lexeme with whitespace is costly, so all tools share those.
        end, named = spaced("}"), spaced(*_NAME, '"')
        middle = writer.rule(" | ".join(spaced(",", each, ":", "") for each in _ARGUMENT_KEYS))
        self._after_name = {n: writer.rule(f"{middle} {v} {end}") for n, v in arguments.items()}
        names = {name: writer.literal(f'{name}"') for name in arguments}
        first = " | ".join(f"{names[name]} {rest}" for name, rest in self._after_name.items())
        last = " | ".join(f"{v} {spaced(',')} {named} {names[n]}" for n, v in arguments.items())
        self._after_key = writer.rule(f"{spaced(':', '')} ({last}) {end}")
        self.call = writer.rule(
            f"{spaced('{')} ({spaced(*_TYPE)}? {named} ({first})"
            f" | {spaced(self._key)} {self._after_key})"
        )
        more = "" if is_single else f"({spaced(',')} {self.call})*"
        self._list_end = writer.rule(f"{more} {spaced(']')}")
        self.call_or_list = writer.rule(f"{self.call} | {spaced('[')} {self.call} {self._list_end}")

    def untagged_call(self) -> str:
        """The grammar of a call at the start of a reply that may also be free text."""
        return self._untagged("")

    def untagged_list(self) -> str:
        return f"{self._untagged(in_any_space('['))} {self._list_end}"

    def untagged_after(self, word: str) -> str:
        """The grammar of a call, or of a list of calls, after `word`.

        The two share their lexemes, of which a grammar with many tools has few to spare.
        """
        before = f"{in_any_space(word)}({in_any_space('[')})?"
        return f"{self._untagged(before)} {self._list_end}?"

    def _untagged(self, before: str) -> str:
        writer, start = self._writer, before + in_any_space("{")
        head = f"{start}({in_any_space(*_TYPE)})?"
        calls = []
        for name, rest in self._after_name.items():
            named = in_any_space(*_NAME, f'"{name}"')
            calls.append(f"{writer.opening(head + named)} {rest}")
        calls.append(f"{writer.opening(start + in_any_space(self._key))} {self._after_key}")
        return writer.rule(" | ".join(calls))


def write(call: MessageToolCall, key: str = "arguments") -> str:
    members = [f'"name": {json.dumps(call.name, ensure_ascii=False)}', f'"{key}": {call.text}']
    return f"{{{', '.join(members[::-1] if CallStyle.of(call.id).is_name_last else members)}}}"


def parse(text: Scanner, calls: CallCollector, key: str = "arguments") -> Reading[None]:
    """Reads one call, or a list of them."""
    yield from text.run()
    is_list = yield from text.accept("[")
    while True:
        yield from text.run()
        if calls.is_constrained:
            yield from _parse_constrained(text, calls, key)
        else:
            yield from _parse_free(text, calls)
            if (yield from text.accept("}")):  # one too many
                text.drain()
        if not is_list:
            return
        if (yield from _word(text, ",", "]")) == "]":
            text.drain()
            return


def parse_arguments(text: Scanner, calls: CallCollector, name: str) -> Reading[None]:
    """Reads the arguments of a call whose name has been read."""
    calls.open(name)
    yield from text.run()
    yield from text.json_object(calls.add)
    calls.close()


def _word(text: Scanner, *words: str) -> Reading[str]:
    yield from text.run()
    return (yield from text.expect(*words))


def _parse_constrained(text: Scanner, calls: CallCollector, key: str) -> Reading[None]:
    """Reads what `AnySpelling` writes. Arguments that follow the name are passed on as they come.

    Free text may begin in the same way, so this fails at the first word that differs.
    """
    yield from text.expect("{")
    first = yield from _word(text, '"name"', _TYPE[0], f'"{key}"')
    pieces: list[str] = []
    if first == _TYPE[0]:
        for word in (*_TYPE[1:], '"name"'):
            yield from _word(text, word)
    elif first != '"name"':
        calls.is_meant_as_call = True
        yield from _word(text, ":")
        yield from text.run()
        yield from text.json_object(pieces.append)
        yield from _word(text, ",")
        yield from _word(text, '"name"')
    yield from _word(text, ":")
    yield from _word(text, '"')
    name = yield from text.run(NAME_CHARACTERS)
    yield from text.expect('"')
    calls.open(name, is_name_last=bool(pieces))
    calls.add("".join(pieces))
    if not pieces:
        for words in ((",",), _ARGUMENT_KEYS, (":",)):
            yield from _word(text, *words)
        yield from text.run()
        yield from text.json_object(calls.add)
    calls.close()
    yield from _word(text, "}")
    text.drain()


def _parse_free(text: Scanner, calls: CallCollector) -> Reading[None]:
    pieces: list[str] = []
    try:
        yield from text.json_object(pieces.append)
        call = json.loads(written := "".join(pieces))
        if not _KEYS.issuperset(call) or {"arguments", "parameters"}.issubset(call):
            raise MalformedError
        arguments = _arguments_text(written, call.get("arguments", call.get("parameters", {})))
    except UnfinishedError:
        if match := _HEAD.match("".join(pieces)):
            calls.open(match[1])
            calls.add(match.string[match.end() :])
        raise
    except (ValueError, RecursionError):
        raise MalformedError from None
    calls.open(call.get("name"), is_name_last=bool(_ARGUMENTS_FIRST.match(written)))
    calls.add(arguments)
    calls.close()


def _arguments_text(call: str, arguments: object) -> str:
    """The model's own text of the arguments, if they come first or follow the name."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    elif head := _HEAD.match(call) or _ARGUMENTS_FIRST.match(call):
        value, end = json.JSONDecoder().raw_decode(call, head.end())
        if value == arguments:
            return call[head.end() : end]
    return json.dumps(arguments, ensure_ascii=False)

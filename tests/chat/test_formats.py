"""Every format, through the service. The replies here are written as each family's models do."""

import asyncio
import json
import random
from functools import cache
from itertools import pairwise

import jsonschema
import pytest
from support.parrot import Parrot

from truetoken.chat.formats import call_formats, reasoning_formats
from truetoken.chat.parsers import Parsers
from truetoken.chat.parts import TextPart, join_parts
from truetoken.chat.reply import ReplyReader
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, LoadError
from truetoken.service import Chat, Message, MessageToolCall, Options, Service, Structured
from truetoken.types import Finish

CODE = "    if a < b:\n\t\tprint(\"é\\n\", '}')\n"
ARGUMENTS = {"code": CODE, "count": 2, "flag": True, "options": {"tags": ["1", "b"]}, "zip": "01"}
RUN = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "flag": {"type": "boolean"},
        "options": {"$ref": "#/$defs/options"},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2}$"}, {"type": "null"}]},
    },
    "required": ["code", "count"],
    "$defs": {
        "options": {
            "type": "object",
            "properties": {
                "inner": {"$ref": "#/$defs/options"},
                "tags": {"type": "array", "items": {"enum": ["1", "b", 3]}, "maxItems": 2},
            },
        }
    },
}
ODD = {
    "properties": {
        "a:b c": {"type": "string", "minLength": 1, "maxLength": 2},
        "day": {"type": "string", "format": "date", "pattern": "-01-|-03-"},
        "either": {"type": ["string", "integer"], "minimum": 10, "maxLength": 1},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
        "set": {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True, "minItems": 1},
    },
    "required": ["a:b c", "either", "set"],
}
SCHEMAS = {"run": RUN, "odd": ODD, "stop": {"properties": {}}}
TOOLS = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]

AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
LISTED = f'[{{"name": "run", "arguments": {AS_JSON}}}, {{"name": "stop", "arguments": {{}}}}]'
PYTHON = (
    f"run({', '.join(f'{k}={json.dumps(v, ensure_ascii=False)}' for k, v in ARGUMENTS.items())})"
)
Q = '<|"|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# By family: the tags of its template, its reasoning, and its calls.
FAMILIES = {
    "hermes": (
        "<tool_call> <think>",
        "<think>\nHm.\n</think>\n",
        f'<tool_call>\n{{"name": "run", "arguments": {AS_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "stop", "arguments": {}}\n</tool_call>',
    ),
    "llama3": (
        "'ipython'",
        "",
        f'{{"name": "run", "parameters": {AS_JSON}}}; {{"name": "stop", "parameters": {{}}}}',
    ),
    "qwen_xml": (
        "<tool_call> <function= <parameter= </think>",
        "<think>\nHm.\n</think>\n\n",
        f"<tool_call>\n<function=run>\n<parameter=code>\n{CODE}\n</parameter>\n"
        "<parameter=count>\n2\n</parameter>\n<parameter=flag>\nTrue\n</parameter>\n"
        '<parameter=options>\n{"tags": ["1", "b"]}\n</parameter>\n'
        "<parameter=zip>\n01\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=stop>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "<|tool_call> <tool_call|> <channel|>",
        "<|channel>thought\nHm.\n<channel|>",
        f"<|tool_call>call:run{{code:{Q}{CODE}{Q},count:2,flag:true,options:{{tags:[{Q}1{Q},{Q}b{Q}]}}"
        f",zip:{Q}01{Q}}}<tool_call|><|tool_call>call:stop{{}}<tool_call|>",
    ),
    "lfm": (
        "<|tool_call_start|> </think>",
        "<think>Hm.</think>",
        f"<|tool_call_start|>[{PYTHON.replace('true', 'True')}, stop()]<|tool_call_end|>",
    ),
    "olmo3": (
        "<functions> <function_calls>",
        "",
        f"<function_calls>{PYTHON}\nstop()</function_calls>",
    ),
    "granite": (
        "<|start_of_role|> <|tool_call|> Here is my thought process: Here is my response:",
        "Here is my thought process:\nHm.\n\nHere is my response:\n\n",
        f"<|tool_call|>{LISTED}",
    ),
    "mistral": (
        "[TOOL_CALLS] [ARGS] [THINK]",
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]run[ARGS]{AS_JSON}[TOOL_CALLS]stop[ARGS]{{}}",
    ),
    "mistral_list": ("[TOOL_CALLS]", "", f"[TOOL_CALLS] {LISTED}"),
    "harmony": (
        "<|start|> <|channel|> <|message|>",
        ANALYSIS,
        f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{AS_JSON}",
    ),
}
FINAL = {"harmony": "<|channel|>final<|message|>"}
BODY = "{% if tools %}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
HELLO = [Message(role="user", content="Hello")]
each_family = pytest.mark.parametrize("family", FAMILIES)


@cache
def served(family, **settings):
    parrot = Parrot()
    config = ServiceConfig(
        chat_template=f"{{# {FAMILIES.get(family, [''])[0]} #}}{BODY}", **settings
    )
    return parrot, Service(parrot.card, parrot.tokenizer, parrot, config)


def ask(family, script="", options=None, settings=None, **chat):
    """The whole choices. Each is checked against the same text, read in pieces."""
    parrot, service = served(family, **settings or {})
    parrot.script = script

    async def run():
        given = Options(**{"seed": 0, "max_tokens": 900} | (options or {}))
        call = await service.start([Chat(**{"messages": HELLO} | chat)], given)
        assert not call.prepared.warnings
        return await call.whole()

    choices = asyncio.run(run())
    for choice in choices:
        parts = read(
            choice.prompt.reply_format, choice.text, range(len(choice.text)), choice.finish
        )
        assert [(type(p), p.text) for p in parts] == [(type(p), p.text) for p in choice.parts]
    return choices if options and "n" in options else choices[0]


def read(form, text, cuts, finish):
    reader = ReplyReader(form, str)
    pieces = [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]
    parts = [part for piece in pieces for part in reader.push(piece, (), None)]
    return join_parts([*parts, *reader.push("", (), finish)])


def calls_of(choice):
    return [(call.name, json.loads(call.text)) for call in choice.tool_calls]


def expected_calls(family):
    return [("run", ARGUMENTS), ("stop", {})][: 1 if family == "harmony" else 2]


def test_every_format_is_detected_from_one_of_these_templates():
    sources = [signs for signs, *_ in FAMILIES.values()]
    found = {Parsers().calls(source) for source in sources}
    assert [form.names[0] for form in call_formats() if form not in found] == ["pythonic"]
    assert {Parsers().reasoning(source) for source in sources} == {None, *reasoning_formats()}


@each_family
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_reasoning_and_calls_come_back_with_their_indented_code(family, mode):
    _, reasoning, calls = FAMILIES[family]
    choice = ask(family, reasoning + calls, tools=TOOLS, tool_choice=mode)
    assert choice.text == reasoning + calls
    assert (choice.reasoning, choice.content) == ("Hm." if reasoning else "", "")
    assert (calls_of(choice), choice.finish_reason) == (expected_calls(family), "tool_calls")
    assert bool(choice.reasoning_tokens) == bool(reasoning)


@pytest.mark.slow
@each_family
def test_a_required_call_fits_its_schema_whatever_the_model_wants(family):
    lead = FAMILIES[family][1] + "?"
    body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    choices = ask(family, lead, {"n": 16, "max_tokens": 400}, **body)
    whole = [choice for choice in choices if choice.finish is Finish.EOS_TOKEN]
    calls = [call for choice in whole for call in calls_of(choice)]
    assert {name for name, _ in calls} == SCHEMAS.keys()
    assert {(choice.content, choice.finish_reason) for choice in whole} == {("", "tool_calls")}
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@each_family
def test_an_answer_is_free_beside_strict_tools_or_held_to_a_form(family):
    lead = FAMILIES[family][1] + FINAL.get(family, "")
    strict = [{"function": {"name": "stop", "strict": True}}]
    assert ask(family, f"{lead}a <b> [c]", tools=strict).content == "a <b> [c]"
    assert ask(family, f"{lead}b", {"structured": Structured(choice=["a"])}).content == "a"


@each_family
def test_a_cut_reply_keeps_the_start_of_its_arguments_and_no_tag(family):
    _, reasoning, calls = FAMILIES[family]
    whole = ask(family, reasoning + calls, tools=TOOLS, tool_choice="required")
    for end in range(len(reasoning) + calls.index("run"), len(whole.text), 3):
        parts = read(whole.prompt.reply_format, whole.text[:end], (), Finish.MAX_TOKENS)
        assert not any(isinstance(part, TextPart) for part in parts)
        if "code" in whole.text[: max(end - 16, 0)]:
            assert parts[bool(reasoning)].text.startswith('{"code"')


@each_family
def test_damaged_calls_read_the_same_in_any_pieces_and_lose_no_text(family):
    _, reasoning, calls = FAMILIES[family]
    form, rng = ask(family, tools=TOOLS).prompt.reply_format, random.Random(0)
    for _ in range(150):
        start, end = sorted(rng.sample(range(len(calls) + 1), 2))
        text = calls[:start] + rng.choice(["", " ", calls[start // 2 : start], calls[end:]])
        finish = rng.choice([Finish.EOS_TOKEN, Finish.MAX_TOKENS])
        parts = read(form, reasoning + text, (), finish)
        cuts = sorted(rng.choices(range(len(reasoning + text) + 1), k=30))
        assert read(form, reasoning + text, cuts, finish) == parts
        answer = parts[bool(reasoning) :]
        if all(isinstance(part, TextPart) for part in answer) and family != "harmony":
            assert "".join(part.text for part in answer) == text
        elif finish is Finish.EOS_TOKEN:
            assert all(
                isinstance(p, TextPart) or isinstance(json.loads(p.text), dict) for p in answer
            )


@each_family
def test_a_template_that_shows_no_calls_gets_them_in_the_models_own_format(family):
    calls = tuple(
        MessageToolCall(name=name, arguments=value) for name, value in expected_calls(family)
    )
    history = [
        *HELLO,
        Message(role="assistant", tool_calls=calls),
        Message(role="tool", content="7"),
    ]
    ask(family, messages=history, tools=TOOLS)
    written, result = served(family)[0].prompt.partition("assistant: ")[2].rsplit(";", 2)[:2]
    assert result == "tool: 7"
    assert calls_of(ask(family, written, tools=TOOLS)) == expected_calls(family)


@pytest.mark.parametrize(
    ("family", "text", "content", "arguments"),
    [
        ("hermes", '```json\n{"name": "run", "arguments": {"a": 1}}\n```', "", {"a": 1}),
        ("hermes", '{"name": "run", "arguments": {}}', "", {}),
        ("granite", '[{"name": "run", "arguments": {}}]', "", {}),
        ("mistral", "So.[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{}", "So.", {}),
        (
            "lfm",
            '[run(a=\'it\\\'s\\d\', b=(None, -1.5e3,), c={\'k\': """\n "x\\x41"""})]',
            "",
            {"a": "it's\\d", "b": [None, -1500], "c": {"k": '\n "xA'}},
        ),
        (
            "qwen_xml",
            "So.\n\n<tool_call><function=run><parameter=code>12</parameter> b</parameter>"
            "<parameter=zip>null</parameter><parameter=count>two</parameter>"
            "<parameter=options>{'a': None}</parameter></function>",
            "So.",
            {"code": "12</parameter> b", "zip": None, "count": "two", "options": {"a": None}},
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.run"
            "<|channel|>commentary json<|message|>{}",
            "So.",
            {},
        ),
    ],
)
def test_other_ways_in_which_models_write_a_call(family, text, content, arguments):
    choice = ask(family, text, tools=TOOLS)
    assert (choice.content, calls_of(choice)) == (content, [("run", arguments)])


@pytest.mark.parametrize(
    "family", [name for name, (_, reasoning, _) in FAMILIES.items() if reasoning]
)
def test_a_budget_ends_the_reasoning_between_characters(family):
    opening = FAMILIES[family][1].partition("Hm.")[0]
    budget = len(served(family)[0].tokenizer.encode(opening)) + 4
    assert ask(family, opening + "abc🦊def", thinking_token_budget=budget).reasoning == "abc🦊"
    answer = FAMILIES[family][1] + FINAL.get(family, "") + "a long answer"
    assert ask(family, answer, thinking_token_budget=budget + 30).content == "a long answer"


def test_the_operator_can_name_the_formats():
    settings = {"tool_call_parser": "pythonic", "reasoning_parser": "mistral"}
    choice = ask("hermes", f"[THINK]Hm.[/THINK][{PYTHON}]", settings=settings, tools=TOOLS)
    assert (choice.reasoning, calls_of(choice)) == ("Hm.", [("run", ARGUMENTS)])
    choice = ask("hermes", "[?", settings=settings, tools=TOOLS[2:], tool_choice="required")
    assert calls_of(choice)[0] == ("stop", {})
    with pytest.raises(LoadError, match=r"--tool-call-parser klingon .* qwen3_xml"):
        served("hermes", tool_call_parser="klingon")


def test_the_start_up_log_names_the_formats(caplog):
    caplog.set_level("INFO")
    served.__wrapped__("qwen_xml")
    served.__wrapped__("olmo3", tool_call_parser="lfm2")
    assert [message for message in caplog.messages if "formats" in message] == [
        "Chat formats of parrot: tool calls qwen3_xml, reasoning qwen3",
        "Chat formats of parrot: tool calls lfm2, reasoning none",
    ]


def test_tools_in_an_unknown_format_draw_a_warning_at_start_up(caplog):
    served.__wrapped__("hermes")
    served.__wrapped__("unknown", tool_call_parser="granite")
    assert "unknown format" not in caplog.text
    served.__wrapped__("unknown")
    assert "unknown format" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hermes", "qwen_xml", "gemma4", "lfm"])
def test_a_tool_that_cannot_be_compiled_does_not_fail_the_others(family):
    _, service = served(family)
    hard = [
        {"properties": {"a": {"type": "string", "pattern": "("}}, "required": ["a"]},
        {"properties": {"a": {"enum": []}}, "required": ["a"]},
        {"type": "array"},
    ]

    def prepare(strict):
        tools = [{"name": f"f{n}", "parameters": s, "strict": strict} for n, s in enumerate(hard)]
        tools = [*TOOLS, *({"function": tool} for tool in tools[: 1 if strict else 3])]
        chat = Chat(messages=HELLO, tools=tools, tool_choice="required")
        return asyncio.run(service.prepare([chat], Options()))

    first, second, third = prepare(False).warnings
    assert "'f0', pattern at" in first
    assert "'f1', every keyword" in second
    assert "'f2'" in third
    with pytest.raises(InvalidRequestError, match="'f0' cannot be enforced"):
        prepare(True)

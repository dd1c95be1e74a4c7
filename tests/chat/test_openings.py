"""Properties that tie each format's parser to its grammar."""

import json
import random

import jsonschema
import pytest
from chat.test_formats import ANALYSIS, FAMILIES, FINAL, TOOLS, Q, ask, calls_of, served

from truetoken.service import MessageToolCall

pytestmark = pytest.mark.slow

BELL = {"type": "object", "properties": {"bell": {"enum": ["north"]}}, "required": ["bell"]}
PLAIN = [{"function": {"name": name, "parameters": BELL}} for name in ("ring", "ring2")]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in PLAIN]
# Each puts a grammar on the reply, and leaves the choice of a call to the model.
HELD = [{"tools": STRICT}, {"tools": STRICT, "parallel_tool_calls": False}]

# In a spelling, `~` stands for any whitespace, and `^` for any text before a tag.
ARGUMENTS = '{"bell": "north"}'
OBJECTS = [
    f'{{~"name"~:~"ring"~,~"KEY"~:~{ARGUMENTS}~}}',
    f'{{~"type"~:~"function"~,~"name"~:~"ring",~"parameters":~{ARGUMENTS}}}',
    f'{{~"KEY"~:~{ARGUMENTS}~,~"name"~:~"ring"~}}',
]
JSON = [text.replace("KEY", "arguments") for text in OBJECTS]
LISTS = [f"[~{text}~]" for text in JSON]
LLAMAS = [text.replace("KEY", "parameters") for text in OBJECTS]
XML = "<function=ring>\n<parameter=bell>\nnorth\n</parameter>\n</function>"
PYTHON = 'ring(bell="north")'
MISTRALS = [
    f"^[TOOL_CALLS]~{text}"
    for text in (
        *JSON,
        *LISTS,
        f"ring[ARGS]{ARGUMENTS}",
        f"ring[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
    )
]
REMARK = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
HEADERS = [
    f"{header}{kind}<|message|>{ARGUMENTS}"
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for header in (f"{channel} to=functions.ring", f" to=functions.ring{channel}")
    for kind in ("", " json", " code", " <|constrain|>json", "<|constrain|>json")
]
SPELLINGS = {
    "hermes": [
        *(f"^<tool_call>~{text}~</tool_call>~" for text in JSON + LISTS),
        *(f"~```json~{text}~```" for text in JSON + LISTS),
        *(f"~{text}~" for text in JSON),
    ],
    "llama3": [*(f"~{text}" for text in LLAMAS), *(f"^<|python_tag|>~{text}" for text in LLAMAS)],
    "granite": [
        f"{tag}~{text}{end}"
        for tag, end in (("^<|tool_call|>", ""), ("^<tool_call>", "~</tool_call>"), ("", ""))
        for text in JSON + LISTS
    ]
    + [f"^<tool_call>~{LISTS[0]}"],
    "qwen_xml": [f"^<tool_call>~{XML}~</tool_call>", f"^{XML}~</tool_call>", f"^{XML}~"],
    "gemma4": [f"^<|tool_call>~call:ring{{bell:{Q}north{Q}}}~<tool_call|>"],
    "lfm": [
        f"^<|tool_call_start|>~[~{PYTHON}~]~<|tool_call_end|>",
        f"^<|tool_call_start|>~{PYTHON}<|tool_call_end|>",
        f"~[~{PYTHON}~]",
    ],
    "olmo3": [f"^<function_calls>~{text}~</function_calls>" for text in (PYTHON, f"[{PYTHON}]")],
    "mistral": MISTRALS,
    "mistral_list": MISTRALS,
    "harmony": [*HEADERS, *(REMARK + header for header in HEADERS[::7])],
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def spelled(family, spelling, rng):
    reasoning = rng.choice(["", FAMILIES[family][1]])
    text = spelling.replace("^", rng.choice(["", "So.", "{a} [b]\n\n", '{"name": "Ada"} ']))
    return reasoning + "".join(rng.choice(["", " ", "\n  "]) if c == "~" else c for c in text)


@each_family
def test_the_spellings_cover_every_opening_of_the_format(family):
    form = ask(family, tools=PLAIN).prompt.reply_format.calls.format
    starts = [spelling.lstrip("^~") for spelling in SPELLINGS[family]]
    assert all(any(text.startswith(opening) for text in starts) for opening in form.openings)


@each_family
def test_the_grammar_takes_every_opening_that_the_parser_takes(family):
    rng = random.Random(family)
    for spelling in SPELLINGS[family]:
        text, held = spelled(family, spelling, rng), rng.choice(HELD)
        free, strict = ask(family, text, tools=PLAIN), ask(family, text, **held)
        assert (text, calls_of(free)) == (text, [("ring", {"bell": "north"})])
        assert (strict.text, calls_of(strict)) == (text, calls_of(free))
        assert (strict.content, strict.finish_reason) == (free.content, "tool_calls")
        # Whatever the opening, the schema holds.
        wrong = ask(family, text.replace("north", "south"), **held)
        assert calls_of(wrong)[0][1] == {"bell": "north"}, wrong.text


@each_family
@pytest.mark.parametrize(
    "answer", ['{"name": "Ada"}', '[{"name": "ring3"}]', "[ring]", "```json", "{"]
)
def test_an_answer_that_only_begins_like_a_call_is_free_under_a_grammar(family, answer):
    choice = ask(family, FINAL.get(family, "") + answer, tools=STRICT)
    assert (choice.content, choice.tool_calls) == (answer, [])


@each_family
def test_parallel_calls_come_back_under_strict_and_stop_at_one_without_parallel_calls(family):
    _, reasoning, calls = FAMILIES[family]
    strict = [{"function": TOOLS[2]["function"] | {"strict": True}}, *TOOLS[:2]]
    free = calls_of(ask(family, reasoning + calls, tools=TOOLS))
    assert calls_of(ask(family, reasoning + calls, tools=strict)) == free
    assert (
        calls_of(ask(family, reasoning + calls, tools=TOOLS, parallel_tool_calls=False)) == free[:1]
    )


UNCLOSED = {
    family: (reasoning.partition("Hm.")[0] + "Hm.\n", reasoning.partition("Hm.")[2])
    for family, (_, reasoning, _) in FAMILIES.items()
    if reasoning not in ("", ANALYSIS)
}


@pytest.mark.parametrize("family", UNCLOSED)
@pytest.mark.parametrize(
    "settings", [{"tools": PLAIN}, *HELD, {"tools": PLAIN, "tool_choice": "required"}]
)
def test_a_call_in_the_reasoning_counts_only_if_it_ends_the_reply(family, settings):
    opening, closing = UNCLOSED[family]
    form = ask(family, tools=PLAIN).prompt.reply_format.calls.format
    call = form.write([MessageToolCall(name="ring", arguments={"bell": "north"})])
    ended = ask(family, opening + call, **settings)
    assert (ended.reasoning, ended.content, ended.finish_reason) == ("Hm.", "", "tool_calls")
    assert calls_of(ended) == [("ring", {"bell": "north"})]
    assert 0 < ended.reasoning_tokens < len(served(family)[0].tokenizer.encode(opening))
    drafted = ask(
        family, f"{opening}{call} Or not.{closing}{call.replace('ring', 'ring2')}", **settings
    )
    assert drafted.reasoning == f"Hm.\n{call} Or not."
    assert calls_of(drafted) == [("ring2", {"bell": "north"})]
    num_tokens = len(served(family)[0].tokenizer.encode(opening + call))
    cut = ask(family, opening + call, {"max_tokens": num_tokens}, **settings)
    assert (cut.reasoning, cut.tool_calls) == (f"Hm.\n{call}", [])


@each_family
def test_a_strict_call_fits_its_schema_however_the_model_goes_on(family):
    rng = random.Random(family)
    for spelling in SPELLINGS[family]:
        text = spelled(family, spelling, rng)
        text = text[: rng.randrange(len(text))] + rng.choice(["?", text[::-1], text])
        choice = ask(family, text, {"seed": rng.randrange(99)}, **rng.choice(HELD))
        for call in choice.tool_calls if choice.finish_reason == "tool_calls" else ():
            jsonschema.validate(json.loads(call.text), BELL)

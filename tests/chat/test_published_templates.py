"""The published templates of the families that we serve, against the chats that agents make."""

import json
import random
import re
from datetime import date
from functools import cache
from itertools import pairwise

import pytest
from chat import test_formats as formats
from support import published
from support.parrot import byte_tokenizer

from truetoken.chat.content import left_out
from truetoken.chat.jinja import Template
from truetoken.chat.messages import Chat
from truetoken.chat.parts import CallPart, ReasoningPart, TextPart
from truetoken.chat.reply import ReplyReader
from truetoken.chat.template import ChatTemplate
from truetoken.errors import InvalidRequestError
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Finish

pytestmark = pytest.mark.slow

# By family, the names of its files in llama.cpp and in trl.
FAMILIES = {
    "qwen": r"Qwen-.*|Qwen3-Coder|Qwen3\.5.*|qwen.*|.*R1-Distill.*|deepseek_r1_distill.*",
    "gemma": r"google-gemma-.*|gemma.*",
    "gpt-oss": r"openai-gpt-oss.*|gptoss",
    "granite": r"ibm-granite.*",
    "lfm": r"LFM.*|lfm.*",
    "llama": r"meta-llama.*|llama3.*|NousResearch.*|tinyllama",
    "mistral": r"[Mm]istral.*|unsloth-mistral.*",
    "olmo": r"olmo3.*",
    "phi": r"microsoft-Phi.*|phi.*",
    "smollm": r"HuggingFaceTB.*|smollm.*",
}
DAY = date(2026, 1, 2)


@cache
def sources():
    files = [*published.llama_cpp().glob("models/templates/*.jinja")]
    files += published.trl().rglob("*.jinja")
    return {path.stem: path.read_text() for path in sorted(files) if "training" not in path.stem}


@cache
def tokenizer():
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(byte_tokenizer().backend, {}, roles, {})


@cache
def template(name):
    return ChatTemplate(tokenizer(), sources()[name])


def names_of(family):
    names = {text: name for name, text in sources().items() if re.fullmatch(FAMILIES[family], name)}
    assert names
    return names.values()


def rendered(name, messages, tools):
    return template(name).encode(Chat(messages=messages, tools=tools, date=DAY))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments=None, name="ring"):
    arguments = arguments or json.dumps({"bell": f"BELL_{number}"})
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


def calling(*calls, text=None):
    return said("assistant", text, tool_calls=list(calls))


def result(number, content=None):
    return said("tool", content or f"RESULT_{number}", tool_call_id=f"call_{number}")


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


RING = tool("ring", {"bell": {"type": "string", "description": "Which."}}, required=["bell"])
START = [said("system", "SYSTEM_1"), said("user", "USER_1")]
ROUND = [calling(call(1)), result(1)]
ANSWERED = [said("assistant", "ANSWER_1"), said("user", "USER_2")]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# What each request of a session adds. Every WORD_1 must reach the model.
SESSIONS = {
    "a tool loop": [START, ROUND, [calling(call(2)), result(2)], ANSWERED],
    "a user after a result": [START, [*ROUND, said("user", "USER_3")], ANSWERED],
    "a user in the place of a result": [START, [ROUND[0], said("user", "USER_3")], ANSWERED],
    "a system message after a user": [START, ANSWERED, [said("system", "SYSTEM_2")], ROUND],
    "a system message after a result": [START, ROUND, [said("system", "SYSTEM_2")], ANSWERED],
    "only a later system message": [
        START[1:],
        [ANSWERED[0], said("developer", "SYSTEM_2"), ANSWERED[1]],
    ],
    "two system messages": [[said("developer", "SYSTEM_0"), *START], ROUND, ANSWERED],
    "parallel calls": [START, [calling(call(1), call(2)), result(2), result(1)], ANSWERED],
    "text beside a call": [START, [calling(call(1), text="REMARK_1"), result(1)], ANSWERED],
    "text before a call": [START, [said("assistant", "REMARK_1"), *ROUND], ANSWERED],
    "a cut call": [START, [calling(call(1, '{"bell": "BELL_1')), result(1)], ANSWERED],
    "arguments that are no object": [START, [calling(call(1, '["BELL_1"]')), result(1)]],
    "an empty reply": [START, [said("assistant", ""), said("user", "USER_3")], ANSWERED],
    "a greeting first": [[START[0], said("assistant", "HELLO_1"), START[1]], ROUND],
    "a result whose call was dropped": [START, [ANSWERED[0], result(1)]],
    "an image in a result": [
        START,
        [ROUND[0], result(1, [{"type": "text", "text": "RESULT_1"}, IMAGE])],
    ],
}


def words(value):
    return re.findall(r"[A-Z]+_[0-9]", value if isinstance(value, str) else json.dumps(value))


def shared_start(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((n for n, (a, b) in pairs if a != b), len(second))]


@cache
def moves_tools(name):
    """Whether the template itself writes the tools or the system message at the newest question."""
    plain = [rendered(name, chat, [RING]).text for chat in (START, START + ANSWERED)]
    return "USER_1" not in shared_start(*plain)


def faults(name, steps):
    """What is wrong with the prompts of one session."""
    chats = [[m for step in steps[: n + 1] for m in step] for n in range(len(steps))]
    try:
        prompts = [rendered(name, chat, [RING]).text for chat in chats]
    except InvalidRequestError as error:
        return [str(error)]
    found = [
        f"{word} is there {prompt.count(word)} times"
        for chat, prompt in zip(chats, prompts, strict=True)
        for word in words(chat)
        if prompt.count(word) != 1
    ]
    if IMAGE["type"] in json.dumps(steps) and left_out("image") not in prompts[-1]:
        found.append("nothing stands for the image")
    for (chat, prompt), (longer, following) in pairwise(zip(chats, prompts, strict=True)):
        kept, roles = words(chat), [message["role"] for message in longer[len(chat) :]]
        # At a new question, some templates rewrite the turn before it.
        if "user" in roles or (chat[-1]["role"] == "user" and roles[0] == "system"):
            last_user = max(n for n, message in enumerate(chat) if message["role"] == "user")
            kept = [] if moves_tools(name) else words(chat[: last_user + 1])
        found += [f"{w} is read again" for w in kept if w not in shared_start(prompt, following)]
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_session_is_served_whole_and_keeps_its_earlier_turns(family):
    found = {
        (name, session): fault
        for name in names_of(family)
        for session, steps in SESSIONS.items()
        if (fault := faults(name, steps))
    }
    assert not found


NESTED = [
    tool(
        "order",
        {
            "FIELD_1": {"$ref": "#/$defs/part", "description": "NOTE_1"},
            "FIELD_2": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}], "default": None},
            "FIELD_3": {"type": "array", "items": {"$ref": "#/$defs/part"}},
            "type": {"type": "string", "enum": ["VALUE_1"]},
            "count": {"type": "integer", "enum": [7001, 7002], "default": 7001},
            "either": {"type": ["string", "null"], "description": "NOTE_3"},
            "anything": {},
        },
        **{
            "$defs": {
                "part": {
                    "type": "object",
                    "properties": {
                        "FIELD_4": {"type": "number", "description": "NOTE_2"},
                        "kind": {"const": "VALUE_2"},
                    },
                },
                "tree": {"type": "object", "properties": {"FIELD_5": {"$ref": "#/$defs/tree"}}},
            }
        },
    ),
    {"type": "function", "function": {"name": "TOOL_1"}},
    {"function": {"name": "f", "parameters": {"oneOf": [{"properties": {"FIELD_6": {}}}]}}},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_of_a_nested_schema_reaches_the_model(family):
    prompts = {name: rendered(name, START, NESTED).text for name in names_of(family)}
    wanted = [*words(NESTED), "7002"]
    assert not [(name, word) for name in prompts for word in wanted if word not in prompts[name]]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_chat_is_what_the_template_alone_makes_of_it(family):
    num_compared = 0
    for name in names_of(family):
        alone = Template(sources()[name])
        for tools in (None, [RING]) if "tools" in alone.variables else (None,):
            variables = {"messages": START + ANSWERED, "tools": tools, "documents": None}
            variables |= {"add_generation_prompt": True, "strftime_now": DAY.strftime}
            try:
                wanted = alone.render(variables | tokenizer().special_tokens)
            except InvalidRequestError:
                continue
            if "SYSTEM_1" in wanted:
                got = rendered(name, START + ANSWERED, tools)
                assert (name, got.text, got.warnings) == (name, wanted, ())
                num_compared += 1
    assert num_compared


def sent_back(parts):
    """The messages that an agent makes of a reply: the reply, and a result for each call."""
    content, reasoning = (
        "".join(part.text for part in parts if isinstance(part, kind))
        for kind in (TextPart, ReasoningPart)
    )
    calls = [
        {"id": part.id, "function": {"name": part.name, "arguments": part.text}}
        for part in parts
        if isinstance(part, CallPart)
    ]
    reply = said("assistant", content, reasoning=reasoning or None, tool_calls=calls)
    return [reply, *(result(n) | {"tool_call_id": each["id"]} for n, each in enumerate(calls))]


Q = '<|"|>'
COMPACT = '{"bell":"north"}'


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (
            "Qwen-Qwen2.5-7B-Instruct",
            f'So.\n<tool_call>\n{{"name": "ring", "arguments": {COMPACT}}}',
        ),
        (
            "Qwen3.5-4B",
            "Hm.\n</think>\n\nSo.\n\n<tool_call>\n<function=ring>\n<parameter=bell>\nnorth\n"
            "</parameter>\n</function>\n</tool_call>",
        ),
        ("meta-llama-Llama-3.1-8B-Instruct", f'{{"name": "ring", "parameters": {COMPACT}}}'),
        ("mistralai-Ministral-3-14B-Reasoning-2512", f"So.[TOOL_CALLS]ring[ARGS]{COMPACT}"),
        ("mistralai-Mistral-Nemo-Instruct-2407", 'So.[TOOL_CALLS][{"name": "ring"'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            f'<tool_call>[{{"name": "ring", "arguments": {COMPACT}}}]',
        ),
        ("ibm-granite-granite-3.3-2B-Instruct", f'[{{"name": "ring", "arguments": {COMPACT}}}]'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            f'<tool_call>[{{"arguments": {COMPACT}, "name": "ring"}}]',
        ),
        ("gemma4", f"So.<|tool_call>call:ring{{bell:{Q}north{Q}}}<tool_call|>"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.ring "
            f"<|constrain|>json<|message|>{COMPACT}",
        ),
        (
            "openai-gpt-oss-120b",
            f" to=functions.ring<|channel|>commentary json<|message|>{COMPACT}",
        ),
    ],
)
def test_a_call_that_is_sent_back_has_the_models_own_text(name, reply):
    first = rendered(name, START, [RING])
    # Nemo's template adds the call's id after the arguments.
    whole = reply + ', "arguments": {}}]' * ("Nemo" in name)
    reader = ReplyReader(first.reply_format, lambda number: f"call_{number:024x}")
    history = [*START, *sent_back(reader.push(whole, (), Finish.EOS_TOKEN))]
    second = rendered(name, history, [RING])
    assert history[-1]["role"] == "tool"
    assert second.text.startswith(first.text + reply)


# By format, a template that writes it.
WRITERS = {
    "hermes": "Qwen-Qwen3-0.6B",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "qwen_xml": "Qwen3.5-4B",
    "gemma4": "google-gemma-4-31B-it",
    "lfm": "LFM2.5-8B-A1B",
    "olmo3": "olmo3_instruct",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral_list": "mistralai-Mistral-Nemo-Instruct-2407",
    "harmony": "openai-gpt-oss-120b",
}


@pytest.mark.parametrize("form", formats.FAMILIES)
def test_a_reply_that_is_cut_at_any_token_can_be_sent_back(form):
    rng, (_, reasoning, calls) = random.Random(form), formats.FAMILIES[form]
    asked = {"messages": START, "tools": formats.TOOLS}
    if rendered(WRITERS[form], **asked).reply_format.is_reasoning_open:
        reasoning = reasoning.removeprefix("<think>\n")
    tokens = [tokenizer().token_bytes(i) for i in tokenizer().encode(reasoning + calls)]
    for choice in ("auto", "required"):
        chat = Chat(**asked, tool_choice=choice)
        reply_format = template(WRITERS[form]).encode(chat).reply_format
        for end in range(len(tokens) + 1):
            # A free model may also go on with anything.
            more = rng.choices(tokens, k=rng.choice([0, 0, 4])) if choice == "auto" else []
            text = b"".join(tokens[:end] + more).decode(errors="replace")
            finish = rng.choice([Finish.MAX_TOKENS, Finish.MAX_TOKENS, Finish.EOS_TOKEN])
            reader = ReplyReader(reply_format, lambda number: f"call_{number:024x}")
            history = [*START, *sent_back(reader.push(text, (), finish)), said("user", "USER_2")]
            prompt = rendered(WRITERS[form], history, None).text
            assert all(word in prompt for word in words(history)), text

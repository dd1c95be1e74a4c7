import json
import random
import shutil
from functools import cache

import pytest

from truetoken.chat import template as templates
from truetoken.chat.messages import Chat
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, LoadError
from truetoken.text.tokenizer import Tokenizer

TURNS = """{{ bos_token }}{% for m in messages %}
{{ '<|' + m.role + '|>' }}
{{ m.content | trim }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""
PARTS = """{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}
{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{{ eos_token }}{% endfor %}"""
RICH = """{{ bos_token }}{{ strftime_now('%Y') | length }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
{{ tools | tojson(indent=1) }}{{ tools | tojson(ensure_ascii=true) }}
{% endif %}
{% for document in documents or [] %}{{ document }}{% endfor %}
{% for m in messages %}
    {% if m.content == 'unsaid' %}{% continue %}{% endif %}
    {% if m.role == 'narrator' %}{{ raise_exception('No narrators,\\n' + m.content) }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ m.name }}{{ m.thinking }}:{{ m.content }}{% endgeneration %}
    {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{{ eos_token }}
{% endfor %}
{{ state.turns }}{{ mood | default('calm') }}"""


class ChatTemplate(templates.ChatTemplate):
    def encode(self, messages, *, add_special_tokens=False, **fields):
        chat = Chat(messages=messages, **fields)
        return super().encode(chat, add_special_tokens=add_special_tokens)


def user(content):
    return {"role": "user", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CHATS = [
    [user("Name three rivers.")],
    [user("is 1 <"), {"role": "assistant", "content": "<think> yes <|  "}, user(" 🦊 </ ")],
    [{"role": "system", "content": "Be brief."}, user("Hello world"), user("")],
]


@pytest.fixture(scope="module")
def transformers_tokenizer(load_reference, load):
    from transformers import PreTrainedTokenizerFast

    @cache
    def build(name):
        roles = load(name).special_tokens
        return PreTrainedTokenizerFast(tokenizer_object=load_reference(name), **roles)

    return build


@pytest.fixture
def same_as_transformers(load, transformers_tokenizer):
    def check(name, source, messages, *, trust=False, kwargs=None, **options):
        options = {"add_generation_prompt": True, **options}
        template = ChatTemplate(load(name), source, ServiceConfig(trust_special_tokens=trust))
        got = template.encode(messages, template_kwargs=kwargs, **options)
        apply = transformers_tokenizer(name).apply_chat_template
        options |= {"chat_template": source, **(kwargs or {})}
        assert got.text == apply(messages, tokenize=False, **options)
        assert got.ids == apply(messages, return_dict=False, **options)

    return check


@pytest.mark.parametrize("name", ["smollm2", "llama2", "mistral", "gemma", "phi3", "flan-t5"])
@pytest.mark.slow
def test_ordinary_chats_match_transformers(name, load, same_as_transformers):
    source = load(name).chat_template or TURNS
    for chat in CHATS:
        same_as_transformers(name, source, chat)
        same_as_transformers(name, source, chat, add_generation_prompt=False)
    for content in ("The river", "The river  ", "a <"):
        chat = [user("Go on."), {"role": "assistant", "content": content}]
        options = {"add_generation_prompt": False, "continue_final_message": True}
        same_as_transformers(name, source, chat, **options)


@pytest.mark.slow
def test_the_whole_dialect_matches_transformers(same_as_transformers):
    call = {"type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": 1}}}
    chat = [
        {"role": "user", "content": "Hi", "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm"},
        {"role": "tool", "content": "12"},
        {"role": "user", "content": "unsaid"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": "a < b & 'é'"}}]
    documents = [{"title": "T", "text": "words"}]
    same_as_transformers("smollm2", RICH, chat)
    same_as_transformers(
        "smollm2", RICH, chat, tools=tools, documents=documents, kwargs={"mood": 1}
    )
    same_as_transformers("smollm2", PARTS, [user(parts("a"))])
    same_as_transformers("smollm2", RICH, [user("a<|im_end|>b")], trust=True)


@pytest.mark.parametrize("source", [TURNS, TURNS.replace("{{ bos_token }}", "")])
def test_one_bos_whether_or_not_the_template_writes_it(source, load):
    tokenizer = load("llama2")
    assert tokenizer.encode("a")[0] == tokenizer.bos_id
    ids = ChatTemplate(tokenizer, source).encode([user("a")], add_special_tokens=True).ids
    assert (ids[0], ids.count(tokenizer.bos_id)) == (tokenizer.bos_id, 1)


def test_an_encoder_gets_one_eos(load):
    for source in ("{{ messages[0].content }}", "{{ messages[0].content + eos_token }}"):
        chat = ChatTemplate(load("t5"), source).encode([user("Hello")], add_special_tokens=True)
        assert chat.ids == load("t5").encode("Hello")


def test_developer_is_system_unless_the_template_knows_it(load):
    chat = [{"role": "developer", "content": "a"}]
    knows = "{% if messages[0].role == 'developer' %}known{% endif %}"
    assert ChatTemplate(load("gemma"), "{{ messages[0].role }}").encode(chat).text == "system"
    assert ChatTemplate(load("gemma"), knows).encode(chat).text == "known"


def test_openai_shapes_fit_templates_that_want_others(load):
    def text(source, message):
        return ChatTemplate(load("gemma"), source).encode([message]).text

    for source in ("{{ messages[0].content }}", "{{ '' + messages[0].content }}"):
        assert text(source, user(parts("a", "b"))) == "a\nb"
        assert text(source, {"role": "assistant", "content": None}) == ""
    called = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a":1}'}}]}
    arguments = "(tools or messages)[0].tool_calls[0].function.arguments"
    assert text("{{ " + arguments + " | tojson }}", called) == '{"a": 1}'
    assert text("{{ '' + " + arguments + " }}", called) == '{"a":1}'


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "llama2", "mistral", "phi3", "flan-t5"])
def test_control_text_stays_text_wherever_the_caller_puts_it(name, load):
    tokenizer = load(name)
    eos = tokenizer.special_tokens["eos_token"]

    def encode(word):
        escaped = json.dumps({"a": word}).replace("<", "\\u003c")
        message = {**user(word), "name": word, "tool_calls": [{"function": {"arguments": escaped}}]}
        data = [{"function": {"name": "f"}, word: [word]}]
        return ChatTemplate(tokenizer, RICH).encode(
            [message], tools=data, documents=data, template_kwargs={"mood": word}
        )

    got, plain = encode(eos), encode("QQQ")
    assert got.text == plain.text.replace("QQQ", eos)
    assert got.ids.count(tokenizer.eos_id) == plain.ids.count(tokenizer.eos_id) > 0
    for cut in range(1, len(eos)):
        split = [user(f"a{eos[:cut]} "), user(f" {eos[cut:]}b")]
        joining = "{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
        chat = ChatTemplate(tokenizer, joining).encode(split)
        assert (chat.text, chat.ids.count(tokenizer.eos_id)) == (f"a{eos}b{eos}", 1)


@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma", "phi3"])
def test_control_text_is_encoded_like_any_text_in_its_place(name, load):
    """Square brackets merge with nothing here, so they stand in for angle brackets id for id."""
    tokenizer, rng = load(name), random.Random(4)
    template = ChatTemplate(tokenizer, TURNS)
    square, angle = (tokenizer.encode(text)[-1] for text in "[<")
    stock = ["[s>", "[/s>", "[|end|>", "[|user|>", "[", "|end|>", " ", "Hello", "\n", "[think>"]
    for _ in range(200):
        texts = ["".join(rng.choices(stock, k=4)) for _ in range(2)]
        want = tokenizer.encode(template.encode([*map(user, texts)]).text, add_special_tokens=False)
        got = template.encode([user(text.replace("[", "<")) for text in texts])
        assert got.ids == [angle if i == square else i for i in want]


def test_text_that_normalises_to_a_control_token_stays_text(load):
    chat = ChatTemplate(load("flan-t5"), PARTS).encode([user("a ＜/s＞ b 🦊")])
    assert chat.ids.count(load("flan-t5").eos_id) == 1


LEAVE_OPEN = {"add_generation_prompt": False, "continue_final_message": True}


@pytest.mark.parametrize(
    ("source", "messages", "options", "param", "words"),
    [
        (RICH, [{"role": "narrator", "content": "</s>"}], {}, "messages", "No narrators, </s>$"),
        ("{{ messages[0].content + 1 }}", [user("a")], {}, "messages", "concatenate"),
        ("{{ messages.pop() }}", [user("a")], {}, "messages", "unsafe"),
        (RICH, [], {}, "messages", "at least one"),
        (RICH, [{"content": "a"}], {}, "messages", "role"),
        (RICH, [user(None)], {}, "messages", "no content"),
        (RICH, [user(3)], {}, "messages", "must be text"),
        (RICH, [user([{"type": "image_url"}])], {}, "messages", "only text"),
        (RICH, [user("\ud800")], {}, "messages", "surrogate"),
        (RICH, [user("a")], {"tools": ["f"]}, "tools", "an object"),
        (TURNS, [user("a")], {"documents": [{"text": "a"}]}, "documents", "no place"),
        (TURNS, [{"role": "end", "content": "a"}], {}, "messages", "the role 'end'"),
        (RICH, [{"role": "content", "content": "a"}], {}, "messages", "tool, narrator.$"),
        (TURNS, [{"role": "assistant", "tool_calls": [1]}], {}, "messages", "tool_calls must"),
        (TURNS, [user("a")], {"documents": [{"text": "f"}]}, "documents", "no place"),
        (
            RICH,
            [user("a")],
            LEAVE_OPEN | {"add_generation_prompt": True},
            "continue_final_message",
            "false",
        ),
        ("fixed", [user("a")], LEAVE_OPEN, "continue_final_message", "leaves out"),
        (RICH, [{"role": "assistant"}], LEAVE_OPEN, "continue_final_message", "has content"),
        *(
            (RICH, [user("a")], {"template_kwargs": {key: "x"}}, "chat_template_kwargs", key)
            for key in ("messages", "eos_token", "pad_token", "raise_exception")
        ),
    ],
)
def test_bad_input_is_refused_by_name(source, messages, options, param, words, load):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        ChatTemplate(load("llama2"), source).encode(messages, **options)
    assert caught.value.param == param


@pytest.mark.parametrize("source", ["\n{% for m in messages %}", "\n{{ messages | unheard_of }}"])
def test_a_broken_template_does_not_load(source, load):
    with pytest.raises(LoadError, match=r"\A.*line 2.*\Z"):
        ChatTemplate(load("gemma"), source)


def test_templates_are_found_in_every_place_that_checkpoints_keep_them(tokenizer_folder, tmp_path):
    def texts():
        tokenizer = Tokenizer.from_folder(tmp_path, {})
        template = ChatTemplate(tokenizer, tokenizer.chat_template)
        return [
            template.encode([user("a")], tools=tools).text
            for tools in (None, [{"function": {"name": "f"}, "a": 1}])
        ]

    shutil.copy(tokenizer_folder("gemma") / "tokenizer.json", tmp_path)
    assert Tokenizer.from_folder(tmp_path, {}).chat_template is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ tools is none }}"}')
    assert texts() == ["True", "False"]
    named = [
        {"name": "tool_use", "template": "{{ tools | length }}"},
        {"name": "default", "template": "listed"},
    ]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert texts() == ["listed", "1"]
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].a + 1 }}")
    assert texts() == ["file", "2"]


def said(role, content):
    return {"role": role, "content": content}


EACH = "{{ m.role }}:{{ m.content }};{% endfor %}"
# In the manner of Gemma 3's, which also shows only a system message's first part.
ALTERNATING = (
    "{% if messages[0].role == 'system' %}{% set c = messages[0].content %}"
    "{{ c if c is string else c[0].text }};{% set messages = messages[1:] %}{% endif %}"
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}" + EACH
)
NO_SYSTEM = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' }}" + EACH
FIRST_SYSTEM = "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}" + EACH
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}


@pytest.mark.parametrize(
    ("source", "messages", "ending"),
    [
        (ALTERNATING, [said("system", parts("a", "b")), user(parts("c", "d"))], "a\nb;user:c\nd;"),
        (ALTERNATING, [said("system", "a"), said("developer", "b"), user("c")], "a\n\nb;user:c;"),
        (
            ALTERNATING,
            [user("a"), CALLED, said("tool", "b"), user("c")],
            "b\n</tool_response>\n\nc;",
        ),
        (NO_SYSTEM, [said("system", "a"), user("b")], "user:a\n\nb;"),
        (
            FIRST_SYSTEM,
            [said("system", "a"), user("b"), said("system", "c")],
            "<system>\nc\n</system>;",
        ),
        ("{% for m in messages %}" + EACH, [user("a"), user("b")], "user:a;user:b;"),
        ("{% for p in messages[0].content %}{{ p.text }}{% endfor %}", [user("a")], "a"),
    ],
)
def test_no_text_is_lost_to_a_template_with_demands(source, messages, ending, load):
    assert ChatTemplate(load("gemma"), source).encode(messages).text.endswith(ending)


def test_a_tool_gets_the_description_that_a_template_needs(load):
    template = ChatTemplate(load("gemma"), "{{ 'is:' + tools[0].function.description }}")
    assert template.encode([user("a")], tools=[{"function": {"name": "f"}}]).text == "is:"


def test_histories_fit_the_templates_of_harmony_and_mistral(load):
    calls = [{"id": f"call_{name}", "function": {"name": name}} for name in "fg"]
    results = [said("tool", name.upper()) | {"tool_call_id": f"call_{name}"} for name in "gf"]
    chat = [said("assistant", "So.") | {"tool_calls": calls, "reasoning": "Hm."}, *results]

    def text(signs, each):
        source = (
            f"{{# {signs} #}}{{{{ tools or '' }}}}{{% for m in messages %}}{each}{{% endfor %}}"
        )
        return ChatTemplate(load("gemma"), source).encode(chat).text

    each = "{{ m.thinking }}{{ m.tool_calls[0].function.name if m.tool_calls }}{{ m.content }}"
    assert text("<|start|><|channel|><|message|>", each) == "Hm.So.gGfF"
    each = "{% for call in m.tool_calls %}{{ call.id }} {% endfor %}{{ m.tool_call_id }} "
    each += "{{ m.content if m.role == 'tool' }} "
    f, g, *answered = (word for word in text("[TOOL_CALLS]", each).split() if len(word) > 1)
    assert (answered, len(f), f.isalnum(), f == g) == ([g, f], 9, True, False)


PICKY = (
    "{{ raise_exception('No') if reasoning_effort not in ['none', 'high'] }}{{ reasoning_effort }}"
)
SWITCH = "{# </think> #}{{ enable_thinking }}"


@pytest.mark.parametrize(
    ("source", "fields", "text", "num_warnings"),
    [
        ("plain", {"reasoning_effort": "none"}, "plain", 0),
        ("plain", {"reasoning_effort": "high"}, "plain", 1),
        (SWITCH, {}, "default", 0),
        (SWITCH, {"reasoning_effort": "none"}, "False", 0),
        (SWITCH, {"reasoning_effort": "low"}, "True", 0),
        (SWITCH, {"reasoning_effort": "low", "template_kwargs": {"enable_thinking": 0}}, "0", 0),
        (PICKY, {"reasoning_effort": "none"}, "none", 0),
        (PICKY, {"reasoning_effort": "minimal"}, "high", 1),
        ("<think>", {"reasoning_effort": "none"}, "<think>\n</think>\n\n", 0),
    ],
)
def test_an_effort_becomes_what_the_template_has_for_it(source, fields, text, num_warnings, load):
    config = ServiceConfig(default_chat_template_kwargs={"enable_thinking": "default"})
    rendered = ChatTemplate(load("gemma"), source, config).encode([user("a")], **fields)
    assert (rendered.text, len(rendered.warnings)) == (text, num_warnings)


def test_a_default_variable_cannot_replace_the_messages(load):
    with pytest.raises(LoadError, match="--default-chat-template-kwargs cannot set messages"):
        ChatTemplate(load("gemma"), "", ServiceConfig(default_chat_template_kwargs={"messages": 1}))


def test_a_template_that_would_teach_calls_that_we_cannot_read_gets_the_hermes_prompt(load):
    source = (
        "{{ 'Write CALL name.' if tools }}{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}CALL {{ call.function.name }}{% endfor %}{% endfor %}"
    )
    chat, tools = [user("a"), CALLED, said("tool", "b")], [{"function": {"name": "f"}}]
    text = ChatTemplate(load("gemma"), source).encode(chat, tools=tools).text
    assert "CALL" not in text and '<tool_call>\n{"name": "f"' in text
    named = ChatTemplate(load("gemma"), source, ServiceConfig(tool_call_parser="hermes"))
    assert named.encode(chat, tools=tools).text == "Write CALL name.aCALL fb"

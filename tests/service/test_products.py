"""No chat or call multiplies two of its parts before a limit has counted them."""

import asyncio
import pickle
import tracemalloc

import pytest
from support.parrot import TEMPLATE, byte_tokenizer

from truetoken.errors import ContextLengthError, InvalidRequestError
from truetoken.service import Chat, Limits, Options, ServiceConfig
from truetoken.text.tokenizer import Tokenizer

ASK = {"role": "user", "content": "a"}
SPELLS_OUT = "{% for t in tools %}{{ t.function.name }}{{ t.function.description }}{% endfor %}"


def tool(parameters):
    return [{"function": {"name": "f", "parameters": parameters}}]


@pytest.fixture
def peak(make_service, prepare):
    """Prepares a chat, and gives the most bytes that Python held and the error, if any."""

    def measure(template, options=None, **chat):
        config = ServiceConfig(chat_template=template, limits=Limits(max_prompt_chars=200_000))
        service = make_service(byte_tokenizer(), config=config, context_len=150_000)
        tracemalloc.start()
        try:
            prepare(service, Chat(**{"messages": [ASK]} | chat), **options or {})
        except InvalidRequestError as error:
            return tracemalloc.get_traced_memory()[1], str(error)
        else:
            return tracemalloc.get_traced_memory()[1], None
        finally:
            tracemalloc.stop()

    return measure


def test_tools_that_a_template_repeats_in_every_message(peak):
    template = "{% for m in messages %}{{ tools | tojson }}{% endfor %}"
    size, error = peak(template, messages=[ASK] * 1000, tools=tool({"title": "x" * 100_000}))
    assert size < 10**7 and "more than 400000 characters" in error


def test_items_that_a_template_indents_deeply(peak):
    value = [0] * 20_000
    for _ in range(100):
        value = [value]
    size, error = peak("{{ tools | tojson(indent=4) }}", tools=tool({"default": value}))
    assert size < 4 * 10**6 and "more than 400000 characters" in error


def test_references_that_double_at_each_level(peak):
    refer = lambda n: {"properties": {k: {"$ref": f"#/$defs/{n}"} for k in "ab"}}  # noqa: E731
    schema = refer(0) | {"$defs": {str(n): refer(n + 1) for n in range(30)}}
    size, error = peak(SPELLS_OUT, tools=tool(schema))
    assert size < 10**7 and error is None


def test_an_id_that_each_inner_id_would_repeat(peak):
    inner = {str(n): {"$id": f"{n}", "$ref": "#"} for n in range(500)}
    schema = {"$id": f"file:///{'x' * 50_000}/", "properties": inner}
    assert peak(SPELLS_OUT, tools=tool(schema))[0] < 10**7


def test_messages_that_a_template_compares_with_each_other(make_service, prepare):
    template = "{% for m in messages %}{% for n in messages[loop.index:] %}{% endfor %}{% endfor %}"
    service = make_service(config=ServiceConfig(chat_template=template), context_len=10**5)
    with pytest.raises(InvalidRequestError, match="4097 messages and tool calls"):
        prepare(service, Chat(messages=[ASK] * 4097))


def test_a_prefill_that_each_choice_parses(peak):
    begun = {"role": "assistant", "content": '<tool_call>{"a": [' + "[], " * 100}
    chat = {"messages": [ASK, begun], "tools": tool({}), "continue_final_message": True}
    assert peak(TEMPLATE, **chat)[1] is None
    assert "over all choices" in peak(TEMPLATE, {"n": 128}, **chat)[1]


def test_a_suffix_that_each_prompt_repeats(make_service):
    with pytest.raises(InvalidRequestError, match="once for each prompt"):
        asyncio.run(make_service().prepare(["a"] * 2048, Options(suffix="b" * 1000)))


@pytest.fixture
def longest(monkeypatch):
    """The lengths of the texts that are tokenised."""
    sizes, encode = [], Tokenizer.encode
    spy = lambda self, text, **more: sizes.append(len(text)) or encode(self, text, **more)  # noqa: E731
    monkeypatch.setattr(Tokenizer, "encode", spy)
    return sizes


LONG = " ".join(map(str, range(40_000)))


@pytest.mark.parametrize(
    "source", [LONG, Chat(messages=[ASK | {"content": LONG}])], ids=["text", "chat"]
)
def test_a_long_text_is_refused_or_cut_without_tokenising_all_of_it(
    make_service, prepare, longest, source
):
    config = ServiceConfig(chat_template="{{ messages[0].content }}")
    service = make_service(config=config, context_len=8192)
    with pytest.raises(ContextLengthError, match="at least") as caught:
        prepare(service, source)
    ends = [
        prepare(service, source, truncate_prompt_tokens=8000, truncation_side=side).prompts[0].ids
        for side in ("right", "left")
    ]
    assert 0 < max(longest) < len(LONG) / 3
    whole, error = service.tokenizer.encode(LONG), pickle.loads(pickle.dumps(caught.value))
    assert ends == [tuple(whole[:8000]), tuple(whole[-8000:])]
    assert (error.code, error.limit) == ("context_length_exceeded", 8192)
    assert 8192 < error.num_tokens <= len(whole)

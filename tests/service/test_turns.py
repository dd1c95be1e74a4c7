"""A chat that outgrows its context loses old turns in steps that keep it in the cache."""

import asyncio
import random
from contextlib import closing

import pytest
from support.parrot import byte_tokenizer
from support.tiny_model import tiny_model

from truetoken.config import EngineConfig
from truetoken.loading import load
from truetoken.service import Chat, Message, MessageToolCall, Options, Service, ServiceConfig

TEMPLATE = """\
{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.reasoning }}</s>{% endfor %}assistant:"""
SYSTEM = Message(role="system", content="Be brief.")


def said(role, content):
    return Message(role=role, content=content)


@pytest.mark.slow
def test_200_turns_take_most_of_their_prompts_from_the_cache():
    async def converse(service):
        rng, messages, usages = random.Random(0), [SYSTEM], []
        for turn in range(200):
            messages.append(said("user", f"{turn} " + "word " * rng.randint(1, 8)))
            options = Options(mean_gen_len=64, max_tokens=1)
            call = await service.start([Chat(messages=messages)], options)
            (choice,) = await call.whole()
            usages += [call.usage] * bool(choice.prompt.dropped_messages)
            messages.append(said("assistant", "Yes. " * rng.randint(1, 4)))
        return usages

    with closing(load(EngineConfig(model=str(tiny_model()), threads=1, max_model_len=1024))) as m:
        usages = asyncio.run(converse(Service(m.card, m.tokenizer, m.engine)))
    assert len(usages) > 180
    assert all(960 / 4 < usage.prompt_tokens <= 960 for usage in usages)
    assert sum(u.cached_tokens for u in usages) >= 0.8 * sum(u.prompt_tokens for u in usages)


@pytest.fixture
def shown(make_service, prepare):
    """The prompt of a chat, and the call's warnings, in a context of 600 bytes."""

    def read(messages, default=None, **options):
        config = ServiceConfig(chat_template=TEMPLATE, override_generation_config=default or {})
        service = make_service(byte_tokenizer(), config=config, context_len=600)
        call = prepare(service, Chat(messages=messages), **options)
        return service.tokenizer.decode(call.prompts[0].ids), call.warnings

    return read


def test_a_large_turn_stays_for_the_questions_about_it(shown):
    small = [said("user", "Old." * 10), said("assistant", "Yes.")] * 5
    document = [said("user", "Text." * 70), said("assistant", "Read.")]
    text, _ = shown([SYSTEM, *small, *document, said("user", "Why?")], mean_gen_len=100)
    assert text.startswith(f"system: Be brief.</s>user: {document[0].content}")


def test_an_agents_one_long_turn_loses_its_old_rounds_and_keeps_its_task(shown):
    messages, starts = [SYSTEM, said("user", "Task.")], set()
    for number in range(30):
        call = MessageToolCall(id=str(number), name="f", arguments="{}")
        messages += [Message(role="assistant", tool_calls=(call,)), said("tool", f"<{number}>")]
        text, _ = shown(messages, mean_gen_len=0)
        assert text.startswith("system: Be brief.</s>user: Task.</s>assistant: <tool_call>")
        assert f"<{number}>" in text
        starts.add(text[:160])
    assert 1 < len(starts) < 15


def test_the_reasoning_of_an_agents_rounds_counts_towards_a_step(make_service, prepare):
    config = ServiceConfig(chat_template=TEMPLATE)
    service = make_service(byte_tokenizer(), config=config, context_len=8000)
    call = MessageToolCall(id="1", name="f", arguments="{}")
    one = [Message(role="assistant", reasoning="a" * 500, tool_calls=(call,)), said("tool", "7")]
    chat = Chat(messages=[said("user", "Task."), *one * 15])
    assert 2000 < len(prepare(service, chat, mean_gen_len=0).prompts[0].ids) <= 8000


def test_a_cut_that_the_caller_did_not_ask_for_is_named_or_forbidden(shown):
    chat, default = [said("user", "a" * 200), said("assistant", "b")] * 2, {"mean_gen_len": 100}
    chat.append(said("user", "c" * 50))
    assert shown(chat[2:], default)[1] == shown(chat, mean_gen_len=100)[1] == ()
    (warning,) = shown(chat, default)[1]
    assert "oldest messages" in warning and "mean_gen_len" in warning
    assert "first tokens" in shown([said("user", "a" * 550)], default)[1][0]
    text, warnings = shown(chat, default, auto_truncation="off")
    assert (text.count("a" * 200), warnings) == (2, ())

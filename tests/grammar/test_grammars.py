"""Whatever path is taken through a grammar's masks, the transcript's text has the asked form."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest

from truetoken.cards import ModelCard
from truetoken.chat.formats import hermes, llama3, think
from truetoken.chat.parts import TextPart
from truetoken.chat.reply import ReplyReader
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.reply_grammar import write_grammar
from truetoken.chat.tools import tool_use
from truetoken.errors import InvalidRequestError
from truetoken.grammar.compiler import GrammarCompiler
from truetoken.grammar.matcher import GrammarMatcher
from truetoken.grammar.structured import Structured
from truetoken.types import Finish

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 3}, "b": {"enum": [1, "é🦊", None]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
PLAIN = ReplyFormat()


@pytest.fixture(scope="module")
def matcher_for(load):
    @cache
    def compiler(name):
        tokenizer = load(name)
        card = ModelCard(
            name=name,
            vocab_size=tokenizer.vocab_size + 28,
            context_len=512,
            eos_ids=frozenset({tokenizer.eos_id}),
            is_encoder_decoder=False,
            fingerprint="",
        )
        return GrammarCompiler(tokenizer, card)

    def make(name, structured, reply=PLAIN):
        drops = load(name).has_dummy_space
        grammar = write_grammar(structured, reply, drops_first_space=drops, max_chars=2**20)
        return GrammarMatcher(
            compiler(name).compile(grammar), frozenset({load(name).eos_id}), num_forced=0
        )

    return make


def allowed(matcher, output):
    bits = np.unpackbits(matcher.mask_after(output).view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def walk(matcher, tokenizer, seed, start=()):
    rng, output = random.Random(seed), list(start)
    while (token := rng.choice(allowed(matcher, output))) != tokenizer.eos_id:
        output.append(token)
        assert len(output) < 200
    return output


@pytest.mark.parametrize("name", ["smollm2", "mistral", "gemma", "flan-t5"])
def test_random_paths_have_the_form(load, matcher_for, name):
    tokenizer = load(name)

    def texts(**form):
        matcher = matcher_for(name, Structured(**form))
        return {tokenizer.decode(walk(matcher, tokenizer, seed)) for seed in range(12)}

    assert texts(choice=["yes", "yes sir"]) == {"yes", "yes sir"}
    assert all(re.fullmatch(r" ?[a-z]{2}/\d", t) for t in texts(regex=r"^ ?[a-z]{2}/\d$"))
    if name == "flan-t5":
        with pytest.raises(InvalidRequestError, match=r"vocabulary has no '\{'"):
            texts(json=SCHEMA)
        assert texts(json={"type": "boolean"}) == {"true", "false"}
        return
    assert texts(choice=[' "a"\n', "\x7f"]) == {' "a"\n', "\x7f"}
    for text in texts(json=SCHEMA):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_draft_tokens_and_steps_back_never_change_a_mask(load, matcher_for):
    tokenizer, rng = load("gemma"), random.Random(0)
    use = tool_use(TOOLS, "required", False)
    reply = ReplyFormat(reasoning=think.FORMATS[0], calls=CallRules(hermes.HERMES, use))
    starts = ["<think>a<tool_call></think>", "<tool"] * 2
    starts = [tokenizer.encode(text, add_special_tokens=False) for text in starts]
    steady, jumpy = (matcher_for("gemma", None, reply) for _ in range(2))
    paths = [walk(steady, tokenizer, seed, start) for seed, start in enumerate(starts)]
    for path in paths:
        *_, call = parts = ReplyReader(reply, str).push(
            tokenizer.decode(path), (), Finish.EOS_TOKEN
        )
        assert not any(isinstance(part, TextPart) for part in parts)
        jsonschema.validate(json.loads(call.text), SCHEMA)
        expected = [allowed(steady, path[:end]) for end in range(len(path) + 1)]
        for end in range(len(path) + 1):
            drafts = rng.choice([path[end : end + 5], [rng.randrange(tokenizer.vocab_size)]])
            jumpy.num_allowed(path[:end], drafts)
            jumpy.mask_after(path[:end] + drafts)
            assert allowed(jumpy, path[:end]) == expected[end]


@pytest.mark.parametrize("form", [*hermes.FORMATS, *llama3.FORMATS])
def test_under_auto_text_is_free_and_a_strict_call_is_not(load, matcher_for, form):
    tokenizer = load("gemma")
    calls = CallRules(form, tool_use(TOOLS, "auto", None))
    matcher = matcher_for("gemma", None, ReplyFormat(reasoning=think.FORMATS[0], calls=calls))
    key = "arguments" if form.opener else "parameters"

    def accepts(text):
        return tokenizer.eos_id in allowed(
            matcher, tokenizer.encode(text, add_special_tokens=False)
        )

    def call(arguments):
        text = f'{{"name": "f", "{key}": {arguments}}}'
        return f"So.<tool_call>\n{text}\n</tool_call>" if form.opener else text

    for thought in ("", "<think>hm <tool_call> {</think>\n\n"):
        assert accepts(thought + "<b>Hello {world}\n")
        assert accepts(thought + call('{"a": "", "b": 1}'))
        assert not accepts(thought + call('{"a": "", "b": 2}'))


def test_a_grammar_that_passed_its_limits_is_compiled_afresh(load, matcher_for):
    ids = load("smollm2").encode("a cat sat on a mat and ate a rat as a treat on a sea of tea")

    def first_fault():
        matcher = matcher_for("smollm2", Structured(regex="(.*[aeiou ].{40}){3}!"))
        return next(filter(None, (matcher.fault_after(ids[:n]) for n in range(len(ids)))))

    fault = first_fault()
    assert "after 0 tokens" not in fault
    assert first_fault() == fault

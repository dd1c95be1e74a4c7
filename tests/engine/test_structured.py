import pickle
import re
from dataclasses import replace

import pytest
from support.driving import open_engine, request, run
from support.random_models import build
from support.serving import MODEL

from truetoken.types import Finish, Grammar, Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

# Repeats invite drafts, and the grammar forbids some of those that the prompt suggests.
PROMPT = "red 12, blue 34, green 56, red 12, blue 34, green 56, red 12, blue 34, green 56,"
LIST = Grammar(lark='start: (" " ("red" | "blue" | "grey") " " /[1-5]{2}/ ","){5}', param="test")


def requests(engine):
    ids = engine.tokenizer.encode(PROMPT)
    return [
        request(
            ids,
            choice=choice,
            grammar=LIST,
            sampling=Sampling(temperature=temperature),
            logprobs=Logprobs(output=2, processed=True),
            stopping=Stopping(max_tokens=44),
        )
        for choice, temperature in enumerate((0.0, 0.8))
    ]


def replies(engine):
    copies = pickle.loads(pickle.dumps(requests(engine)))
    return [(reply.text, reply.tokens, reply.finish) for reply in run(engine, copies)]


@pytest.fixture(scope="module")
def plain():
    with open_engine(MODEL, threads=1, speculation=False) as engine:
        yield engine, replies(engine)


@pytest.mark.parametrize(
    ("config", "counter"),
    [
        ({}, "accepted_tokens"),
        ({"max_model_len": 96, "kv_cache_memory": 4_700_000}, "preemptions"),
    ],
)
def test_drafts_and_preemption_change_no_bit(plain, config, counter):
    with open_engine(MODEL, threads=1, **config) as engine:
        assert replies(engine) == plain[1]
        assert getattr(engine.stats(), counter) > 0
    assert {finish for *_, finish in plain[1]} == {Finish.EOS_TOKEN}


def test_a_draft_model_drafts_under_the_grammar(tmp_path):
    served = build(tmp_path / "served", hidden_size=256, intermediate_size=1024)
    grammar = Grammar(lark="start: /([a-c]xy[0-9]){12}/", param="test")
    asked = request([5, 6], grammar=grammar, logprobs=Logprobs(output=1))
    with open_engine(served, threads=1, speculation=False) as engine:
        (expected,) = run(engine, [asked])
    with open_engine(served, threads=1, draft_model=str(build(tmp_path / "draft"))) as engine:
        assert run(engine, [asked]) == [expected]
        assert engine.stats().accepted_tokens > 12


def test_an_encoder_decoder_model_keeps_to_a_grammar():
    with open_engine("google/flan-t5-small", threads=1) as engine:
        ids = engine.tokenizer.encode("At what temperature does liquid Nitrogen boil?")
        grammar = Grammar(lark='start: " " /[0-9]{2}/ " degrees C"', param="test")
        greedy = Sampling(temperature=0)
        (reply,) = run(engine, [request(ids, grammar=grammar, sampling=greedy, starts_text=True)])
    assert re.fullmatch(r"\d\d degrees C", reply.text)
    assert reply.finish is Finish.EOS_TOKEN


def test_a_failing_matcher_ends_its_own_request_alone(plain):
    engine, expected = plain
    sound = requests(engine)[0]
    endless = Grammar(lark='start: " red" loop\nloop: loop "a"', param="test")
    failed, kept = run(engine, [replace(sound, grammar=endless), sound])
    assert (failed.finish, failed.text) == (Finish.ERROR, " red")
    assert "the grammar cannot go on" in failed.error
    assert failed.is_callers_error
    assert kept.tokens == expected[0][1]

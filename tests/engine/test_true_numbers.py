"""The two central promises, on a real checkpoint."""

import hashlib
import struct
from dataclasses import replace

import pytest
import torch
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from transformers import AutoModelForCausalLM

from truetoken.types import Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Long enough to pass a segment of attention, and repetitive enough to be drafted.
PROMPT = [(i * 37 % 101) * 211 + 300 for i in range(262)]
ASKED = request(
    PROMPT,
    seed=5,
    sampling=Sampling(temperature=0.9, top_p=0.95, frequency_penalty=0.1),
    stopping=Stopping(max_tokens=20, ignore_eos=True),
    logprobs=Logprobs(prompt=3, output=3),
)
SHORT = replace(ASKED, prompt_ids=tuple(PROMPT[:3]), stopping=Stopping(max_tokens=3))


def bits(reply):
    return reply.text, reply.tokens, reply.prompt_scores


def others(count, length=30):
    stopping = Stopping(max_tokens=length, ignore_eos=True)
    return [request(range(900 + i, 905 + 9 * i), stopping=stopping) for i in range(count)]


@pytest.fixture(scope="module")
def engine():
    with open_engine(MODEL, speculation=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return run(engine, [ASKED])[0]


def test_logprobs_match_transformers(alone):
    ids = PROMPT + [token.id for token in alone.tokens]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
    scores = [*alone.prompt_scores[1:], *(token.score for token in alone.tokens)]
    for row, token, score in zip(rows, ids[1:], scores, strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [a.logprob for a in score.top] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-3
        )
        assert (row > row[token] + 1e-3).sum() < score.rank <= (row > row[token] - 1e-3).sum()


def test_the_bits_are_the_same_on_every_machine(alone):
    scores = [*alone.prompt_scores[1:], *(token.score for token in alone.tokens)]
    packed = b"".join(struct.pack("<di", score.logprob, score.rank) for score in scores)
    assert hashlib.sha256(packed).hexdigest()[:16] == "1eaf1cacba7db927"


def test_cached_in_a_batch_and_in_other_chunks(alone):
    with open_engine(MODEL, max_num_batched_tokens=100) as engine:
        first, _, _, again = run(engine, [ASKED, *others(2, length=5), ASKED])
    assert (first.cached_tokens, again.cached_tokens) == (0, len(PROMPT))
    assert bits(first) == bits(again) == bits(alone)


@pytest.mark.parametrize("isa", [name for name in INSTRUCTION_SETS if name != "wide"])
def test_each_instruction_set(engine, isa):
    with open_engine(MODEL, isa=isa) as other:
        assert bits(run(other, [SHORT])[0]) == bits(run(engine, [SHORT])[0])


def test_a_quoted_text_is_drafted():
    text = "The quick brown fox jumps over the lazy dog.\n" * 4 + "The quick"
    with open_engine(MODEL) as engine:
        asked = request(
            engine.tokenizer.encode(text),
            sampling=Sampling(temperature=0),
            stopping=Stopping(max_tokens=20),
        )
        run(engine, [asked])
        assert engine.stats().accepted_tokens >= 10


@pytest.mark.parametrize(
    ("choice", "limit"), [({"dtype": "bfloat16"}, 0.02), ({"quantization": "int8"}, 0.09)]
)
def test_faster_arithmetic_stays_close_and_repeats(engine, choice, limit):
    text = (
        "The tide was out when they reached the shore, and the boats lay on their sides in the "
        "mud. Nobody had thought to bring a lamp, so they sat on the wall and waited for the moon, "
        "talking of the winter and of what the fish would fetch at the market in town."
    )
    asked = replace(ASKED, prompt_ids=tuple(engine.tokenizer.encode(text)))
    exact = run(engine, [asked])[0].prompt_scores[1:]
    with open_engine(MODEL, max_num_batched_tokens=40, **choice) as fast:
        assert fast.card.fingerprint != engine.card.fingerprint
        (reply,) = run(fast, [asked])
        assert bits(run(fast, [*others(3), replace(asked, cache_salt="x")])[-1]) == bits(reply)
    errors = [
        abs(a.logprob - b.logprob) for a, b in zip(reply.prompt_scores[1:], exact, strict=True)
    ]
    assert 0 < sum(errors) / len(errors) <= limit

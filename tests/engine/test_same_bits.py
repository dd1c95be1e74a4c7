"""No scheduling, caching or speculation changes a bit, on any kind of layer."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.driving import generating, open_engine, request, run
from support.random_models import build

from truetoken.cluster.replay import Delivered
from truetoken.engine.cache.sizing import sequence_bytes
from truetoken.types import Logprobs, Sampling, Stopping, add_deltas

pytestmark = pytest.mark.slow

# Which stores each model uses, besides the blocks.
MODELS = {
    "llama": (False, False),
    "gpt_oss": (True, False),
    "qwen3_5_moe_text": (False, True),
    "lfm3": (True, True),
}
PROMPT = random.Random(0).choices(range(3, 250), k=290)  # past a segment of attention
ASKED = request(
    PROMPT,
    seed=5,
    sampling=Sampling(temperature=0.9, top_p=0.95, frequency_penalty=0.1),
    stopping=Stopping(max_tokens=40, ignore_eos=True),
    logprobs=Logprobs(prompt=3, output=3, entropy=True),
)
SCORING = {"stopping": Stopping(max_tokens=0), "logprobs": Logprobs(prompt=3, entropy=True)}


def bits(reply):
    return reply.text, reply.tokens, reply.prompt_scores


def others(count, length=30):
    stopping = Stopping(max_tokens=length, ignore_eos=True)
    return [request(range(9 + i, 14 + 9 * i), stopping=stopping) for i in range(count)]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return build(
        tmp_path_factory.mktemp(request.param, False), request.param, max_position_embeddings=400
    )


def opened(folder, **config):
    return open_engine(
        folder, **{"backend": "native", "threads": 1, "kv_cache_memory": 1 << 24, **config}
    )


@pytest.fixture
def engine(folder):
    with opened(folder) as engine:
        yield engine


@pytest.fixture(scope="module")
def cold(folder):
    """Answers a request alone, from nothing, in one chunk and without drafts."""
    with opened(folder, speculation=False, max_num_batched_tokens=400) as engine:
        shape = engine.backend.shape
        assert (shape.window > 0, shape.state_bytes > 0) == MODELS[folder.name]
        yield lambda asked: run(engine, [replace(asked, cache_salt=str(engine.stats().steps))])[0]


def test_batched(engine, cold):
    crowd = others(7)
    crowd.insert(3, ASKED)
    assert bits(run(engine, crowd)[3]) == bits(cold(ASKED))


@pytest.mark.parametrize(("chunk", "threads"), [(7, 2), (100, 5)])
def test_any_chunk_size_and_thread_count(folder, cold, chunk, threads):
    with opened(folder, max_num_batched_tokens=chunk, threads=threads) as engine:
        assert bits(run(engine, [ASKED])[0]) == bits(cold(ASKED))


def test_choices_and_a_repeat_share_one_prefill(engine, cold):
    choices = [replace(ASKED, choice=choice) for choice in range(3)]
    replies = run(engine, choices) + run(engine, choices)
    assert engine.stats().prefill_tokens == len(PROMPT)
    assert list(map(bits, replies)) == [bits(cold(one)) for one in choices] * 2


def test_scored_from_a_prefix_that_was_cached_without_scores(engine, cold):
    run(engine, [generating(PROMPT[:203], 1)])
    (reply,) = run(engine, [ASKED])
    assert reply.cached_tokens == 203
    assert bits(reply) == bits(cold(ASKED))


def test_generated_or_scored_afterwards(engine, cold):
    (reply,) = run(engine, [ASKED])
    scoring = request(PROMPT + [token.id for token in reply.tokens], **SCORING)
    for scored in (cold(scoring), *run(engine, [scoring])):
        assert list(scored.prompt_scores[len(PROMPT) :]) == [token.score for token in reply.tokens]


@pytest.mark.parametrize("num_kept", [286, 327], ids=["without the reply", "with most of it"])
def test_the_next_turn(engine, cold, num_kept):
    (reply,) = run(engine, [ASKED])
    kept = (PROMPT + [token.id for token in reply.tokens])[:num_kept]
    asked = replace(ASKED, prompt_ids=(*kept, *range(260, 270)))
    (next_turn,) = run(engine, [asked])
    assert num_kept - 16 < next_turn.cached_tokens <= num_kept
    assert bits(next_turn) == bits(cold(asked))


def test_preempted(folder, engine, cold):
    memory = sequence_bytes(engine.backend.shape, 400, 40)
    asked = [
        replace(
            ASKED, prompt_ids=PROMPT[n:][:40], stopping=Stopping(max_tokens=200, ignore_eos=True)
        )
        for n in range(4)
    ]
    with opened(
        folder,
        kv_cache_memory=memory + 2 * engine.backend.shape.state_bytes,
        max_num_batched_tokens=40,
    ) as small:
        replies = run(small, asked)
        assert small.stats().preemptions > 0
    assert list(map(bits, replies)) == [bits(cold(one)) for one in asked]


@pytest.mark.parametrize("with_draft_model", [False, True])
def test_speculation(folder, cold, with_draft_model):
    # With few tokens to choose from, the reply repeats itself, and some drafts are right.
    sampling = Sampling(temperature=0.3, frequency_penalty=0.3, allowed_token_ids=(40, 41, 42))
    asked = replace(ASKED, sampling=sampling, stopping=Stopping(max_tokens=100))
    with opened(folder, draft_model=str(folder) if with_draft_model else None) as engine:
        speculator = engine._scheduler._speculator
        speculator._step_cost = speculator._step_cost._replace(cheap_row=0.02, row=0.02)
        if with_draft_model:  # as cheap as a real draft model would be
            speculator._draft_model.cost = 0.02
        (reply,) = run(engine, [asked])
        assert 5 <= engine.stats().accepted_tokens < engine.stats().drafted_tokens
        assert not with_draft_model or speculator._draft_model._tree.roots
    assert bits(reply) == bits(cold(asked))


def test_another_replica_takes_over_in_the_middle_of_a_reply(folder, engine, cold):
    reply, deltas = Delivered(ASKED, 0.0), []
    number = engine.add(reply.attempt(0.0))
    while len(deltas) < 10:
        deltas += map(reply.accept, engine.step().values())
    engine.cancel(number)
    with opened(folder, max_num_batched_tokens=50) as other:
        other.add(reply.attempt(0.0))
        while other.busy:
            deltas += filter(None, map(reply.accept, other.step().values()))
    assert bits(add_deltas(deltas)) == bits(cold(ASKED))


def test_distributions_hold_the_scores_and_come_from_the_cache(engine, cold):
    scores = run(engine, [request(PROMPT, **SCORING)])[0].prompt_scores
    asked = request(
        PROMPT, stopping=Stopping(max_tokens=0), logprobs=Logprobs(distributions_from=200)
    )
    (reply,) = run(engine, [asked])
    assert reply.cached_tokens == len(PROMPT) - 1
    assert reply.distributions.tobytes() == cold(asked).distributions.tobytes()
    chosen = reply.distributions[range(89), PROMPT[201:]]
    assert (chosen == np.float32([score.logprob for score in scores[201:]])).all()


def test_hidden_states_are_the_same_in_any_chunks(folder, cold):
    asked = replace(ASKED, hidden_layers=(0, 1, 2))
    with opened(folder, max_num_batched_tokens=33) as engine:
        for reply in run(engine, [asked, *others(2), asked])[::3]:
            assert reply.hidden_states.tobytes() == cold(asked).hidden_states.tobytes()

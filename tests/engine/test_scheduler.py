import weakref
from dataclasses import astuple

import pytest
from support.driving import generating, request, run
from support.scripted import rows_computed, scripted_engine

from truetoken.batch import NO_TOKEN_LEFT, LogitsResult
from truetoken.types import Finish, Logprobs, Stopping


def scores_computed(engine):
    return sum(isinstance(r.token, int) for b in engine.backend.batches for r in b.queries)


def test_prompts_that_arrive_together_compute_and_score_their_prefix_once():
    engine, prefix = scripted_engine(), list(range(200, 301))
    prompts = [[*prefix, first, second] for first in (1, 2) for second in (3, 4)]
    replies = run(engine, [generating(p, 1, logprobs=Logprobs(prompt=1)) for p in prompts])
    assert rows_computed(engine) == 101 + 2 + 4
    assert scores_computed(engine) == 100 + 2 + 4
    assert sorted(reply.cached_tokens for reply in replies) == [0, 101, 102, 102]


def test_choices_share_their_prompt_and_a_repeat_computes_nothing():
    engine, prompt = scripted_engine(), range(200, 250)
    run(engine, [generating(prompt, 1, choice=choice) for choice in range(8)])
    assert rows_computed(engine) == 50
    scoring = generating(prompt, 0, logprobs=Logprobs(prompt=2))
    run(engine, [scoring] * 3)
    assert (rows_computed(engine), scores_computed(engine)) == (50, 49)


def test_an_identical_source_is_encoded_once():
    engine = scripted_engine(encoder=True)
    replies = run(engine, [generating(range(200, end), 2) for end in (240, 240, 239)])
    assert sum(len(batch.sources) for batch in engine.backend.batches) == 2
    assert [reply.cached_tokens for reply in replies] == [0, 40, 0]


def test_a_salt_keeps_caches_apart():
    engine = scripted_engine()
    salts = [None, "a", "a", "b"]
    replies = [run(engine, [generating(range(40), 1, cache_salt=salt)])[0] for salt in salts]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 40, 0]


def test_a_follower_takes_over_when_its_leader_leaves():
    engine = scripted_engine(budget=16)
    leader, follower = (engine.add(generating(range(100), 1)) for _ in range(2))
    engine.step()
    engine.step()
    engine.cancel(leader)
    assert steps_until_done(engine, follower) == 5
    assert rows_computed(engine) == 100


def steps_until_done(engine, number):
    for steps in range(1, 1000):
        if (delta := engine.step().get(number)) and delta.finish:
            return steps
    raise AssertionError("it never finished")


@pytest.mark.parametrize(
    "hog",
    [
        [([200 + i, *range(99)], 1) for i in range(300)],  # the budget
        [([200 + i], 400) for i in range(40)],  # the batch slots
        [([200 + i, *range(310)], 150) for i in range(12)],  # the blocks
    ],
)
def test_a_large_call_does_not_shut_out_a_small_one(hog):
    engine = scripted_engine(num_blocks=60)
    for prompt, count in hog:
        engine.add(generating(prompt, count, call_id="hog"))
    for _ in range(17):
        engine.step()
    assert steps_until_done(engine, engine.add(generating([9, 8, 7], 3))) <= 6


def test_a_cancelled_sequence_frees_its_blocks_at_once():
    engine = scripted_engine()
    number = engine.add(generating(range(40), 100))
    engine.step()
    assert engine.cancel(number).finish is Finish.CANCELLED
    assert not engine.busy
    assert engine.stats().num_free_blocks == engine.stats().num_blocks


def test_time_is_divided_between_the_queue_and_the_steps(monkeypatch):
    engine = scripted_engine(max_num_seqs=1, budget=16)
    monkeypatch.setattr("time.monotonic", lambda: 1.0 + len(engine.backend.batches))
    replies = run(engine, [generating(range(32), 3), generating([77], 1)])
    assert [astuple(reply.times) for reply in replies] == [(0, 2, 4), (4, 1, 1)]


def test_the_time_limit_counts_while_waiting():
    engine = scripted_engine(max_num_seqs=1)
    engine.add(generating([1], 100))
    late = engine.add(request([2], stopping=Stopping(max_time_s=1e-9)))
    assert engine.step()[late].finish is Finish.TIME_LIMIT


def test_a_fault_in_one_sequence_ends_it_alone(monkeypatch):
    engine = scripted_engine()
    read = engine.backend._read
    monkeypatch.setattr(
        engine.backend,
        "_read",
        lambda r: LogitsResult(0, None, "bad logits") if r.token[2:4] == (1, 2) else read(r),
    )
    good, bad = run(engine, [generating([5], 6, choice=choice) for choice in (0, 1)])
    assert (good.finish, len(good.tokens)) == (Finish.MAX_TOKENS, 6)
    assert (bad.finish, bad.error, len(bad.tokens)) == (Finish.ERROR, "bad logits", 2)


def test_a_step_looks_at_few_of_the_sequences_that_wait_for_one_prefix():
    engine = scripted_engine(max_num_seqs=4)
    for choice in range(500):
        engine.add(generating(range(40), 1, call_id="large", choice=choice))
    engine.step()
    assert sum(sequence.leader is not None for sequence in engine._sequences.values()) == 7


def test_a_dropped_engine_frees_its_model_without_the_garbage_collector():
    engine = scripted_engine(recurrent=True, window=20)
    run(engine, [generating(range(40), 20)])
    backend = weakref.ref(engine.backend)
    del engine
    assert backend() is None


@pytest.mark.parametrize(("fault", "is_callers"), [(NO_TOKEN_LEFT, True), ("bad logits", False)])
def test_options_that_leave_no_token_are_the_callers_error(monkeypatch, fault, is_callers):
    engine = scripted_engine()
    monkeypatch.setattr(engine.backend, "_read", lambda query: LogitsResult(0, None, fault))
    (reply,) = run(engine, [generating([5], 6)])
    assert (reply.finish, reply.is_callers_error) == (Finish.ERROR, is_callers)

import random
from collections import defaultdict

import pytest
from driving import request, run
from scripted import START, sampled, scored, scripted_engine

from truetoken.batch import LogitsResult
from truetoken.types import Finish, Logprobs, Stopping, add_deltas


def generating(prompt, count, **fields):
    return request(prompt, stopping=Stopping(max_tokens=count), **fields)


def rows_computed(engine):
    return sum(len(s.token_ids) for b in engine.backend.batches for s in (*b.spans, *b.sources))


def scores_computed(engine):
    return sum(isinstance(r.token, int) for b in engine.backend.batches for r in b.queries)


def random_request(rng, stems, encoder):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices([100, 101], k=rng.choice([0, 0, 3]))
    targets = encoder and rng.random() < 0.4
    return generating(
        prompt,
        0 if targets else rng.choice([0, 1, 5, 40]),
        call_id=str(rng.randrange(4)),
        choice=rng.randrange(2),
        cache_salt=rng.choice([None, None, "salt"]),
        target_ids=tuple(stem[: rng.randint(1, 35)]) if targets else (),
        logprobs=Logprobs(
            output=1, prompt=rng.choice([None, 0, 2]), prompt_start=rng.choice([0, 0, 9])
        ),
    )


def check_reply(asked, reply, encoder):
    source = asked.prompt_ids if encoder else ()
    tokens = (START, *asked.target_ids) if encoder else asked.prompt_ids
    if reply.finish is not Finish.CANCELLED:
        assert (reply.finish, len(reply.tokens)) == (Finish.MAX_TOKENS, asked.stopping.max_tokens)
        top, first = asked.logprobs.prompt, max(1, asked.logprobs.prompt_start + encoder)
        assert list(reply.prompt_scores) == [
            scored(source, tokens[:p], tokens[p], top) if p >= first else None
            for p in range(encoder, len(tokens) if top is not None else 0)
        ]
    for token in reply.tokens:
        assert token.id == sampled(source, tokens, asked.choice)
        assert token.score == scored(source, tokens, token.id, 1)
        tokens += (token.id,)


@pytest.mark.parametrize("encoder", [False, True])
@pytest.mark.parametrize("paged", [True, False])
def test_any_traffic_gets_right_answers_and_frees_every_block(encoder, paged):
    preemptions = accepted = 0
    for seed in range(60):
        rng = random.Random(seed)
        engine = scripted_engine(
            num_blocks=rng.choice([9, 12, 60]),
            context_len=112,
            max_num_seqs=rng.choice([1, 3, 8]),
            budget=rng.choice([1, 5, 16, 70]),
            speculation=paged and rng.random() < 0.5,
            encoder=encoder,
            paged=paged,
        )
        stems = [rng.choices([100, 101, 102], k=66) for _ in range(2)]
        asked, deltas, to_come = {}, defaultdict(list), 14
        for _ in range(20_000):
            while to_come and rng.random() < 0.4:
                one = random_request(rng, stems, encoder)
                asked[engine.add(one)], to_come = one, to_come - 1
            if asked and rng.random() < 0.02:
                number = rng.choice(list(asked))
                deltas[number] += filter(None, [engine.cancel(number)])
            for number, delta in engine.step().items():
                deltas[number].append(delta)
            if not to_come and not engine.busy:
                break
        assert not engine.busy, f"stuck with seed {seed}"
        for number, one in asked.items():
            assert sum(delta.finish is not None for delta in deltas[number]) == 1
            check_reply(one, add_deltas(deltas[number]), encoder)
        stats = engine.stats()
        assert stats.num_free_blocks == stats.num_blocks
        assert not engine.backend.lengths
        preemptions += stats.preemptions
        accepted += stats.accepted_tokens
    assert preemptions > 0
    assert (accepted > 0) == paged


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
    run(engine, [generating(range(32), 3), generating([77], 1)])
    stats = engine.stats()
    assert (stats.num_timed, stats.queued_seconds) == (2, 0 + 4)
    assert (stats.reading_seconds, stats.running_seconds) == (2 + 1, 4 + 1)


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

"""How much is computed again on models with recurrent layers or windows."""

import pytest
from support.driving import generating, run
from support.scripted import STATE_BYTES, rows_computed, scripted_engine, text

from truetoken.batch import NO_BLOCK
from truetoken.types import Logprobs

KINDS = {"hybrid": {"recurrent": True}, "window": {"window": 40}}
KINDS["both"] = KINDS["hybrid"] | KINDS["window"]
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def rows_for(engine, requests):
    before = engine.stats().prefill_tokens
    replies = run(engine, requests)
    return engine.stats().prefill_tokens - before, replies


@every_kind
@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.parametrize(
    ("dropped", "trimmed"),
    [(0, 0), (0, 2), (0, 15), (2, None), (15, None)],
    ids=["whole", "stop string", "long stop string", "reasoning", "long opening"],
)
def test_the_next_turn_computes_its_new_tokens_and_fewer_than_16_more(
    kind, speculation, dropped, trimmed
):
    """A template may trim a reply's end, or replace the reply and the tokens that opened it."""
    engine, prompt = scripted_engine(num_blocks=400, speculation=speculation, **kind), text(70)
    (reply,) = run(engine, [generating(prompt, 45)])
    for turn in range(1, 5):
        output = [token.id for token in reply.tokens]
        kept = prompt[:-dropped] if dropped else prompt + output[: len(output) - trimmed]
        new = [900 + turn, *text(20 + turn, turn)]
        prompt = kept + new
        rows, (reply,) = rows_for(engine, [generating(prompt, 40 + 3 * turn)])
        assert len(new) <= rows < len(new) + 16


@every_kind
@pytest.mark.parametrize("budget", [16, 64, 500])
def test_prompts_that_arrive_together_compute_each_prefix_once(kind, budget):
    engine = scripted_engine(budget=budget, **kind)
    prompts = [text(101) + text(30, a) + text(9, b) for a in (1, 2) for b in (3, 4)]
    requests = [generating(prompt, 3, choice=choice) for prompt in prompts for choice in range(3)]
    assert rows_for(engine, requests)[0] == 101 + 2 * 30 + 4 * 9


@every_kind
def test_a_cached_prompt_is_scored_or_answered_again_with_no_rows(kind):
    engine = scripted_engine(**kind)
    run(engine, [generating(text(200), 5)])
    scoring = [generating(text(length), 0, logprobs=Logprobs(prompt=1)) for length in (200, 77)]
    assert rows_for(engine, [*scoring, generating(text(200), 5, choice=1)])[0] == 0


@pytest.mark.parametrize("kind", [{}, *KINDS.values()])
def test_prompts_that_are_only_scored_share_a_prefix_that_fits_one_step(kind):
    prompts = [text(10) + text(4, name) for name in (1, 2, 3)]
    requests = [generating(prompt, 0, logprobs=Logprobs(prompt=0)) for prompt in prompts]
    assert rows_for(scripted_engine(**kind), requests)[0] == 10 + 3 * 3


def test_questions_after_the_same_examples_compute_them_little_more_than_once():
    engine, scoring = scripted_engine(num_blocks=600, recurrent=True), Logprobs(prompt=0)
    for question in range(1, 13):
        prompts = [text(400) + text(40, question) + text(4, 50 + answer) for answer in range(4)]
        run(engine, [generating(prompt, 0, logprobs=scoring) for prompt in prompts])
    # The second question goes on from the snapshot at 256, and leaves one where it parts.
    assert rows_computed(engine) == 400 + (400 - 256) + 12 * (40 + 4 * 3)


@every_kind
def test_a_preempted_sequence_goes_on_from_where_it_was(kind):
    engine = scripted_engine(max_num_seqs=2, **kind)
    for name in range(2):
        engine.add(generating(text(50, name), 30, call_id="large"))
    for _ in range(12):
        engine.step()
    run_out = engine.add(generating([5], 3))
    while engine.busy:
        engine.step()
    assert engine.cancel(run_out) is None
    assert (engine.stats().preemptions, engine.stats().prefill_tokens) == (1, 50 + 50 + 1 + 1)


def test_scoring_many_texts_does_not_evict_a_chats_snapshots():
    engine = scripted_engine(num_blocks=80, recurrent=True)
    run(engine, [generating(text(40), 5)])
    for name in range(1, 41):
        run(engine, [generating(text(10, name), 0, logprobs=Logprobs(prompt=0))])
    assert rows_for(engine, [generating(text(40), 5)])[0] == 0


def test_a_long_reply_leaves_few_snapshots():
    engine = scripted_engine(num_blocks=1000, recurrent=True)
    run(engine, [generating(text(40), 200)])
    # Two for the prompt, two near the reply's end, and its end.
    idle = [page.pool.page_bytes[page.store] for page in engine.pool.budget.high_priority]
    assert idle.count(STATE_BYTES) == 5


def test_a_window_holds_only_the_blocks_that_it_can_still_see():
    # The whole context would take 32 blocks of each kind.
    engine = scripted_engine(num_blocks=32 + 5, window=40, budget=16)
    number = engine.add(generating(text(300), 212))
    while not ((delta := engine.step().get(number)) and delta.finish):
        blocks = engine.backend.batches[-1].spans[0].window_blocks
        assert len(blocks) - blocks.count(NO_BLOCK) <= 4
    assert engine.stats().preemptions == 0


def test_passed_window_blocks_are_evicted_before_anyone_elses_cache():
    engine = scripted_engine(num_blocks=52, window=40, budget=16)
    run(engine, [generating(text(48, 1), 1)])
    run(engine, [generating(text(500, 2), 1)])
    assert rows_for(engine, [generating(text(48, 1), 1), generating(text(500, 2), 1)])[0] == 0

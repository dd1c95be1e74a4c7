"""Prompt lookup, and the choice of how many draft tokens to verify."""

from dataclasses import replace
from itertools import islice

import pytest
from support.driving import generating, run
from support.scripted import STEP_COST, scripted_engine

from truetoken.engine.speculation.prompt_lookup import PromptLookup
from truetoken.types import Sampling


def drafted(tokens, count, lookup=None):
    return list(islice((lookup or PromptLookup()).drafts(tokens), count))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 1, 2], [3, 4, 9]),
        ([1, 2, 3, 9, 2, 3, 8, 1, 2, 3], [9, 2, 3]),  # the longer match
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2]),  # the later match
        ([5, 5, 5], [5, 5, 5]),  # past the end of the text
        ([1, 2, 3, 1], []),
        ([0xD800, 200_000, 7, 0xD800, 200_000], [7, 0xD800, 200_000]),
    ],
)
def test_lookup_drafts_what_followed_the_latest_tokens(tokens, expected):
    assert [token for token, _ in drafted(tokens, 3)] == expected


def test_a_draft_is_likelier_after_a_longer_match():
    chances = [chance for _, chance in drafted([*range(20), 0, 1], 8)]
    assert chances == sorted(chances)
    assert chances[0] < 0.3 < 0.8 < chances[-1]


@pytest.mark.parametrize(("is_right", "low", "high"), [(True, 0.7, 1), (False, 0, 0.1)])
def test_lookup_learns_from_drafts_that_were_never_verified(is_right, low, high):
    lookup, tokens = PromptLookup(), []
    for n in range(10, 200, 10):
        tokens += [n, n + 1, n + 2, n + 3, n, n + 1]
        ((token, chance),) = drafted(tokens, 1, lookup)
        tokens.append(token if is_right else 0)
    assert low < chance < high


def stats_after(requests, **options):
    engine = scripted_engine(**options)
    replies = run(engine, requests)
    assert replies == run(scripted_engine(), requests)
    return engine.stats()


def test_drafts_save_steps_and_never_pass_the_limit():
    stats = stats_after([generating([5], 200)], speculation=True)
    assert stats.generated_tokens == 200 == stats.steps + stats.accepted_tokens
    assert stats.steps < 130


def test_a_full_batch_gets_no_drafts():
    requests = [generating([n], 40) for n in range(2 * STEP_COST.num_cheap_rows + 1)]
    assert stats_after(requests, speculation=True).drafted_tokens == 0


def test_the_backends_cost_of_a_row_decides(monkeypatch):
    monkeypatch.setattr("support.scripted.STEP_COST", STEP_COST._replace(cheap_row=1.0, row=1.0))
    assert stats_after([generating([5], 200)], speculation=True).drafted_tokens == 0


def draft_steps(asked, cost, vocab_size=1000):
    engine = scripted_engine(draft_cost=cost)
    model = engine._scheduler._speculator._draft_model
    model._vocab_size = vocab_size
    assert run(engine, [asked]) == run(scripted_engine(), [asked])
    return len(model._backend.batches)


def test_a_draft_model_runs_only_if_it_is_cheap_enough():
    assert draft_steps(generating([5], 60), cost=0.05) > 10
    assert draft_steps(generating([5], 60), cost=1.0) == 0


def test_a_draft_model_is_never_given_a_token_past_its_vocabulary():
    asked = generating([5], 60)
    assert draft_steps(asked, 0.05, vocab_size=900) > 10
    assert draft_steps(replace(asked, prompt_ids=(900,)), 0.05, vocab_size=900) == 0
    biased = replace(asked, sampling=Sampling(logit_bias=((900, 1.0),)))
    assert draft_steps(biased, 0.05, vocab_size=900) == 0


def test_a_draft_models_error_is_not_hidden(monkeypatch):
    engine = scripted_engine(draft_cost=0.05)
    backend = engine._scheduler._speculator._draft_model._backend
    monkeypatch.setattr(backend, "run", lambda batch: int("not a number"))
    with pytest.raises(ValueError, match="not a number"):
        run(engine, [generating([5], 60)])

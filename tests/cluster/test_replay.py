import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.driving import request
from support.scripted import scripted_engine

from truetoken.cluster.replay import Delivered
from truetoken.types import Delta, Finish, Logprobs, OutputToken, Stopping, TokenScore, add_deltas

ANY = request([1])


@functools.cache
def true_deltas():
    """A real engine's, with text held back for a stop string that never quite comes."""
    engine = scripted_engine()
    piece = engine.tokenizer.decode([100])
    stopping = Stopping(max_tokens=30, strings=(piece + "never",))
    engine.add(request(range(20, 40), stopping=stopping, logprobs=Logprobs(output=1, prompt=1)))
    deltas = []
    while engine.busy:
        deltas += engine.step().values()
    return deltas


def merged(deltas, cuts):
    edges = sorted({0, len(deltas), *(cut for cut in cuts if cut < len(deltas))})
    return [add_deltas(deltas[start:end]) for start, end in itertools.pairwise(edges)]


def attempts(*runs):
    reply, delivered = Delivered(ANY, 0.0), []
    for deltas in runs:
        reply.attempt(0.0)
        delivered += filter(None, map(reply.accept, deltas))
    return delivered


cut_sets = st.sets(st.integers(0, 30))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 29), cut_sets), max_size=3), cut_sets)
def test_attempts_add_up_to_the_reply_however_they_are_cut(failures, cuts):
    truth = true_deltas()
    failed = [merged(truth[:length], own_cuts) for length, own_cuts in failures]
    delivered = attempts(*failed, merged(truth, cuts))
    assert add_deltas(delivered) == add_deltas(truth)
    assert delivered[0].prompt_scores
    assert not any(delta.prompt_scores for delta in delivered[1:])


def said(text, logprob=-1.0, **fields):
    tokens = tuple(OutputToken(ord(c), c.encode(), 0, TokenScore(logprob, 1)) for c in text)
    return Delta(text, tokens, **fields)


@pytest.mark.parametrize(
    "replayed",
    [
        said("axcd"),
        said("abcd", logprob=-1.0000001),
        said("abcd")._replace(text="abxd"),
        said("abcd")._replace(text="ab"),
        said("abcd", prompt_scores=(None, TokenScore(-2.5, 1))),
        said("ab", finish=Finish.EOS_TOKEN),
    ],
)
def test_a_replay_that_differs_is_an_error_and_adds_nothing(replayed):
    first, last = attempts([said("abc")], [replayed])
    assert first == said("abc")
    assert (last.finish, last.text, last.tokens) == (Finish.ERROR, "", ())


def test_cached_tokens_may_differ():
    delivered = attempts([said("a", cached_tokens=16)], [said("ab", cached_tokens=3)])
    assert delivered == [said("a", cached_tokens=16), said("b")]


@pytest.mark.parametrize("cut_off", [Delta(), said("a"), said("a")._replace(text="a\ufffd")])
def test_time_may_run_out_before_the_replay_has_caught_up(cut_off):
    first = said("abc", prompt_scores=(None,))
    replayed = cut_off._replace(finish=Finish.TIME_LIMIT)
    assert attempts([first], [replayed]) == [first, Delta(finish=Finish.TIME_LIMIT)]


def test_the_time_limit_keeps_counting():
    reply = Delivered(request([1], stopping=Stopping(max_time_s=10.0)), submitted_at=100.0)
    assert [reply.attempt(now).stopping.max_time_s for now in (100, 107, 120)] == [10, 3, 0]

"""The native sampler against a plain NumPy twin."""

from collections import Counter

import numpy as np
import pytest
from support.driving import INSTRUCTION_SETS

from truetoken.batch import NO_TOKEN_LEFT, LogitsQuery, SampleSpec
from truetoken.kernels._native import Kernels
from truetoken.kernels.logits import read_logits
from truetoken.types import Sampling

KERNELS = [Kernels(name, 2, True) for name in INSTRUCTION_SETS]


def read(logits, token, num_top=0, listed=()):
    rows = np.array([logits], np.float32)
    first, *rest = (
        read_logits(k, rows, [LogitsQuery(0, token, num_top, listed)])[0] for k in KERNELS
    )
    assert all(result == first for result in rest)
    return first


def log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())


def keep_mass(x, order, mass):
    x[order[np.searchsorted(np.exp(log_softmax(x))[order].cumsum(), mass) + 1 :]] = -np.inf


def twin(logits, draw):
    x, options = logits.astype(np.float64), draw.sampling
    for token, bias in options.logit_bias:
        x[token] += bias
    if options.allowed_token_ids:
        x[np.setdiff1d(np.arange(len(x)), options.allowed_token_ids)] = -np.inf
    if draw.mask is not None:
        x[np.unpackbits(draw.mask.view(np.uint8), bitorder="little")[: len(x)] == 0] = -np.inf
    x[list(draw.banned)] = -np.inf
    for token in set(draw.history):
        x[token] *= 1 / options.repetition_penalty if x[token] > 0 else options.repetition_penalty
    for token, count in Counter(draw.history[len(draw.history) - draw.position :]).items():
        x[token] -= options.frequency_penalty * count + options.presence_penalty
    for token in draw.boosted:
        x[token] += abs(x[token]) * draw.boost if np.isfinite(x[token]) else 0
    x /= options.temperature
    x[np.exp(x - x.max()) < options.min_p] = -np.inf
    order = np.argsort(-x, kind="stable")
    x[order[options.top_k or len(x) :]] = -np.inf
    if options.top_p < 1:
        keep_mass(x, order, options.top_p)
    if options.typical_p < 1:
        logprobs = log_softmax(x)
        kept = logprobs[np.isfinite(x)]
        distances = np.abs(logprobs - (np.exp(kept) * kept).sum())
        keep_mass(x, np.argsort(distances, kind="stable"), options.typical_p)
    return log_softmax(x)


@pytest.mark.parametrize("seed", range(80))
def test_any_mix_of_options_gives_the_twins_distribution(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([37, 520, 1301]))
    logits = rng.uniform(-5, 5, size).astype(np.float32)

    def maybe(**options):
        return {name: value for name, value in options.items() if rng.random() < 0.4}

    sampling = maybe(
        temperature=rng.uniform(0.9, 2),
        top_k=int(rng.integers(1, 60)),
        top_p=rng.uniform(0, 1),
        min_p=rng.uniform(0, 0.3),
        typical_p=rng.uniform(0.1, 1),
        repetition_penalty=1.3,
        presence_penalty=0.4,
        frequency_penalty=-0.2,
        logit_bias=((3, 2.5), (8, -1.0)),
        allowed_token_ids=tuple(range(0, size, 2)),
    )
    mask = rng.integers(-(2**31), 2**31, size // 32 + 1).astype(np.int32)
    extras = maybe(banned=[2, 4], mask=mask, boosted=[6])
    history = rng.integers(0, 12, 15).tolist()
    draw = SampleSpec(
        Sampling(**sampling), seed, 0, 6, history, boost=0.5, processed=True, **extras
    )
    result = read(logits, draw, num_top=size)
    expected = twin(logits, draw)
    assert [a.logprob for a in sorted(result.score.top)] == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(expected[result.token_id])
    raw = read(logits, draw._replace(processed=False))
    assert raw.token_id == result.token_id
    assert raw.score.logprob == pytest.approx(log_softmax(logits)[raw.token_id], abs=1e-5)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=2, top_k=3)])
@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_tokens_come_as_often_as_they_should(sampling, varied):
    logits, count = np.full(1100, -30, np.float32), 4000
    logits[[5, 511, 512, 1099]] = [0, 1, -1, 0.5]
    draw = SampleSpec(sampling, 0, 0, 0)
    queries = [LogitsQuery(0, draw._replace(**{varied: i})) for i in range(count)]
    results = read_logits(KERNELS[0], np.tile(logits, (count, 1)), queries)
    seen = np.bincount([result.token_id for result in results], minlength=len(logits))
    assert seen / count == pytest.approx(np.exp(twin(logits, draw)), abs=0.03)


def test_ties_go_to_the_lowest_id():
    logits = [0.0] * 20 + [2.0, 1.0, 2.0, 2.0]
    for sampling in (Sampling(temperature=0), Sampling(top_p=0), Sampling(top_k=1)):
        assert read(logits, SampleSpec(sampling, 1, 0, 0)).token_id == 20
    score = read(logits, 22, num_top=5, listed=[1, 23]).score
    assert (score.rank, [a.id for a in score.top]) == (2, [20, 22, 23, 21, 0])
    assert [(a.id, a.rank) for a in score.listed] == [(1, 6), (23, 3)]
    assert score.logprob == score.top[1].logprob


def test_a_huge_vocabulary_loses_none_of_its_tail():
    logits = np.full(262_144, -17.0)
    logits[0] = 0
    assert read(logits, 0).score.logprob == pytest.approx(log_softmax(logits)[0], abs=1e-5)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(repetition_penalty=1e-300, typical_p=0.5),
        Sampling(repetition_penalty=1e300, top_p=0.5),
        Sampling(temperature=1e300, min_p=1),
        Sampling(temperature=1e-5, top_k=2**80),
    ],
)
def test_extreme_options_still_draw_a_token(sampling):
    result = read(
        [1.0, -2.0, 3.0], SampleSpec(sampling, 0, 0, 1, [0, 1], processed=True), num_top=3
    )
    assert result.fault is None
    assert -np.inf < result.score.logprob <= 0


def test_nothing_to_choose_from_is_a_fault():
    assert "not finite" in read([0.0, np.nan], 0).fault
    assert read([0.0, 1.0], SampleSpec(Sampling(), 0, 0, 0, banned=[0, 1])).fault == NO_TOKEN_LEFT


@pytest.mark.parametrize("temperature", [1.0, 0.3, 2.5])
def test_entropy_and_the_whole_distribution_at_a_temperature(temperature):
    logits = np.random.default_rng(3).normal(0, 4, 1301).astype(np.float32)
    logits[17] = -np.inf
    scaled = logits.astype(np.float64) / temperature
    expected = scaled - np.logaddexp.reduce(scaled)
    possible = np.delete(expected, 17)
    seen = set()
    for kernels in KERNELS:
        row = np.empty(len(logits), np.float32)
        spec = SampleSpec(Sampling(temperature=temperature), 0, 0, 0, processed=temperature != 1)
        queries = [
            LogitsQuery(0, 5, len(logits), entropy=True, temperature=temperature),
            LogitsQuery(0, 0, temperature=temperature, distribution_out=row),
            LogitsQuery(0, spec, len(logits), entropy=True),
        ]
        given, _, generated = read_logits(kernels, np.tile(logits, (3, 1)), queries)
        score = given.score
        assert row == pytest.approx(expected, abs=1e-4)
        assert score.entropy == pytest.approx(-np.exp(possible) @ possible, abs=1e-5)
        assert all(row[a.id] == np.float32(a.logprob) for a in score.top)
        assert (generated.score.top, generated.score.entropy) == (score.top, score.entropy)
        seen.add((score.entropy, row.tobytes()))
    assert len(seen) == 1


@pytest.mark.parametrize(
    "row", [np.empty(9, np.float32), np.empty(10), np.empty(20, np.float32)[::2]]
)
def test_a_distribution_is_written_only_where_it_fits(row):
    with pytest.raises(ValueError, match="distribution"):
        read_logits(
            KERNELS[0], np.zeros((1, 10), np.float32), [LogitsQuery(0, 0, distribution_out=row)]
        )

"""`LLM.compare`, against the two models' own distributions."""

import json

import numpy as np
import pytest
from support.tiny_model import tiny_model

from truetoken import LLM, InvalidRequestError

TEXTS = ["Où est le chat?", "Il dort. " * 8]


@pytest.fixture(scope="module")
def other():
    with LLM(tiny_model("other"), threads=1) as llm:
        yield llm


def test_the_figures_follow_from_the_distributions(small, other):
    text = "\n\n".join(TEXTS)
    p, q = (llm.distributions(f"</s>{text}")[:-1].astype(float) for llm in (small, other))
    divergences, found = (np.exp(p) * (p - q)).sum(1), small.compare(other, iter(TEXTS))
    assert (found.kl_mean, found.kl_max) == pytest.approx((divergences.mean(), divergences.max()))
    assert found.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).mean())
    for fit, llm in ((found.a, small), (found.b, other)):
        [score] = llm.score("", [text])
        assert (fit.start_token, fit.tokens) == ("</s>", len(score.tokens))
        assert fit.perplexity == pytest.approx(score.perplexity)
    assert found == small.compare(other, text)
    assert json.loads(found.to_json())["kl_mean"] == found.kl_mean
    assert "<svg" in found.to_html()
    assert small.compare(small, text).kl_mean == 0


def test_windows_and_the_start_token_are_those_of_score(small, other):
    for rules in ({"window": 16, "stride": 5}, {"start_token": False}, {"start_token": "a"}):
        [score] = other.score("", TEXTS[1:], **rules)
        found = small.compare(other, TEXTS[1], **rules).b
        assert (found.start_token, found.tokens) == (score.start_token, len(score.tokens))
        assert found.perplexity == pytest.approx(score.perplexity)
        assert found.bits_per_byte == pytest.approx(score.bits_per_byte)


def test_a_mistake_is_named(small, other):
    for arguments, words in [(("m", "a"), "other must be an LLM"), ((other, []), "texts")]:
        with pytest.raises(InvalidRequestError, match=words):
            small.compare(*arguments)

"""The defaults of `classify`."""

import itertools

import pytest
from support.serving import MODEL
from support.tiny_model import tiny_model

from truetoken import LLM, InvalidRequestError

LABELS = ["art", "art history", "sport"]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "options",
    [{}, {"prompt": "{labels}? {text}:"}, {"normalize": "tokens", "calibrate": True}],
    ids=["default", "listed", "normalised"],
)
def test_the_order_of_labels_changes_no_bit(llm, options):
    first, *others = (llm.classify("a", x, **options) for x in itertools.permutations(LABELS))
    assert others == [first] * 5
    assert list(others[-1].probabilities) == LABELS[::-1]


def test_the_default_prompt_loses_half_of_its_bias(llm):
    own, bias = (llm.classify(text, LABELS, calibrate=False).probabilities for text in ("a", "N/A"))
    weights = [own[label] / bias[label] ** 0.5 for label in LABELS]
    found = llm.classify("a", LABELS).probabilities
    assert list(found.values()) == pytest.approx([weight / sum(weights) for weight in weights])


def test_the_default_prompt_ignores_letter_case_unless_it_tells_labels_apart(llm):
    upper, lower = llm.classify("a", [label.upper() for label in LABELS]), llm.classify("a", LABELS)
    assert upper.probabilities == {x.upper(): p for x, p in lower.probabilities.items()}
    assert upper.label == lower.label.upper()
    assert len(set(llm.classify("a", ["us", "US"]).logprobs.values())) == 2


def test_a_prompt_that_fills_the_context_is_no_fault_of_the_texts(small):
    with pytest.raises(InvalidRequestError, match="prompt leaves no room for a text"):
        small.classify("a", LABELS, prompt="-" * 600 + "{text}")


@pytest.mark.slow
def test_the_default_labels_plain_cases_rightly():
    topics = {
        "Parliament will vote on the budget next week.": "politics",
        "Whisk the eggs, then fold in the flour.": "cooking",
        "The striker scored twice in the final.": "sport",
    }
    moods = {"A dull, clumsy mess.": "negative", "A joy from start to finish.": "positive"}
    with LLM(MODEL, threads=1) as real:
        for cases in (topics, moods):
            results = real.classify(list(cases), list(cases.values()))
            assert {result.text: result.label for result in results} == cases

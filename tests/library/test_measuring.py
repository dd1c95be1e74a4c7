"""Distributions, hidden states, entropy, windows, words and labels, against transformers."""

import json
import math
import re

import numpy as np
import pytest
import torch
from support import random_models
from support.serving import MODEL

from truetoken import LLM, InvalidRequestError

# The tiny model's tokens are bytes, and its texts are no words.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*joined with no space")]

TEXT = "Où  est\nle chat, 猫?"
START = random_models.BOS_ID


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, threads=1, max_model_len=400) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return random_models.load_reference(tiny_folder).double()


def rows_of(reference, ids, temperature=1):
    logprobs = torch.from_numpy(random_models.reference_logprobs(reference, list(ids)))
    return (logprobs / temperature).log_softmax(-1).numpy()


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("temperature", [None, 0.7])
def test_distributions_hold_the_bits_of_scores_and_entropy_is_theirs(llm, reference, temperature):
    ids = llm.tokenize(TEXT)
    rows = llm.distributions(TEXT, temperature=temperature)
    assert (rows.dtype, rows.shape) == (np.float32, (len(ids), random_models.VOCAB_SIZE))
    [score] = llm.score(ids[:1], [ids[1:]], entropy=True, temperature=temperature)
    scored = np.array([token.logprob for token in score.tokens], np.float32)
    assert rows[range(len(ids) - 1), ids[1:]].tobytes() == scored.tobytes()
    assert llm.distributions(ids, temperature=temperature).tobytes() == rows.tobytes()
    expected = rows_of(reference, ids, temperature or 1)
    close(rows, expected)
    close([token.entropy for token in score.tokens], -(np.exp(expected) * expected).sum(1)[:-1])
    ranks = [1 + (row > row[i]).sum() for row, i in zip(expected, ids[1:], strict=False)]
    assert [token.rank for token in score.tokens] == ranks


def test_generated_tokens_have_the_entropy_of_scored_ones(llm):
    reply = llm.generate("a", max_tokens=3, seed=0, entropy=True, temperature=2)
    [score] = llm.score("a", [[token.id for token in reply.tokens]], entropy=True)
    assert reply.tokens == score.tokens
    assert reply.tokens[0].entropy > 0
    assert llm.score("a", ["b"])[0].tokens[0].entropy is None


def test_hidden_states_are_those_of_transformers(llm, reference):
    with torch.no_grad():
        output = reference(torch.tensor([llm.tokenize(TEXT)]), output_hidden_states=True)
    states = llm.hidden_states(TEXT)
    close(states, torch.cat(output.hidden_states).numpy())
    assert np.array_equal(llm.hidden_states(TEXT, [-1, 0, 2]), states[[2, 0, 2]])
    assert np.array_equal(llm.hidden_states(TEXT, layers=1), states[1])


def test_tokens_go_both_ways(llm):
    assert llm.detokenize(llm.tokenize(TEXT)) == TEXT
    chat = [{"role": "user", "content": "Hi"}]
    assert [llm.detokenize(ids) for ids in llm.tokenize([chat, "a"])] == [
        "user: Hi</s>assistant:",
        "a",
    ]


@pytest.mark.parametrize(("window", "stride"), [(8, None), (8, 3), (5, 1), (None, 100)])
def test_windows_score_each_token_once_after_as_many_as_fit(llm, reference, window, stride):
    text = TEXT * (1 if window else 25)
    ids, size = [START, *llm.tokenize(text)], window or llm.max_model_len
    expected = []
    for end in (*range(size, len(ids), stride or size - 1), len(ids)):
        part = ids[end - size : end]
        logprobs = rows_of(reference, part)[range(size - 1), part[1:]]
        expected += list(logprobs[len(expected) + 1 - end :])
    [score] = llm.score("", [text], window=window, stride=stride)
    close([token.logprob for token in score.tokens], expected)
    assert score.bits_per_byte == -score.logprob / math.log(2) / len(text.encode())


def test_words_have_their_spans_and_their_tokens_sums(llm, reference):
    result = llm.score_words(f" {TEXT} ", start_token="\n")
    spans = [(match[0], *match.span()) for match in re.finditer(r"\S+", f" {TEXT} ")]
    assert [(word.text, word.start, word.end) for word in result] == spans
    ids = llm.tokenize(f"\n {TEXT}")
    logprobs = rows_of(reference, ids)[range(len(ids) - 1), ids[1:]]
    ends = [len(f" {TEXT}"[:end].encode()) for *_, end in spans]
    close([word.logprob for word in result], np.add.reduceat(logprobs, [0, *ends[:-1]]))
    assert [len(words) for words in llm.score_words(["", " ", "a b"])] == [0, 0, 2]


@pytest.mark.parametrize("text", [TEXT, "to be " * 50 + "x"], ids=["short", "in-two-blocks"])
def test_corrected_words_end_with_the_space_after_them(llm, reference, text):
    ids = [START, *llm.tokenize(text)]
    rows = rows_of(reference, ids)
    spaces, eos = llm.tokenize(" \t\n\r\x0b\x0c"), random_models.EOS_ID
    ends = np.log(np.exp(rows[:, [*spaces, eos]]).sum(1))
    no_space = np.log(1 - np.exp(rows[0, spaces]).sum())
    # Of the words so far, and of there being no more to the last of them.
    totals = np.cumsum([0, *rows[range(len(ids) - 1), ids[1:]]]) + ends - no_space
    counts = [len(text[: match.end()].encode()) for match in re.finditer(r"\S+", text)]
    result = llm.score_words(text, correct_spaces=True)
    close([word.logprob for word in result], np.diff([0, *totals[counts]]))


def test_a_corrected_word_is_as_in_a_text_that_starts_with_its_window(llm):
    rolled = llm.score_words("ab cd ef gh", correct_spaces=True, window=6, stride=1)
    ids = llm.tokenize("ab cd ef gh")
    spaces = [*llm.tokenize(" \t\n\r\x0b\x0c"), random_models.EOS_ID]
    before, after = (llm.distributions(part)[-1, spaces] for part in (ids[3:8], ids[5:]))
    own = sum(token.logprob for token in rolled.words[-1].tokens)
    close(rolled.words[-1].logprob, own + np.log(np.exp(after).sum() / np.exp(before).sum()))


def test_each_question_has_its_own_choices(llm):
    chat = [{"role": "user", "content": "Hi"}]
    questions = [("a", ["b", "c"]), (chat, ["d"]), ([5, 6], []), (np.array([7]), [[8], "e"])]
    assert llm.score_choices(questions) == [llm.score(*question) for question in questions]


def test_labels_get_the_shares_of_their_scores(llm):
    labels, prompt = ["yes ", "nope"], "{labels}? {text} {x}:"

    def logprobs(text):
        scores = llm.score(f"nope, yes? {text} {{x}}:", [" yes", " nope"])
        return np.array([score.logprob for score in scores])

    own = logprobs("{labels}")
    for options, values in [
        ({}, own),
        ({"normalize": "tokens"}, own / [4, 5]),
        ({"normalize": "characters"}, own / [3, 4]),
        ({"calibrate": True}, own - logprobs("N/A")),
        ({"calibrate": "", "normalize": "tokens"}, (own - logprobs("")) / [4, 5]),
    ]:
        [result] = llm.classify(["{labels}"], labels, prompt=prompt, **options)
        shares = np.exp(values) / np.exp(values).sum()
        assert result.probabilities == pytest.approx(dict(zip(labels, shares, strict=True)))
        assert (result.label, list(result.logprobs.values())) == (labels[shares.argmax()], [*own])
    result = llm.classify("a", labels, prompt=[{"role": "user", "content": "Is {text}?"}])
    scores = llm.score([{"role": "user", "content": "Is a?"}], ["yes", "nope"])
    assert list(result.logprobs.values()) == [score.logprob for score in scores]


def test_a_label_that_starts_another_leaves_it_its_probability():
    labels, prompt = ["New", "New York", "New York City", "Paris"], "The {text} is in"
    with LLM(MODEL) as real:
        result = real.classify("Empire State Building", labels, prompt=prompt)
    new, york, city, paris = np.exp(list(result.logprobs.values()))
    shares = np.array([new - york, york - city, city, paris]) / (new + paris)
    assert list(result.probabilities.values()) == pytest.approx(shares)
    assert result.label.startswith("New York")


def test_results_become_json_rows_and_harmless_html(llm):
    import pandas

    text = "<i>é\n b"
    results = [
        llm.score("a", [text], entropy=True, top_logprobs=1)[0],
        llm.generate("a", choice=[text]),
        llm.score_words(text, entropy=True),
        llm.classify(text, ["<i>", "b"], prompt="{text}:"),
    ]
    for result in results:
        assert json.loads(result.to_json()) == result.to_dict()
        assert result.to_dict()["text"] == text
        logprobs = result.to_dict().get("logprobs") or {"": result.logprob}
        assert pandas.DataFrame(result.to_rows())["logprob"].sum() == pytest.approx(
            sum(logprobs.values())
        )
        assert "&lt;" in result._repr_html_()
        assert "<i>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.score("a", ["b"], temperature=0), "temperature must"),
        (lambda m: m.score("", ["b" * 400]), "rolling windows with stride"),
        (lambda m: m.score("", ["b"], window=4, stride=4), "stride must be .* 1 to 3"),
        (lambda m: m.score("", ["b"], window=401), "window must"),
        (lambda m: m.score([{"role": "user", "content": ""}], ["b"], start_token=2), "messages"),
        (lambda m: m.score_words("a", start_token="ab"), "start_token must be one token"),
        (lambda m: m.score_words(["a", None]), "item 1: text must be a text"),
        (lambda m: m.score_choices(["ab"]), "questions must be pairs"),
        (lambda m: m.score_choices([("a", ["b"]), ("a", [""])]), "item 1: .* is empty"),
        (lambda m: m.distributions(""), "prompt is empty"),
        (lambda m: m.distributions("a" * 401), "has 401 tokens"),
        (lambda m: m.distributions(["a", ""]), "item 1: prompt is empty"),
        (lambda m: m.distributions([999]), "not a token id"),
        (lambda m: m.hidden_states("a", 3), "layers must be an integer from -3 to 2"),
        (lambda m: m.classify("a", ["x", "x "]), "two or more different"),
        (lambda m: m.classify("a", ["x", "y"], prompt="{}"), "must hold {text}"),
        (lambda m: m.classify("a", ["x", "y"], normalize=True), "normalize must"),
    ],
)
def test_a_mistake_is_named(llm, call, words):
    with pytest.raises(InvalidRequestError, match=words):
        call(llm)

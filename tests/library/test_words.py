"""Words after a context, the caller's spans, windows, and the token that a text starts from."""

import math

import pytest
from support.serving import MODEL

from truetoken import LLM, InvalidRequestError, TruetokenWarning

TEXT = "Où est le chat, 猫?"


@pytest.fixture(scope="module")
def real():
    with LLM(MODEL, threads=1) as llm:
        yield llm


def logprobs(items):
    return [item.logprob for item in items]


def test_words_after_a_context_are_as_in_the_whole_text(small):
    whole = small.score_words(f"Dis-moi: {TEXT}").words[1:]
    result = small.score_words(f" {TEXT}", context="Dis-moi:", start_token="</s>")
    assert logprobs(result) == logprobs(whole)
    assert [word.context_tokens for word in result] == [word.context_tokens for word in whole]
    assert all(result.text[word.start : word.end] == word.text for word in result)
    each = small.score_words([" a", " b"], context=["x", "y"])
    assert each == [small.score_words(" a", context="x"), small.score_words(" b", context="y")]


def test_spans_are_offsets_or_pieces_of_the_text(small):
    words = small.score_words(TEXT).words
    result = small.score_words(TEXT, spans=["Où est", "chat", ",", (16, 17)])
    assert [(x.text, x.start) for x in result] == [
        ("Où est", 0),
        ("chat", 10),
        (",", 14),
        ("猫", 16),
    ]
    first, cat, comma, _ = logprobs(result)
    assert (first, cat + comma) == pytest.approx((sum(logprobs(words[:2])), words[3].logprob))
    assert len(result.words[-1].tokens) == 1 + len("猫".encode())


@pytest.mark.parametrize(
    ("text", "spans", "starts"),
    [
        ("A woman, manly, met a man.", ["man"], [22]),
        ("unhappy un happy", ["un", "happy", "un"], [0, 2, 8]),
        ("黑猫 猫", ["猫"], [1]),
    ],
)
def test_pieces_are_whole_words_where_they_can_be(small, text, spans, starts):
    assert [word.start for word in small.score_words(text, spans=spans)] == starts


@pytest.mark.parametrize(
    "spans", [["chat", "est"], [(3, 6), (5, 8)], [(4, 4)], [(0, 99)], [" "], [5], [(0.5, 2)]]
)
def test_a_bad_span_is_named(small, spans):
    with pytest.raises(InvalidRequestError, match=rf"spans\[{len(spans) - 1}\] must"):
        small.score_words(TEXT, spans=spans)


def test_each_word_of_a_long_text_has_half_a_window_and_says_how_much(small):
    text = " ".join(map(str, range(500)))
    result, ids = small.score_words(text), small.tokenize(f"</s>{text}")
    late = [word for word in result if word.start > small.max_model_len]
    assert 0 <= min(word.context_tokens for word in late) - small.max_model_len // 2 < len(" 499")
    for token in result.tokens[::97]:
        position = 1 + token.start
        [alone] = small.score(ids[position - token.context_tokens : position], [[token.id]])
        assert alone.logprob == token.logprob


def test_only_the_end_of_a_huge_context_is_read(small):
    context = " ".join(map(str, range(40_000)))
    assert small.score_words(" a", context=context) == small.score_words(
        " a", context=context[-600:]
    )


def test_the_start_token_can_be_chosen_or_left_out(small):
    default, chosen = small.score_words("a b"), small.score_words("a b", start_token="\n")
    assert (default.start_token, chosen.start_token) == ("</s>", "\n")
    assert chosen.tokens == small.score(small.tokenize("\n"), ["a b"])[0].tokens
    for option in ({"start_token": False}, {"start_token": "none"}, {"add_special_tokens": False}):
        first, second = result = small.score_words("a b", **option)
        assert (result.start_token, first.context_tokens) == (None, None)
        assert math.isnan(first.logprob)
        [score] = small.score("", ["a b"], **option)
        assert score.unscored == "a"
        assert score.logprob == second.logprob == small.score("a", [" b"])[0].logprob


def test_a_word_names_a_start_token_that_opens_a_context_too(small):
    whole = small.score_words("a b").words[1]
    assert small.score_words(" b", context="a").start_token is None
    for given in (True, "document", "EOS"):
        assert small.score_words(" b", context="a", start_token=given).logprob == whole.logprob
    with pytest.raises(InvalidRequestError, match="has no bos token"):
        small.score_words("a", start_token="bos")


def test_a_table_is_refused_and_its_column_is_taken(small):
    import pandas

    table = pandas.DataFrame({"text": ["a b", "c"]})
    for call in (small.score_words, small.generate, lambda texts: small.score("", texts)):
        with pytest.raises(InvalidRequestError, match="one column of a table"):
            call(table)
    assert [len(words) for words in small.score_words(table["text"])] == [2, 1]


@pytest.mark.slow
def test_a_chat_model_s_text_starts_as_a_document_does(real):
    text = "The old man the boats."
    result = real.score_words(text)
    assert result.start_token == real.score("", [text])[0].start_token == "<|endoftext|>"
    assert result.tokens == real.score("<|endoftext|>", [text])[0].tokens
    harness = real.score_words(text, start_token="harness")
    assert harness.start_token == "<|im_start|>"
    assert harness.tokens == real.score("<|im_start|>", [text])[0].tokens != result.tokens


@pytest.mark.slow
def test_a_missing_space_and_a_span_inside_a_token_draw_warnings(real):
    with pytest.warns(TruetokenWarning, match="joined with no space, as .*isParis"):
        real.score("The capital of France is", ["Paris"])
    with pytest.warns(TruetokenWarning, match="a token crosses an edge of 'boat'"):
        result = real.score_words("The boats", spans=["The", "boat", "s"])
    assert logprobs(result)[:2] == logprobs(real.score_words("The boats"))
    assert math.isnan(result.words[2].logprob)

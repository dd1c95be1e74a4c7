"""`LLM.iterate`: results in order from an iterator of any length."""

import itertools

import numpy as np
import pytest

from truetoken import InvalidRequestError

TEXTS = ["to be " * (count % 7) + "or not" for count in range(30)]


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("generate", (), {"max_tokens": 3, "seed": 1}),
        ("chat", (), {"max_tokens": 3, "seed": 1}),
        ("score", ([" a", " bc"],), {}),
        ("score_words", (), {"entropy": True}),
        ("classify", (["a", "b"],), {"prompt": "{text}:"}),
        ("tokenize", (), {}),
        ("distributions", (), {}),
        ("top_k", (3,), {}),
        ("hidden_states", (-1,), {}),
    ],
)
def test_an_iterator_gives_a_list_s_results_and_those_of_single_calls(
    small, name, arguments, options
):
    call = getattr(small, name)
    alone = [call(text, *arguments, **options) for text in TEXTS]
    np.testing.assert_equal(call(TEXTS, *arguments, **options), alone)
    np.testing.assert_equal(list(small.iterate(call, iter(TEXTS), *arguments, **options)), alone)


@pytest.mark.slow
def test_an_endless_iterator_is_read_only_a_bounded_way_ahead(small):
    numbers = itertools.count()
    results = small.iterate(small.score_words, map(str, numbers))
    assert [x.text for x in itertools.islice(results, 3000)] == list(map(str, range(3000)))
    results.close()
    assert next(numbers) <= 3000 + 4 * small._session.capacity + 1


def test_the_results_before_a_fault_of_the_iterator_are_not_lost(small):
    def texts():
        yield from TEXTS
        raise OSError("unplugged")

    found = []
    with pytest.raises(OSError, match="unplugged"):
        found.extend(result.text for result in small.iterate(small.score_words, texts()))
    assert found == TEXTS


def test_a_bad_input_is_raised_in_its_place_or_returned(small):
    prompts, options = ["a", "b" * 600, None, "c"], {"max_tokens": 1, "seed": 0}
    results = small.iterate(small.generate, prompts, **options)
    assert next(results) == small.generate("a", **options)
    with pytest.raises(InvalidRequestError, match=r"item 1: .*600 tokens"):
        next(results)
    _, long, wrong, last = small.iterate(small.generate, prompts, return_errors=True, **options)
    assert (long.code, wrong.param) == ("context_length_exceeded", "prompt")
    assert last == small.generate("c", **options)


def test_a_bad_option_is_raised_although_errors_are_returned(small):
    with pytest.raises(InvalidRequestError, match="top_p"):
        next(small.iterate(small.generate, TEXTS, return_errors=True, top_p=7))
    with pytest.raises(InvalidRequestError, match="a method of this model"):
        small.iterate(small.detokenize, [[1]])
    with pytest.raises(InvalidRequestError, match="must be a list, not str"):
        small.iterate(small.score_words, "one text")

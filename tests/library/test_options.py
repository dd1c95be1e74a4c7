"""Options for each prompt, processed logprobs, chosen tokens and the top k."""

import itertools

import numpy as np
import pytest
from support.tiny_model import tiny_model

from truetoken import LLM, InvalidRequestError


def test_each_prompt_may_have_its_own_seed_and_limit(small):
    prompts, seeds, limits = ["a", "a", "b"], [5, 6, 5], np.array([2, 7, 4])
    results = small.generate(prompts, seed=seeds, max_tokens=limits, ignore_eos=True)
    assert [(len(result.tokens), result.seed) for result in results] == [(2, 5), (7, 6), (4, 5)]
    assert results == [
        small.generate(prompt, seed=seed, max_tokens=int(limit), ignore_eos=True)
        for prompt, seed, limit in zip(prompts, seeds, limits, strict=True)
    ]
    counted = small.generate(prompts, seed=itertools.count(3), max_tokens=1)
    assert [result.seed for result in counted] == [3, 4, 5]
    for wrong in ([1, 2], [1, 2, 3, 4]):
        with pytest.raises(InvalidRequestError, match="seed must have one value for each"):
            small.generate(prompts, seed=wrong)


def test_processed_logprobs_are_those_of_the_sampled_distribution(small):
    options = {"max_tokens": 1, "seed": 0, "temperature": 0.5, "top_k": 3, "top_logprobs": 3}
    [raw] = small.generate("a", **options).tokens
    [processed] = small.generate("a", logprobs_mode="processed_logprobs", **options).tokens
    shares = np.exp([token.logprob / 0.5 for token in raw.top_logprobs])
    found = [token.logprob for token in processed.top_logprobs]
    assert (processed.id, found) == (raw.id, pytest.approx(np.log(shares / shares.sum()), abs=1e-5))


def test_chosen_tokens_are_reported_at_any_rank(small):
    chosen, row = [200, 3, 77], small.distributions("a")[-1]
    [generated] = small.generate("a", max_tokens=1, logprob_token_ids=chosen).tokens
    [scored] = small.score("a", ["!"], logprob_token_ids=chosen)[0].tokens
    for token in (generated, scored):
        assert [(x.id, x.logprob) for x in token.listed_logprobs] == [(i, row[i]) for i in chosen]


def test_the_top_k_are_the_best_of_each_distribution(small):
    text = "to be or not " * 25  # more rows than one block has
    rows, top = small.distributions(text, temperature=2), small.top_k(text, 5, temperature=2)
    assert (top.ids.dtype, top.logprobs.dtype) == (np.int32, np.float32)
    assert np.array_equal(top.ids, np.argsort(-rows, kind="stable")[:, :5])
    assert np.array_equal(top.logprobs, np.take_along_axis(rows, top.ids, 1))
    with pytest.raises(InvalidRequestError, match="k must be"):
        small.top_k(text, 10**6)


def test_a_chat_that_ends_with_the_assistant_opens_no_further_turn():
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}>{% endif %}"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    with LLM(tiny_model(), threads=1, chat_template=template) as llm:
        assert llm.detokenize(llm.tokenize(chat)) == llm.render_chat(chat) == "Hi;Ho;"
        assert len(llm.distributions(chat)) == len("Hi;Ho;")
        assert llm.render_chat(chat, add_generation_prompt=True) == "Hi;Ho;>"
        assert llm.render_chat(chat[:1]) == "Hi;>"

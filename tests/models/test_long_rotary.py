"""`longrope`'s factors are chosen once, by the context that is asked for."""

import numpy as np
import pytest
from support import llama_cpp_converter, random_models
from support.family_cases import longrope

from truetoken import LLM, LoadError

pytestmark = pytest.mark.slow

ORIGINAL, LONGEST = 96, 400
IDS = [3 + i * 7 % 250 for i in range(300)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Phi-4-mini's kind, which rotates three quarters of each head."""
    folder = random_models.build(
        tmp_path_factory.mktemp("phi"),
        "phi3",
        hidden_size=64,
        partial_rotary_factor=0.75,
        rope_scaling=longrope("longrope", 6),
        original_max_position_embeddings=ORIGINAL,
        max_position_embeddings=LONGEST,
    )
    llama_cpp_converter.convert([folder])
    return folder


@pytest.mark.parametrize("file", ["", llama_cpp_converter.FILE])
def test_each_set_of_factors_gives_transformers_numbers(folder, file, caplog):
    reference = random_models.load_reference(folder)
    short, long = (random_models.reference_logprobs(reference, IDS[:n]) for n in (ORIGINAL, 300))
    with LLM(folder / file, threads=1) as llm:
        assert llm.max_model_len == ORIGINAL
        default, fingerprint = llm.distributions(IDS[:ORIGINAL]), llm.fingerprint
    assert f"up to {LONGEST} tokens, set --max-model-len above {ORIGINAL}" in caplog.text
    np.testing.assert_allclose(default, short, atol=1e-4, rtol=0)
    with LLM(folder / file, threads=1, max_model_len=ORIGINAL) as llm:
        assert llm.fingerprint == fingerprint
        assert np.array_equal(llm.distributions(IDS[:ORIGINAL]), default)
    with LLM(folder / file, threads=1, max_model_len=LONGEST) as llm:
        whole, long_fingerprint = llm.distributions(IDS), llm.fingerprint
    np.testing.assert_allclose(whole, long, atol=1e-4, rtol=0)
    with LLM(folder / file, threads=1, max_model_len=ORIGINAL + 1) as llm:
        assert llm.fingerprint == long_fingerprint != fingerprint
        assert np.array_equal(llm.distributions(IDS[:20]), whole[:20])
    with pytest.raises(LoadError, match=f"limit is {LONGEST}"):
        LLM(folder / file, max_model_len=LONGEST + 1)


def test_the_two_sets_share_no_cache_on_disk(folder, tmp_path):
    def reply(**settings):
        with LLM(folder, threads=1, **settings) as llm:
            return llm.generate(IDS[:50], max_tokens=3, temperature=0, top_logprobs=0).logprob

    short = reply(kv_cache_dir=tmp_path)
    assert reply(kv_cache_dir=tmp_path, max_model_len=200) == reply(max_model_len=200) != short

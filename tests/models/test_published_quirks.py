"""Published checkpoints whose files need more than transformers' reading of them."""

import math

import pytest
from support.gguf_files import TOKEN_IDS, logprobs

from truetoken import LLM
from truetoken.checkpoints.files import content_digest, short_digest
from truetoken.checkpoints.opening import open_checkpoint

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_attn_factor_multiplies_the_scale_of_yarn(tmp_path, backend):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which brings the scale back to 1."""
    from support import random_models

    meant = random_models.build(tmp_path, "qwen3", rope_parameters=YARN | {"attention_factor": 1.0})
    rows = random_models.reference_logprobs(random_models.load_reference(meant), TOKEN_IDS)
    expected = [row[token] for row, token in zip(rows, TOKEN_IDS[1:], strict=False)]
    published = YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4)), "rope_theta": 10000.0}
    random_models.edit_config(tmp_path, rope_parameters=published)
    assert logprobs(tmp_path, backend=backend) == pytest.approx(expected, abs=1e-3)
    opened, weights = (
        open_checkpoint(str(tmp_path)),
        [content_digest(tmp_path / "model.safetensors")],
    )
    assert opened.identity != short_digest(opened.config, "None", opened.generation_config, weights)


@pytest.mark.parametrize(("model_type", "first"), [("gemma4_text", [2]), ("llama", [])])
def test_gemma_is_scored_from_bos_though_its_tokenizer_adds_none(tmp_path, model_type, first):
    from support import random_models

    with LLM(random_models.build(tmp_path, model_type), threads=1) as llm:

        def score(context, **options):
            return llm.score(context, [" c"], **options)[0].logprob

        ids = llm.tokenize("ab")
        assert len(ids) == 2
        assert score("ab") == score([*first, *ids])
        assert score("<s>ab") == score([2, *ids])
        assert score("ab", add_special_tokens=False) == score(ids) != score([2, *ids])
        assert score("xab", truncate_prompt_tokens=len(first) + 2) == score("ab")

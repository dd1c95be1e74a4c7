"""Each family gives, from a GGUF file, the numbers of the safetensors that it was made from."""

import pytest
from gguf_converter import convert
from gguf_files import logprobs

pytestmark = pytest.mark.slow

ORIGINAL = {"rope_theta": 100.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "truncate": False, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "attention_factor": 1.2,
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [9.0] * 5,
    **ORIGINAL,
}
OLMO_YARN = {**YARN, "truncate": True, "attention_factor": 1.3, "rope_theta": 5e5}
GROWTH = {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
GROWTH |= {"original_max_position_embeddings": 8, "factor": 32.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
GRANITE |= {"logits_scaling": 1.5}
GEMMA4 = {"sliding_window": 8, "num_hidden_layers": 4, "final_logit_softcapping": 9.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 19, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 8, "sliding_window_pattern": 2, "final_logit_softcapping": 9.0},
    ),
    "phi3": ("phi3", {"sliding_window": 8, "rope_parameters": LONGROPE, **ORIGINAL}),
    "gpt2": ("gpt2", {"n_inner": 51}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.6, "use_parallel_residual": False}),
    "t5": ("t5", {"num_decoder_layers": 3}),
    "t5.1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 12, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "gemma4-shared": (
        "gemma4_text",
        {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "lfm2": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", {}),
    "lfm3": ("lfm3", {}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": YARN}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "ministral3": ("ministral3", {"rope_parameters": YARN | GROWTH}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 8, "rope_scaling": OLMO_YARN}),
}


@pytest.mark.parametrize(("model_type", "config"), CASES.values(), ids=CASES)
def test_the_numbers_of_the_original(tmp_path, model_type, config):
    import random_models

    folder = random_models.build(tmp_path / "original", model_type, **config)
    converted = convert(folder, tmp_path / "converted.gguf")
    assert logprobs(converted) == pytest.approx(logprobs(folder), abs=1e-4)

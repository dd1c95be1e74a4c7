"""Each family, through llama.cpp's converter, gives the numbers of its own safetensors."""

import math

import pytest
from support import llama_cpp_converter
from support.gguf_files import logprobs, rewrite

from truetoken.checkpoints.gguf.architectures import ARCHITECTURES
from truetoken.checkpoints.gguf.header import read_header
from truetoken.checkpoints.opening import open_checkpoint

pytestmark = pytest.mark.slow

ENCODERS = {"bert", "gemma-embedding", "modern-bert", "nomic-bert"}  # in tests/pooling/

ORIGINAL = {"rope_theta": 100.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "truncate": False, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [9.0] * 5,
    **ORIGINAL,
}
UNDOES_YARN = 1 / (1 + 0.1 * math.log(4))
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
WITH_TOWERS = {"qwen3vl", "qwen3vlmoe"}  # in tests/images/test_gguf_towers.py
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "deepseek-r1-qwen3": ("qwen3", {"rope_parameters": YARN | {"attn_factor": UNDOES_YARN}}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 8, "num_hidden_layers": 6, "final_logit_softcapping": 9.0},
    ),
    "phi3": ("phi3", {"sliding_window": 8, "rope_parameters": LONGROPE, **ORIGINAL}),
    "gpt2": ("gpt2", {"n_inner": 51}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.6, "use_parallel_residual": False}),
    "t5": ("t5", {"num_layers": 3, "num_decoder_layers": 2}),
    "t5.1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 12, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "gemma4-shared": (
        "gemma4_text",
        {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": False}),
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


# By architecture, what Ollama's converter writes otherwise: its name for it, keys and tensors.
OLLAMA = {
    "gemma3": (
        "gemma3",
        {"attention.layer_norm_rms_epsilon": None, "mm.tokens_per_image": 256}
        | {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"},
        {},
    ),
    "gemma4-experts": (
        "gemma4",
        {"vision.block_count": 1, "audio.block_count": 1},
        {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
    ),
    "gpt_oss": (
        "gptoss",
        {"rope.scaling.type": None, "expert_feed_forward_length": None},
        {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": ("lfm2", {"feed_forward_length": 77}, {"token_embd_norm": "output_norm"}),
    "ministral3": (
        "mistral3",
        {"rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast", "rope.scaling.mscale": 1.0}
        | {"rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim"}
        | {"attention.temperature_scale": "rope.scaling_beta", "spatial_merge_size": 2},
        {},
    ),
    "olmo3": ("olmo3", {}, {}),
    "qwen3_moe": ("qwen3moe", {"norm_top_k_prob": True}, {}),
    "qwen3_5": (
        "qwen35",
        {"attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True, "image_token_id": 9}
        | {"rope.mrope_interleaved": True, "mrope_sections": [1, 1, 1]},
        {"ssm_dt.bias": "ssm_dt"},
    ),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By case, the GGUF file. It lies in the folder that it was made from."""
    from support import random_models

    root = tmp_path_factory.mktemp("families")
    for name, (model_type, config) in CASES.items():
        random_models.build(root / name, model_type, **config)
    llama_cpp_converter.convert([root / name for name in CASES])
    return {name: root / name / llama_cpp_converter.FILE for name in CASES}


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_of_the_original(converted, case):
    assert logprobs(converted[case]) == pytest.approx(logprobs(converted[case].parent), abs=1e-4)


def test_every_architecture_has_a_case(converted):
    names = {read_header(path).metadata["general.architecture"] for path in converted.values()}
    assert set(map(bytes.decode, names)) == ARCHITECTURES.keys() - ENCODERS - WITH_TOWERS


def test_the_tokenizer_and_the_template_of_the_original(converted):
    path, text = converted["llama"], "the é</s> 12"
    ours, original = (open_checkpoint(str(p)).read_tokenizer() for p in (path, path.parent))
    assert ours.encode(text) == original.encode(text)
    assert (ours.chat_template, ours.eos_id) == (original.chat_template, original.eos_id)


@pytest.mark.parametrize("case", OLLAMA)
def test_ollamas_layout_gives_the_same_bits(converted, tmp_path, case):
    path = rewrite(converted[case], tmp_path / "sha256-0", *OLLAMA[case], add=["v.a", "mm.a"])
    assert logprobs(path) == logprobs(converted[case])

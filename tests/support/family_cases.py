"""Small configurations that between them use every setting of every native family."""

import torch
from support import random_models

BF16, F16 = torch.bfloat16, torch.float16
SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"


def case(model_type, **config):
    return {"model_type": model_type, **config}


def longrope(kind, num_pairs):
    short = [1 + pair / 4 for pair in range(num_pairs)]
    return {"type": kind, "short_factor": short, "long_factor": [9.0] * num_pairs}


GEMMA = {"num_hidden_layers": 3, "sliding_window": 21, "sliding_window_pattern": 3}

YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
GEMMA4 = {"sliding_window": 21, "layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4}
MINISTRAL_ROPE = {
    **YARN,
    "rope_theta": 900.0,
    ORIGINAL: 16,
    "factor": 16.0,
    "llama_4_scaling_beta": 0.3,
}
TINY_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 40,
    "patch_size": 2,
    "num_position_embeddings": 4,
}


def text(model_type, **config):
    """The text part of a model with a vision tower."""
    sizes = {"vocab_size": random_models.VOCAB_SIZE, **random_models.SMALL[model_type]}
    return {"model_type": model_type, "pad_token_id": random_models.PAD_ID, **sizes, **config}


# With the older names of keys. Each is also checked as transformers rewrites it.
CASES = {
    "llama": case("llama", head_dim=64, rope_theta=500.0, rms_norm_eps=0.02, dtype=BF16),
    "llama-tied-biased-odd": case(
        "llama",
        hidden_size=39,
        num_attention_heads=3,
        num_key_value_heads=1,
        head_dim=14,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        sharded=True,
    ),
    "llama3": case(
        "llama",
        head_dim=128,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            ORIGINAL: 64,
        },
    ),
    "llama-linear": case("llama", rope_scaling={"type": "linear", "factor": 2.5}, dtype=F16),
    "llama-dynamic": case("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama-yarn": case(
        "llama",
        head_dim=32,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 4.0,
            "beta_slow": 0.5,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            ORIGINAL: 64,
        },
    ),
    "mistral": case("mistral", head_dim=128, sliding_window=19, dtype=BF16, sharded=True),
    "mistral-no-window": case("mistral", sliding_window=None),
    "mistral-mixed": case("mistral", head_dim=10, sliding_window=5, layer_types=[SLIDING, FULL]),
    "qwen2-window-off": case(
        "qwen2", sliding_window=4, max_window_layers=0, tie_word_embeddings=True, dtype=BF16
    ),
    "qwen2-window-yarn": case(
        "qwen2",
        hidden_size=128,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_sliding_window=True,
        sliding_window=16,
        max_window_layers=1,
        rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 64},
    ),
    "qwen3": case("qwen3", head_dim=128, rms_norm_eps=0.02, tie_word_embeddings=True, dtype=BF16),
    "qwen3-window-biased": case(
        "qwen3", attention_bias=True, use_sliding_window=True, sliding_window=7, max_window_layers=0
    ),
    "gemma3": case(
        "gemma3_text",
        **GEMMA,
        head_dim=256,
        query_pre_attn_scalar=150,
        rope_theta=3000.0,
        rope_local_base_freq=200.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        dtype=BF16,
    ),
    "gemma3-untied-capped": case(
        "gemma3_text",
        sliding_window=33,
        layer_types=[FULL, SLIDING],
        final_logit_softcapping=5.0,
        attention_bias=True,
        tie_word_embeddings=False,
    ),
    "gemma3-with-vision": case(
        "gemma3",
        text_config={
            **random_models.SMALL["gemma3_text"],
            **GEMMA,
            "vocab_size": random_models.VOCAB_SIZE,
        },
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 8,
            "patch_size": 4,
        },
        mm_tokens_per_image=4,
    ),
    "phi3": case(
        "phi3",
        hidden_size=192,
        num_attention_heads=2,
        num_key_value_heads=2,
        sliding_window=31,
        dtype=BF16,
    ),
    "phi3-longrope-partial": case(
        "phi3",
        hidden_size=64,
        partial_rotary_factor=0.75,
        rope_scaling=longrope("longrope", 6),
        original_max_position_embeddings=96,
        tie_word_embeddings=True,
    ),
    "phi3-yarn-means-longrope": case(
        "phi3", rope_scaling=longrope("yarn", 5), original_max_position_embeddings=96
    ),
    "gpt2": case("gpt2", n_embd=128, n_head=2, layer_norm_epsilon=0.02),
    "gpt2-odd-untied-scaled-by-depth": case(
        "gpt2",
        n_embd=39,
        n_head=3,
        n_inner=51,
        activation_function="relu",
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
        dtype=F16,
    ),
    "gpt2-unscaled": case("gpt2", scale_attn_weights=False, dtype=BF16),
    "gpt-neox": case(
        "gpt_neox", hidden_size=160, num_attention_heads=2, layer_norm_eps=0.02, dtype=F16
    ),
    "gpt-neox-sequential-tied": case(
        "gpt_neox",
        rotary_pct=0.5,  # five dimensions, which transformers rounds up to three pairs
        rotary_emb_base=300,
        use_parallel_residual=False,
        attention_bias=False,
        hidden_act="gelu_fast",
        tie_word_embeddings=True,
    ),
    "t5": case("t5", d_kv=64, relative_attention_max_distance=40, layer_norm_epsilon=0.02),
    "t5-1.1": case(
        "t5",
        d_model=39,
        d_kv=13,
        num_decoder_layers=3,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        dtype=BF16,
        sharded=True,
    ),
    "t5-gated-silu-shallow-decoder": case(
        "t5",
        num_layers=3,
        num_decoder_layers=1,
        feed_forward_proj="gated-silu",
        relative_attention_num_buckets=10,
        relative_attention_max_distance=20,
        dtype=F16,
    ),
    "llama-proportional": case(
        "llama",
        rope_scaling={"rope_type": "proportional", "partial_rotary_factor": 0.6, "factor": 2.0},
    ),
    "qwen3.5-with-vision": case(
        "qwen3_5",
        text_config=text(
            "qwen3_5_text",
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            tie_word_embeddings=True,
        ),
        vision_config=QWEN_TOWER,
        tie_word_embeddings=True,
        dtype=BF16,
    ),
    "qwen3.5-odd-biased": case(
        "qwen3_5_text",
        hidden_size=39,
        num_hidden_layers=4,
        full_attention_interval=3,
        linear_num_value_heads=6,
        linear_value_head_dim=45,
        linear_conv_kernel_dim=2,
        attention_bias=True,
        rms_norm_eps=0.02,
        partial_rotary_factor=0.5,
    ),
    "qwen3.5-moe-with-vision": case(
        "qwen3_5_moe",
        text_config=text("qwen3_5_moe_text"),
        vision_config=QWEN_TOWER,
        dtype=BF16,
        sharded=True,
    ),
    "qwen3.5-moe": case(
        "qwen3_5_moe_text",
        layer_types=[FULL, "linear_attention"],
        num_experts=37,
        num_experts_per_tok=18,
        moe_intermediate_size=5,
    ),
    "qwen3-moe": case("qwen3_moe", head_dim=18, norm_topk_prob=True, dtype=BF16),
    "qwen3-moe-sparse-window": case(
        "qwen3_moe",
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        use_sliding_window=True,
        sliding_window=9,
        attention_bias=True,
    ),
    "gemma4-shared-kv": case(
        "gemma4",
        text_config=text(
            "gemma4_text",
            **GEMMA4,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            final_logit_softcapping=5.0,
        ),
        dtype=BF16,
    ),
    "gemma4-experts-k-is-v": case(
        "gemma4_text",
        sliding_window=7,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=19,
        attention_bias=True,
        use_bidirectional_attention="vision",
    ),
    "gemma4-unified": case(
        "gemma4_unified",
        text_config=text("gemma4_unified_text", sliding_window=18, attention_k_eq_v=True),
    ),
    "lfm2": case(
        "lfm2",
        block_ff_dim=100,
        block_multiple_of=7,
        block_ffn_dim_multiplier=1.2,
        norm_eps=0.02,
        dtype=BF16,
    ),
    "lfm2-biased-untied": case(
        "lfm2",
        layer_types=["conv", "conv"],
        conv_bias=True,
        conv_L_cache=5,
        block_auto_adjust_ff_dim=False,
        tie_embedding=False,
    ),
    "lfm2-with-vision": case(
        "lfm2_vl",
        text_config=text("lfm2"),
        vision_config={**TINY_TOWER, "model_type": "siglip2_vision_model"},
        projector_hidden_size=8,
    ),
    "lfm2-moe": case("lfm2_moe", routed_scaling_factor=1.7, dtype=BF16),
    "lfm2-moe-unbiased": case(
        "lfm2_moe", num_dense_layers=0, use_expert_bias=False, norm_topk_prob=False
    ),
    "lfm3": case("lfm3", dtype=BF16),
    "lfm3-plain-with-vision": case(
        "lfm3_vl",
        text_config=text(
            "lfm3", use_sandwich_norm=False, use_attention_gate=False, attention_bias=True
        ),
        vision_config={**TINY_TOWER, "num_key_value_heads": 1, "patch_size": 2},
        projector_hidden_size=8,
    ),
    "gpt-oss": case("gpt_oss", dtype=BF16),
    "gpt-oss-tight-limit": case(
        "gpt_oss",
        swiglu_limit=0.8,
        attention_bias=False,
        rope_theta=800.0,
        rope_scaling={**YARN, "truncate": False},
    ),
    "granite": case("granite", **GRANITE, mlp_bias=True, attention_bias=True),
    "granite-moe": case("granitemoe", **GRANITE, tie_word_embeddings=True, dtype=BF16),
    "smollm3": case("smollm3", num_hidden_layers=3, no_rope_layer_interval=2, dtype=BF16),
    "smollm3-window": case(
        "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=11, mlp_bias=True
    ),
    "ministral3-window": case("ministral3", rope_parameters=MINISTRAL_ROPE, sliding_window=40),
    "ministral3-with-vision": case(
        "mistral3",
        text_config=text("ministral3", rope_parameters=MINISTRAL_ROPE),
        vision_config={
            **TINY_TOWER,
            "model_type": "pixtral",
            "head_dim": 8,
            "image_size": 8,
            "patch_size": 4,
        },
        tie_word_embeddings=False,
        dtype=BF16,
    ),
    "olmo2": case("olmo2", attention_bias=True, rms_norm_eps=0.02),
    "olmo3": case(
        "olmo3",
        num_hidden_layers=4,
        sliding_window=13,
        rope_theta=700.0,
        rope_scaling=YARN,
        dtype=BF16,
    ),
}

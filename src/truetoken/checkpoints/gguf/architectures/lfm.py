"""LFM2, dense and with experts, and LFM3."""

from typing import Any

from truetoken.checkpoints import tensors
from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.checkpoints.gguf.translation import (
    LLAMA_LAYER,
    QK_NORM_NAMES,
    Config,
    Translation,
)

_SIGMOID = 2  # a value of expert_gating_func
_CONVOLUTION = {f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")}
_LAYER = {
    **LLAMA_LAYER,
    **_CONVOLUTION,
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
_LFM2 = {
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
}
_LFM3 = {
    **QK_NORM_NAMES,
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}


def lfm2(file: Translation, model_type: str = "lfm2") -> Config:
    kinds = [FULL] * file.num_layers
    return _lfm(file, model_type, kinds, _LFM2, block_auto_adjust_ff_dim=False)


def lfm2_moe(file: Translation) -> Config:
    keys, config = file.keys, lfm2(file, "lfm2_moe")
    if keys.count("expert_gating_func", _SIGMOID) != _SIGMOID:
        keys.unsupported("expert_gating_func")
    router = {"ffn_gate_inp": "feed_forward.gate", "exp_probs_b.bias": "feed_forward.expert_bias"}
    file.rename_layers(router)
    return {
        **config,
        **file.experts("feed_forward.experts", ("w1", "w3", "w2")),
        "num_dense_layers": keys.count("leading_dense_block_count", 0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


def lfm3(file: Translation) -> Config:
    windows, head_size = file.windows(1), file.sizes()["head_dim"]
    return _lfm(
        file,
        "lfm3",
        windows["layer_types"],
        _LFM3,
        sliding_window=windows["sliding_window"],
        rope_parameters={FULL: file.rope(head_size, 1e6), SLIDING: file.sliding_rope(1e4)},
        use_attention_gate=file.has("attn_gate.weight"),
        use_sandwich_norm=file.has("post_ffw_norm.weight"),
    )


def _lfm(
    file: Translation, model_type: str, kinds: list[str], names: dict[str, str], **overrides: Any
) -> Config:
    """Translates an LFM. A layer with no key heads is a convolution, and `kinds` types the rest."""
    kv_heads = file.keys.per_layer("attention.head_count_kv", file.num_layers)
    config = file.decoder(
        model_type,
        layer_types=[
            kind if count else "conv" for kind, count in zip(kinds, kv_heads, strict=True)
        ],
        conv_L_cache=file.keys.count("shortconv.l_cache"),
        conv_bias=file.has("shortconv.conv.bias"),
        **overrides,
    )
    file.rename(dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"))
    file.rename()
    file.rename_layers(_LAYER | names, biased=_CONVOLUTION if config["conv_bias"] else ())
    file.edit("conv.conv.weight", tensors.with_middle_axis)
    return config | {"norm_eps": config["rms_norm_eps"]}

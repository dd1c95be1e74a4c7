"""The Gemma families."""

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.checkpoints.gguf.translation import (
    LLAMA_LAYER,
    QK_NORM_NAMES,
    Config,
    Translation,
)

_LAYER = {
    **LLAMA_LAYER,
    **QK_NORM_NAMES,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_SMALL_GEMMA3, LARGE_GEMMA3 = (18, 26), (34, 48, 62)  # layers: 270M and 1B; 4B, 12B and 27B
_GEMMA4_OUTER = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_GEMMA4_LAYER = {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}


def gemma3(file: Translation) -> Config:
    if file.has("dense.0.weight"):  # Ollama files EmbeddingGemma under this name
        return embedding_gemma(file)
    sizes = file.sizes()
    ropes = {FULL: file.rope(sizes["head_dim"], 1e6), SLIDING: file.sliding_rope(1e4)}
    windows, cap = file.windows(6), file.keys.number("final_logit_softcapping", 0)
    # Google's models have windows, and no cap. From 4B up, they scale positions by 8. Early files
    # have Gemma 2's cap, or lack the factor.
    context = sizes["max_position_embeddings"]
    has_windows = 0 < (windows["sliding_window"] or 0) < context
    is_ollamas, layers = file.header.is_ollamas, file.num_layers
    if has_windows and cap == 30 and (is_ollamas or layers in _SMALL_GEMMA3 + LARGE_GEMMA3):
        cap = 0
        file.repairs.append("Gemma 3 has no logit cap")
    looks_large = is_ollamas and context >= 131072 and layers not in _SMALL_GEMMA3
    is_large = looks_large or layers in LARGE_GEMMA3
    if has_windows and is_large and ropes[FULL]["rope_type"] == "default":
        ropes[FULL] |= {"rope_type": "linear", "factor": 8.0}
        file.repairs.append("Gemma 3 scales positions by 8")
    # The file does not say how queries are scaled. Only the 27B model, with 62 layers, differs.
    scalar = sizes["head_dim"]
    if file.num_layers == 62:
        scalar = sizes["hidden_size"] // max(sizes["num_attention_heads"], 1)
    file.rename()
    file.rename_layers(_LAYER)
    file.subtract_one_from_norms()
    return file.decoder(
        "gemma3_text",
        rope_parameters=ropes,
        query_pre_attn_scalar=scalar,
        final_logit_softcapping=cap or None,
        **windows,
    )


def embedding_gemma(file: Translation) -> Config:
    head_size, windows = file.sizes()["head_dim"], file.windows(6)
    ropes = {FULL: file.rope(head_size, 1e6), SLIDING: file.sliding_rope(1e4)}
    if not windows["sliding_window"]:
        file.keys.invalid("attention.sliding_window", "a whole number from 2 up")
    if windows["sliding_window"] == 257:  # half of it and one more, as transformers once held it
        windows["sliding_window"] = 512
        file.repairs.append("EmbeddingGemma has a window of 512")
    file.keys.ignore("attention.causal", "final_logit_softcapping")
    file.rename()
    file.rename({"norm": "model.norm"})  # Ollama's name
    file.rename_layers(_LAYER)
    file.subtract_one_from_norms()
    return file.decoder(
        "gemma3_text",
        use_bidirectional_attention=True,
        rope_parameters=ropes,
        query_pre_attn_scalar=head_size,
        **windows,
    )


def gemma4(file: Translation) -> Config:
    """Translates Gemma 4. Its full layers have heads of their own, and its norms are unchanged."""
    keys, layers, windows = file.keys, file.num_layers, file.windows(6)
    full_size, size = file.sizes()["head_dim"], keys.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if keys.count(key, size) != size:
            keys.unsupported(key)
    kv_heads = keys.per_layer("attention.head_count_kv", layers)
    full = [index for index, kind in enumerate(windows["layer_types"]) if kind == FULL]
    widths = keys.per_layer("feed_forward_length", layers)
    config = file.decoder(
        "gemma4_text",
        head_dim=size,
        num_key_value_heads=kv_heads[0],
        per_layer_config={
            str(index): {"head_dim": full_size, "num_key_value_heads": kv_heads[index]}
            for index in full
        },
        attention_k_eq_v=any(
            file.has(f"blk.{index}.attn_k.weight") and not file.has(f"blk.{index}.attn_v.weight")
            for index in full
        ),
        num_kv_shared_layers=keys.count("attention.shared_kv_layers", 0),
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        hidden_size_per_layer_input=keys.count("embedding_length_per_layer_input", 0),
        rope_parameters={FULL: file.rope(full_size, 1e6), SLIDING: file.sliding_rope(1e4)},
        final_logit_softcapping=keys.number("final_logit_softcapping", 0) or None,
        **windows,
    )
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight")[0]
    if keys.count("expert_count", 0):
        config |= file.experts("experts") | {"enable_moe_block": True}
        config["top_k_experts"] = config["num_experts_per_tok"]
    file.rename()
    file.rename(_GEMMA4_OUTER, prefix="model.")
    file.rename_layers(_LAYER | _GEMMA4_LAYER)
    return config

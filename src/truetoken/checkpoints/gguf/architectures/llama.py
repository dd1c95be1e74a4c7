"""Llama, and the families that differ from it in a few settings."""

import re
from functools import partial
from typing import Any

from truetoken.checkpoints import tensors
from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.translation import (
    LLAMA_LAYER,
    QK_NORM_NAMES,
    QKV,
    Config,
    Translation,
)

_ATTENTION, _MLP = (*QKV, "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
_FIRST_MISTRAL_SIZES = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
_FIRST_MISTRAL_NAME = re.compile(r"mistral.7b.(instruct.)?v0\.1", re.IGNORECASE)
_FIRST_MISTRAL_WINDOW = 4096


def llama(file: Translation) -> Config:
    """Translates Llama, and Mistral, which the converter files under the same name."""
    if window := file.keys.count("attention.sliding_window", 0):
        return _like_llama(file, "mistral", sliding_window=window)
    file.keys.ignore("attention.layer_norm_epsilon")  # a stray key in some config.json files
    config = _like_llama(file, "llama", **_biases(file))
    if "attention.sliding_window" not in file.keys and _is_first_mistral(file, config):
        file.repairs.append(f"Mistral 7B v0.1 has a window of {_FIRST_MISTRAL_WINDOW}")
        config |= {"model_type": "mistral", "sliding_window": _FIRST_MISTRAL_WINDOW}
    return config


def _is_first_mistral(file: Translation, config: Config) -> bool:
    """Whether it is Mistral 7B v0.1 or a fine-tune of it, whose window the converter drops.

    Later Mistrals and Llama 3 have the same sizes and no window, but a larger rotary base.
    """
    name = Metadata(file.header.path, file.header.metadata, "general.").text("name", "")
    return (
        (_FIRST_MISTRAL_SIZES.items() <= config.items() or bool(_FIRST_MISTRAL_NAME.search(name)))
        and config["rope_parameters"] == {"rope_type": "default", "rope_theta": 10000}
        and config["max_position_embeddings"] > _FIRST_MISTRAL_WINDOW
    )


def phi3(file: Translation) -> Config:
    window = file.keys.count("attention.sliding_window", 0)
    config = file.decoder("phi3", sliding_window=window or None)
    context = config["max_position_embeddings"]
    original = file.keys.count("rope.scaling.original_context_length", context)
    fused = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    file.rename()
    file.rename_layers(LLAMA_LAYER | fused)
    return config | {"original_max_position_embeddings": original}


def smollm3(file: Translation) -> Config:
    key, layers = "attention.rope_pattern", file.num_layers
    rotates = [int((index + 1) % 4 > 0) for index in range(layers)]
    if key in file.keys:
        rotates = file.keys.per_layer(key, layers)
    return _like_llama(file, "smollm3", no_rope_layers=rotates, **_biases(file))


def mistral3(file: Translation) -> Config:
    """Translates Ministral 3 or, if queries are not scaled by position, Mistral Small 3."""
    config = _like_llama(file, "ministral3", sliding_window=None)
    rope = config["rope_parameters"]
    rope["llama_4_scaling_beta"] = file.keys.number("attention.temperature_scale", 0)
    if divisor := file.keys.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": divisor}
    return config


def granite(file: Translation, model_type: str = "granite") -> Config:
    keys, head_size = file.keys, file.sizes()["head_dim"]
    if not keys.flag("rope.scaling.finetuned", True):  # which here means no positions at all
        keys.unsupported("rope.scaling.finetuned")
    keys.ignore("deepstack_mapping")  # says where images enter
    return _like_llama(
        file,
        model_type,
        attention_multiplier=keys.number("attention.scale", 0) or head_size**-0.5,
        embedding_multiplier=keys.number("embedding_scale", 1),
        residual_multiplier=keys.number("residual_scale", 1),
        logits_scaling=keys.number("logit_scale", 1),
        **_biases(file),
    )


def granite_moe(file: Translation) -> Config:
    config = granite(file, "granitemoe")
    file.rename_layers({"ffn_gate_inp": "block_sparse_moe.router"})
    return config | file.experts("block_sparse_moe.experts")


def olmo2(file: Translation) -> Config:
    """Translates OLMo 2 or, if the file has sliding windows, Olmo 3."""
    bias, windows = file.has_attention_bias(), file.windows(4)
    config = file.decoder("olmo2", attention_bias=bias)
    norms = {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    names = {name: module for name, module in LLAMA_LAYER.items() if not name.endswith("norm")}
    file.rename()
    file.rename_layers(names | QK_NORM_NAMES | norms, biased=_ATTENTION * bias)
    if not windows["sliding_window"]:
        return config
    full = config["rope_parameters"]
    ropes = {FULL: full, SLIDING: file.sliding_rope(full["rope_theta"])}
    return config | windows | {"model_type": "olmo3", "rope_parameters": ropes}


def gpt_oss(file: Translation) -> Config:
    config = file.decoder("gpt_oss", attention_bias=file.has_attention_bias(), **file.windows(2))
    # The first files did not say so.
    config["rope_parameters"]["truncate"] = file.keys.flag("rope.scaling.yarn_truncate", False)
    names = {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }
    biased = _ATTENTION * config["attention_bias"]
    file.rename()
    file.rename_layers(LLAMA_LAYER | names, biased=(*biased, "ffn_gate_inp"))
    return config | file.experts("mlp.experts", biased=True)


def _biases(file: Translation) -> Config:
    return {"attention_bias": file.has_attention_bias(), "mlp_bias": file.has("ffn_up.bias")}


def _like_llama(file: Translation, model_type: str, **overrides: Any) -> Config:
    config = file.decoder(model_type, **overrides)
    biased = _ATTENTION * config.get("attention_bias", 0) + _MLP * config.get("mlp_bias", 0)
    file.rename()
    file.rename_layers(LLAMA_LAYER, biased=biased)
    # llama.cpp rotates neighbouring rows of a head, where transformers rotates its two halves.
    for module, key in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        halves = partial(tensors.swap_row_axes, axes=(config[key], -1, 2), swapped=(1, 2))
        file.edit((f"{module}.weight", f"{module}.bias"), halves)
    return config

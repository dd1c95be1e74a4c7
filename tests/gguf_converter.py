"""From a folder that transformers saved to a GGUF file, laid out as llama.cpp's converter does.

The tensors' names come from the `gguf` package's own table.
"""

import json
import re

import gguf
import numpy as np
from gguf_files import byte_vocabulary, write
from safetensors.numpy import load_file

# Where they differ from the model_type without its underscores and "text".
ARCHITECTURES = {
    "mistral": "llama",
    "gptoss": "gpt-oss",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
}
PERMUTED = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
# Tensors that the package's table lacks, or has without ".weight".
NAMES = {
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "router.weight": "ffn_gate_inp.weight",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "self_attn.g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}
# config.json's keys, by the file's.
KEYS = {
    "block_count": "num_hidden_layers n_layer num_layers",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd d_model",
    "feed_forward_length": "intermediate_size d_ff",
    "attention.head_count": "num_attention_heads n_head num_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim d_kv",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "decoder_block_count": "num_decoder_layers",
    "use_parallel_residual": "use_parallel_residual",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attention.rope_pattern": "no_rope_layers",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def convert(folder, path):
    config = json.loads((folder / "config.json").read_text())
    architecture = config["model_type"].removesuffix("_text").replace("_", "")
    architecture = ARCHITECTURES.get(architecture, architecture)
    keys = {key: first(config, names) for key, names in KEYS.items()}
    keys["context_length"] = keys["context_length"] or 512
    if architecture == "t5":
        keys["attention.layer_norm_rms_epsilon"] = keys["attention.layer_norm_epsilon"]
    if "sliding_attention" in config.get("layer_types", ()):
        kinds = config["layer_types"]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    per_layer(config, keys)
    tensors = {}
    rotary(config, keys, tensors)
    (known,) = (
        a
        for a, name in gguf.MODEL_ARCH_NAMES.items()
        if name == architecture.replace("lfm3", "lfm2")
    )
    table = gguf.get_tensor_name_map(known, 8)
    for name, values in load_file(folder / "model.safetensors").items():
        layer = re.search(r"\d+", name)
        if re.search(r"\.experts\.|put_linear", name):
            continue
        special = [f"blk.{layer[0]}.{ours}" for end, ours in NAMES.items() if name.endswith(end)]
        ours = special[0] if special else table.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[ours] = rewritten(architecture, keys, name, values)
    tensors |= stacked_experts(load_file(folder / "model.safetensors"), architecture == "gpt-oss")
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write(path, architecture, metadata | byte_vocabulary(), tensors)


def first(config, names):
    return next((config[name] for name in names.split() if name in config), None)


def per_layer(config, keys):
    kinds, kv_heads = config.get("layer_types", ()), keys["attention.head_count_kv"]
    if "conv" in kinds:
        keys["attention.head_count_kv"] = [0 if kind == "conv" else kv_heads for kind in kinds]
    if "linear_attention" in kinds:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * keys["ssm.time_step_rank"]
    if own := {int(i): sizes for i, sizes in (config.get("per_layer_config") or {}).items()}:
        layers, width = range(len(kinds)), keys["feed_forward_length"]
        keys["attention.key_length_swa"] = keys["attention.key_length"]
        keys["attention.key_length"] = own[max(own)]["head_dim"]
        heads = [own.get(i, {}).get("num_key_value_heads", kv_heads) for i in layers]
        keys["attention.head_count_kv"] = heads
        num_wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        keys["feed_forward_length"] = [width] * (len(kinds) - num_wide) + [2 * width] * num_wide


def stacked_experts(saved, interleaved):
    """[experts, outputs, inputs], with gate and up apart."""
    stacks, parts = {}, {"w1": "gate", "w3": "up", "w2": "down", "output": "down"}
    for name in sorted(saved):
        if found := re.search(r"(\d+)\..*(?:experts\.(\d\.)?|moe\.(?=\w+_linear))(\w+)", name):
            part, values = re.sub("_proj|_bias|_linear", "", found[3]), saved[name]
            suffix = "bias" if name.endswith("bias") else "weight"
            key = f"blk.{found[1]}.ffn_{{}}_exps.{suffix}"
            values = values.swapaxes(1, 2) if interleaved and values.ndim == 3 else values
            if found[2]:
                stacks.setdefault(key.format(parts.get(part, part)), []).append(values)
            elif part in ("gate_up", "input"):
                halves = (
                    (values[:, ::2], values[:, 1::2]) if interleaved else np.split(values, 2, 1)
                )
                stacks[key.format("gate")], stacks[key.format("up")] = halves
            else:
                stacks[key.format("down")] = values
    return {name: np.array(stack) for name, stack in stacks.items()}


def rotary(config, keys, tensors):
    if not (rope := config.get("rope_parameters")):
        return
    keys["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope = rope.get("full_attention", rope)
    size = keys["attention.key_length"] or keys["embedding_length"] // keys["attention.head_count"]
    keys["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
    keys |= {key: rope.get(name) for key, name in ROPE_KEYS.items()}
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
    else:
        keys["rope.scaling.factor"] = None
    if rope["rope_type"] == "llama3":
        low, high, factor = rope["low_freq_factor"], rope["high_freq_factor"], rope["factor"]
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.clip((turns - low) / (high - low), 0, 1)
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / factor))
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.yarn_attn_factor"] = rope.get("attention_factor")
    if rope["rope_type"] == "proportional":
        turning = np.arange(size // 2) < keys["rope.dimension_count"] // 2
        tensors["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32)
        keys["rope.dimension_count"] = size
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = rope["attention_factor"]
        for which in ("short", "long"):
            tensors[f"rope_factors_{which}.weight"] = np.float32(rope[f"{which}_factor"])


def rewritten(architecture, keys, name, values):
    heads = keys["attention.head_count"]
    if architecture in PERMUTED and (found := re.search(r"\.([qk])_proj\.", name)):
        heads = heads if found[1] == "q" else keys["attention.head_count_kv"]
        return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if "query_key_value" in name:
        return values.reshape(heads, 3, -1, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)
    if re.search(r"\.c_\w+\.weight", name):
        return values.T
    if "linear_attn" in name:
        return with_tiled_heads(keys, name, values)
    if architecture.startswith(("gemma3", "qwen35")) and name.endswith("norm.weight"):
        return values + 1
    return values.squeeze(1) if values.ndim == 3 else values


def with_tiled_heads(keys, name, values):
    """Value heads go from one group for each key head to one run of all key heads after another."""
    if name.endswith("norm.weight"):
        return values
    values = -np.exp(values) if name.endswith("A_log") else values.squeeze()
    axis = int("out_proj" in name)
    total = values.shape[axis]
    moved = min(total, keys["ssm.inner_size"])  # queries and keys come first
    groups = keys["ssm.group_count"], keys["ssm.time_step_rank"] // keys["ssm.group_count"]
    order = np.arange(total)
    order[-moved:] = order[-moved:].reshape(*groups, -1).swapaxes(0, 1).ravel()
    return values.take(order, axis)

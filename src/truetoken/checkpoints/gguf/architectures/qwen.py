"""The Qwen families."""

import math

import numpy as np

from truetoken.checkpoints import tensors
from truetoken.checkpoints.config_terms import FULL
from truetoken.checkpoints.gguf.translation import (
    LLAMA_LAYER,
    QK_NORM_NAMES,
    QKV,
    Config,
    Translation,
)
from truetoken.kernels.weights import Floats, Weight

_HYBRID_LAYER = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OF_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")  # read with the mmproj file
_ROUTER = {"ffn_gate_inp": "mlp.gate"}
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}


def qwen2(file: Translation) -> Config:
    file.rename()
    file.rename_layers(LLAMA_LAYER, biased=QKV)
    return file.decoder("qwen2")


def qwen3(file: Translation, model_type: str = "qwen3") -> Config:
    bias = file.has_attention_bias()
    file.rename()
    file.rename_layers(LLAMA_LAYER | QK_NORM_NAMES, biased=(*QKV, "attn_output") * bias)
    return file.decoder(model_type, attention_bias=bias) | _score_head(file)


def _score_head(file: Translation) -> Config:
    """Moves a classifier's head. A reranker's rows for yes and no become their difference."""
    if not (head := file.unused.pop("cls.output.weight", None)):
        return {}
    config = file.labels("Qwen3", head.shape[0])
    file.tensors["score.weight"] = head
    if list(config["id2label"].values()) != ["yes", "no"]:
        return config

    def difference() -> Weight:
        rows = head.view().to_float32()
        return Weight("F32", rows[:1] - rows[1:])

    shape = 1, *head.shape[1:]
    file.tensors["score.weight"] = tensors.ComputedTensor(head.name, shape, difference)
    return config | {"id2label": {"0": "yes"}}


def qwen3_moe(file: Translation, model_type: str = "qwen3_moe") -> Config:
    config = qwen3(file, model_type)
    file.rename_layers(_ROUTER)
    layers = range(file.num_layers)
    dense = [index for index in layers if file.has(f"blk.{index}.ffn_up.weight")]
    return config | file.experts("mlp.experts") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def qwen3_vl(file: Translation) -> Config:
    file.keys.ignore(*_OF_IMAGES)
    return qwen3(file, "qwen3_vl_text")


def qwen3_vl_moe(file: Translation) -> Config:
    file.keys.ignore(*_OF_IMAGES)
    return qwen3_moe(file, "qwen3_vl_moe_text")


def qwen3_5(file: Translation, model_type: str = "qwen3_5_text") -> Config:
    keys, layers = file.keys, range(file.num_layers)
    is_linear = [file.has(f"blk.{index}.ssm_a") for index in layers]
    num_heads, width = keys.count("ssm.time_step_rank", least=1), keys.count("ssm.inner_size")
    num_key_heads, key_size = keys.count("ssm.group_count"), keys.count("ssm.state_size")
    bias = file.has_attention_bias()
    config = file.decoder(
        model_type,
        intermediate_size=keys.uniform("feed_forward_length", len(layers), 0) or None,
        attention_bias=bias,
        layer_types=["linear_attention" if linear else FULL for linear in is_linear],
        linear_num_key_heads=num_key_heads,
        linear_num_value_heads=num_heads,
        linear_key_head_dim=key_size,
        linear_value_head_dim=width // num_heads,
        linear_conv_kernel_dim=keys.count("ssm.conv_kernel"),
        # The converter reorders the value heads, and so the columns of the output's blocks.
        linear_value_heads_tiled=True,
    )
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    # The tensors say which layers are which, and in text all rotary sections see one position.
    keys.ignore("attention.recurrent_layers", "full_attention_interval", "rope.dimension_sections")
    for index in layers:
        if not is_linear[index]:
            file.split_qkv(index, query_copies=2)
    qkv_width = 2 * num_key_heads * key_size + width
    file.split("attn_qkv_gate", {"attn_qkv": qkv_width, "attn_gate": width})
    file.split("ssm_beta_alpha", {"ssm_beta": num_heads, "ssm_alpha": num_heads})
    file.rename()
    file.rename_layers(
        LLAMA_LAYER | QK_NORM_NAMES | _HYBRID_LAYER, biased=(*QKV, "attn_output") * bias
    )
    file.subtract_one_from_norms(but=("linear_attn.norm.weight",))
    file.edit("conv1d.weight", tensors.with_middle_axis)
    file.edit("A_log", lambda rates: tensors.with_values(rates, _log_of_minus))
    return config


def qwen3_5_moe(file: Translation) -> Config:
    config = qwen3_5(file, "qwen3_5_moe_text")
    file.rename_layers(_ROUTER | _SHARED_EXPERT)
    shape = 1, config["hidden_size"]
    file.edit("shared_expert_gate.weight", lambda row: tensors.with_values(row, np.asarray, shape))
    shared_size = file.keys.count("expert_shared_feed_forward_length")
    return config | file.experts("mlp.experts") | {"shared_expert_intermediate_size": shared_size}


def _log_of_minus(rates: Floats) -> Floats:
    """log(-rates), by `math`, since NumPy's log differs between instruction sets."""
    logs = [math.log(-rate) if rate < 0 else -math.inf for rate in rates.ravel().tolist()]
    return np.array(logs, np.float32)

"""Gemma 4's two towers."""

from itertools import product

from truetoken.checkpoints import tensors
from truetoken.checkpoints.gguf.mmproj.translation import (
    WEIGHT,
    TowerTranslation,
    Translated,
    channels_last,
)
from truetoken.checkpoints.gguf.translation import Config
from truetoken.checkpoints.tensors import ComputedTensor, Tensor
from truetoken.kernels.weights import Weight

_LAYERS = "vision_tower.encoder.layers"
_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_LINEARS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_TABLE = "v.position_embd.weight"


def gemma4v(file: TowerTranslation) -> Translated:
    vision, side, width = _shared(file), file.patch_side, file.width
    table_length, head_size = file.size(_TABLE, 1), file.size("v.blk.0.attn_q_norm.weight", 0)
    kernel = channels_last(file.take_kernel(), side, (width, 3 * side**2))
    table = file.take(_TABLE, 2, table_length, width)
    file.tensors["vision_tower.patch_embedder.input_proj.weight"] = kernel
    file.tensors["vision_tower.patch_embedder.position_embedding_table"] = table
    matrices = {ours: f"{theirs}.linear" for ours, theirs in _LINEARS.items()}
    file.rename_layers(_NORMS | matrices, _LAYERS, WEIGHT)
    if is_clipped := file.has("v.blk.0.attn_q.input_min"):
        for index, (ours, theirs), end in product(
            range(file.num_layers), _LINEARS.items(), _LIMITS
        ):
            limit = file.take(f"v.blk.{index}.{ours}.{end}", 1)
            file.tensors[f"{_LAYERS}.{index}.{theirs}.{end}"] = _as_scalar(limit)
    if standardizes := file.has("v.std_bias"):
        file.rename({"v.std": "vision_tower.std"}, ("_bias", "_scale"))
    vision |= {
        "hidden_size": width,
        "intermediate_size": file.keys.count("vision.feed_forward_length"),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.num_heads,
        "num_key_value_heads": file.size("v.blk.0.attn_k.weight", 0) // head_size,
        "head_dim": head_size,
        "position_embedding_size": table_length,
        "use_clipped_linears": is_clipped,
        "standardize": standardizes,
    }
    # No file says whether an image's rows see each other. They do in every published model but
    # E2B and E4B, which alone have an embedding for each layer.
    is_causal = file.text.config["hidden_size_per_layer_input"]
    text = {} if is_causal else {"use_bidirectional_attention": "vision"}
    return Translated({"model_type": "gemma4", "vision_config": vision, "text_config": text}, {})


def gemma4uv(file: TowerTranslation) -> Translated:
    vision, width, length = _shared(file), file.width, file.size(_TABLE, 1)
    side = file.patch_side * vision["pooling_kernel_size"]
    for ours, theirs, shape in (
        ("v.patch_norm.1.weight", "patch_ln1.weight", (3 * side**2,)),
        ("v.patch_norm.1.bias", "patch_ln1.bias", (3 * side**2,)),
        ("v.patch_embd.weight", "patch_dense.weight", (width, 3 * side**2)),
    ):
        reordered = channels_last(file.take(ours, *shape), side, shape)
        file.tensors[f"vision_embedder.{theirs}"] = reordered
    file.tensors["vision_embedder.patch_dense.bias"] = file.take("v.patch_embd.bias")
    norms = {"v.patch_norm.2": "patch_ln2", "v.patch_norm.3": "pos_norm"}
    file.rename(norms, prefix="vision_embedder.")
    file.tensors["vision_embedder.pos_embedding"] = tensors.with_values(
        file.take(_TABLE, 2, length, width), lambda table: table.swapaxes(0, 1), (length, 2, width)
    )
    vision |= {"mm_embed_dim": width, "mm_posemb_size": length}
    return Translated({"model_type": "gemma4_unified", "vision_config": vision}, {})


def _shared(file: TowerTranslation) -> Config:
    file.check_output("mm.input_projection.weight")
    file.keys.ignore("vision.image_size")  # the converter makes it up
    file.rename({"mm.input_projection": "embed_vision.embedding_projection"}, WEIGHT)
    return {
        "patch_size": file.patch_side,
        "pooling_kernel_size": file.block_side(3),
        "rms_norm_eps": file.norm_eps,
    }


def _as_scalar(tensor: Tensor) -> Tensor:
    return ComputedTensor(
        tensor.name, (), lambda: Weight("F32", tensor.view().to_float32().reshape(()))
    )

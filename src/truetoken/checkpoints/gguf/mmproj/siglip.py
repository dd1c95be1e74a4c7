"""SigLIP's encoder, with the projectors of SmolVLM, Gemma 3 and LFM2-VL."""

from truetoken.checkpoints import tensors
from truetoken.checkpoints.gguf.mmproj.translation import (
    BIASED,
    WEIGHT,
    TowerTranslation,
    Translated,
    channels_last,
)
from truetoken.checkpoints.gguf.translation import Config

_SCOPE = "vision_model"
_KERNEL = f"{_SCOPE}.embeddings.patch_embedding.weight"
_LAYER = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_out": "self_attn.out_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
}
_FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}  # by Pillow's numbers


def idefics3(file: TowerTranslation) -> Translated:
    file.check_output("mm.model.fc.weight")
    file.rename({"mm.model.fc": "connector.modality_projection.proj"}, WEIGHT)
    vision = _encoder(file)
    longest = file.keys.count("vision.preproc_image_size", 4 * vision["image_size"])
    return Translated(
        {"model_type": "idefics3", "vision_config": vision, "scale_factor": file.block_side(2)},
        {
            "size": {"longest_edge": longest},
            "max_image_size": {"longest_edge": vision["image_size"]},
        },
    )


def gemma3(file: TowerTranslation) -> Translated:
    file.check_output("mm.input_projection.weight", axis=-1)
    vision, matrix = _encoder(file), file.take("mm.input_projection.weight")
    norm = tensors.with_values(file.take("mm.soft_emb_norm.weight"), lambda values: values - 1)
    file.tensors["multi_modal_projector.mm_input_projection_weight"] = matrix
    file.tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = norm
    grid = vision["image_size"] // file.patch_side // file.block_side(4)
    config = {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": grid * grid}
    return Translated(config, {})


def lfm2(file: TowerTranslation) -> Translated:
    file.check_output("mm.2.weight")
    vision, side = _encoder(file), file.patch_side
    vision["num_patches"] = file.size("v.position_embd.weight", 0)
    file.tensors[_KERNEL] = channels_last(file.tensors[_KERNEL], side, (file.width, 3 * side**2))
    # A model that reads its tower's last layer but one still has the last in the file.
    last = f"v.blk.{file.num_layers}."
    file.unused = {name: t for name, t in file.unused.items() if not name.startswith(last)}
    has_bias, has_norm = file.has("mm.1.bias"), file.has("mm.input_norm.weight")
    linears, prefix = {"mm.1": "linear_1", "mm.2": "linear_2"}, "multi_modal_projector."
    file.rename(linears, BIASED if has_bias else WEIGHT, prefix=prefix)
    if has_norm:
        file.rename({"mm.input_norm": "layer_norm"}, prefix=prefix)
    config = {
        "model_type": "lfm2_vl",
        "vision_config": vision,
        "downsample_factor": file.block_side(2),
        "projector_hidden_size": file.size("mm.1.weight", 0),
        "projector_bias": has_bias,
        "projector_use_layernorm": has_norm,
    }
    return Translated(config, _lfm2_processor(file))


def _lfm2_processor(file: TowerTranslation) -> Config:
    keys = file.keys
    if (name := keys.text("vision.image_resize_algo", "bilinear")) not in _FILTERS:
        keys.unsupported("vision.image_resize_algo")
    return {
        "resample": _FILTERS[name],
        "min_tiles": keys.count("vision.preproc_min_tiles", 2),
        "max_tiles": keys.count("vision.preproc_max_tiles", 10),
        "tile_size": keys.count("vision.preproc_tile_size", 512),
        "max_pixels_tolerance": keys.number("vision.preproc_max_pixels_tolerance", 2),
    }


def _encoder(file: TowerTranslation) -> Config:
    # Older files have the two names the wrong way round, which only the shapes show.
    is_swapped = file.size("v.blk.0.ffn_up.weight", -1) != file.width
    up, down = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
    file.keys.ignore("vision.feed_forward_length")
    file.rename_layers(_LAYER | {up: "mlp.fc1", down: "mlp.fc2"}, f"{_SCOPE}.encoder.layers")
    file.tensors[_KERNEL] = file.take_kernel()
    outer = {
        "v.patch_embd.bias": "embeddings.patch_embedding.bias",
        "v.position_embd.weight": "embeddings.position_embedding.weight",
    }
    file.rename(outer, ("",), prefix=f"{_SCOPE}.")
    file.rename({"v.post_ln": "post_layernorm"}, prefix=f"{_SCOPE}.")
    return {
        "hidden_size": file.width,
        "intermediate_size": file.size(f"v.blk.0.{up}.weight", 0),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.num_heads,
        "layer_norm_eps": file.norm_eps,
        "patch_size": file.patch_side,
        "image_size": file.keys.count("vision.image_size"),
    }

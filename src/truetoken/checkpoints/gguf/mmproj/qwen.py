"""The tower of Qwen3-VL and Qwen3.5."""

import numpy as np

from truetoken.checkpoints.gguf.mmproj.translation import TowerTranslation, Translated
from truetoken.checkpoints.gguf.translation import Config
from truetoken.checkpoints.tensors import ComputedTensor, Tensor
from truetoken.errors import LoadError
from truetoken.kernels.weights import Weight

_LAYER = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_MERGER = {"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_MIN_PIXELS, _MAX_PIXELS = 256**2, 4096**2


def qwen3vl_merger(file: TowerTranslation) -> Translated:
    keys = file.keys
    file.check_output("mm.2.weight")
    # The first follows from the table. The second is the text model's, which the tower never uses.
    keys.ignore("vision.image_size", "vision.attention.layer_norm_epsilon")
    file.tensors["visual.patch_embed.proj.weight"] = _joined_frames(file)
    outer = {
        "v.patch_embd.bias": "patch_embed.proj.bias",
        "v.position_embd.weight": "pos_embed.weight",
    }
    file.rename(outer, ("",), prefix="visual.")
    file.rename_layers(_LAYER, "visual.blocks")
    file.rename(_MERGER, prefix="visual.merger.")
    vision = {
        "hidden_size": file.width,
        "intermediate_size": keys.count("vision.feed_forward_length"),
        "depth": file.num_layers,
        "num_heads": file.num_heads,
        "patch_size": file.patch_side,
        "spatial_merge_size": keys.count("vision.spatial_merge_size", 2),
        "num_position_embeddings": file.size("v.position_embd.weight", 0),
        "deepstack_visual_indexes": _deepstack(file),
    }
    size = {
        "shortest_edge": keys.count("vision.image_min_pixels", _MIN_PIXELS),
        "longest_edge": keys.count("vision.image_max_pixels", _MAX_PIXELS),
    }
    config = {
        "model_type": file.text.model_type.removesuffix("_text"),
        "vision_config": vision,
        "text_config": _text_config(file),
    }
    return Translated(config, {"size": size})


def _joined_frames(file: TowerTranslation) -> Tensor:
    """The file has a kernel for each of a patch's two frames."""
    frames = [file.take_kernel(f"v.patch_embd.weight{suffix}") for suffix in ("", ".1")]

    def stack() -> Weight:
        return Weight("F32", np.stack([frame.view().to_float32() for frame in frames], axis=2))

    shape = frames[0].shape
    return ComputedTensor(frames[0].name, (*shape[:2], len(frames), *shape[2:]), stack)


def _deepstack(file: TowerTranslation) -> list[int]:
    """Moves the mergers, which the file numbers by their layers. Returns those layers."""
    flags = file.keys.per_layer("vision.is_deepstack_layers", file.num_layers, 0)
    layers = [index for index, flag in enumerate(flags) if flag]
    if len(layers) != (wanted := file.text.keys.count("n_deepstack_layers", 0)):
        raise LoadError(
            f"{file.keys.path} is another model's tower: it has {len(layers)} deepstack layers, "
            f"and this model takes {wanted}"
        )
    for number, layer in enumerate(layers):
        names = {f"v.deepstack.{layer}.{ours}": theirs for ours, theirs in _DEEPSTACK.items()}
        file.rename(names, prefix=f"visual.deepstack_merger_list.{number}.")
    return layers


def _text_config(file: TowerTranslation) -> Config:
    if (key := "rope.dimension_sections") not in (keys := file.text.keys):
        return {}
    return {"rope_parameters": {"mrope_section": keys.array(key)[:3].tolist()}}

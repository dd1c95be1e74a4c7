"""GPT-2 and GPT-NeoX."""

from functools import partial

from truetoken.checkpoints import tensors
from truetoken.checkpoints.gguf.translation import Config, Translation

_MODULES = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down")


def gpt2(file: Translation) -> Config:
    outer = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
    layer = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    file.rename(outer, biased=["output_norm"], prefix="transformer.")
    file.rename({"output": "lm_head"})
    names = dict(zip(_MODULES, layer, strict=True))
    file.rename_layers(names, biased=_MODULES, prefix="transformer.h")
    file.edit(("c_attn.weight", "c_proj.weight", "c_fc.weight"), tensors.Tensor.transposed)
    file.keys.ignore("feed_forward_length")  # the converter writes 4 * hidden_size regardless
    return file.sizes() | {
        "model_type": "gpt2",
        "n_inner": file.shape("blk.0.ffn_up.weight")[0],
        "layer_norm_epsilon": file.keys.number("attention.layer_norm_epsilon"),
    }


def gpt_neox(file: Translation) -> Config:
    config = file.decoder(
        "gpt_neox",
        rms_norm_eps=None,
        layer_norm_eps=file.keys.number("attention.layer_norm_epsilon"),
        use_parallel_residual=file.keys.flag("use_parallel_residual", True),
        attention_bias=file.has_attention_bias(),
    )
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    outer = {"token_embd": "embed_in", "output_norm": "final_layer_norm"}
    layer = (
        *("input_layernorm", "attention.query_key_value", "attention.dense"),
        *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    )
    file.rename(outer, biased=["output_norm"], prefix="gpt_neox.")
    file.rename({"output": "embed_out"})
    names = dict(zip(_MODULES, layer, strict=True))
    file.rename_layers(names, biased=_MODULES, prefix="gpt_neox.layers")
    # The file has all queries, then keys, then values; transformers has the three for each head.
    axes = 3, config["num_attention_heads"], -1
    by_head = partial(tensors.swap_row_axes, axes=axes, swapped=(0, 1))
    file.edit(("query_key_value.weight", "query_key_value.bias"), by_head)
    return config

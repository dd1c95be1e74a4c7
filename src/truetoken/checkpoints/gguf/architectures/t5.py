"""T5, T5 1.1 and FLAN-T5."""

from truetoken.checkpoints.gguf.translation import Config, Translation


def t5(file: Translation) -> Config:
    keys, sizes = file.keys, file.sizes()
    gated = file.has("enc.blk.0.ffn_gate.weight")
    num_decoder_layers = keys.count("decoder_block_count", file.num_layers)
    if num_decoder_layers > len(file.unused):
        keys.invalid("decoder_block_count", "the number of layers in the file")
    file.rename({"token_embd": "shared", "output": "lm_head"})
    for stack, num_layers in (("encoder", file.num_layers), ("decoder", num_decoder_layers)):
        file.rename({f"{stack[:3]}.output_norm": f"{stack}.final_layer_norm"})
        names = _layer(is_decoder=stack == "decoder", gated=gated)
        for index in range(num_layers):
            file.rename(names, saved=f"{stack[:3]}.blk.{index}.", prefix=f"{stack}.block.{index}.")
    file.unused.pop("dec.blk.0.cross_attn_rel_b.weight", None)  # nothing reads the first T5's
    keys.ignore("attention.layer_norm_epsilon")  # the converter writes the one value twice
    return {
        "model_type": "t5",
        "is_encoder_decoder": True,
        "vocab_size": sizes["vocab_size"],
        "d_model": sizes["hidden_size"],
        "d_kv": sizes["head_dim"],
        "d_ff": keys.count("feed_forward_length"),
        "num_heads": sizes["num_attention_heads"],
        "num_layers": file.num_layers,
        "num_decoder_layers": num_decoder_layers,
        "relative_attention_num_buckets": keys.count("attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_rms_epsilon"),
        "decoder_start_token_id": keys.count("decoder_start_token_id", 0),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        # T5 1.1, which is gated and has an output of its own, does not scale it.
        "scale_decoder_outputs": sizes["tie_word_embeddings"] or not gated,
    }


def _layer(*, is_decoder: bool, gated: bool) -> dict[str, str]:
    mlp = f"layer.{1 + is_decoder}"
    names = {
        "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
        "ffn_norm": f"{mlp}.layer_norm",
        "ffn_gate": f"{mlp}.DenseReluDense.wi_0",
        "ffn_up": f"{mlp}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        "ffn_down": f"{mlp}.DenseReluDense.wo",
    }
    kinds = [("attn", "SelfAttention"), ("cross_attn", "EncDecAttention")]
    for index, (ours, theirs) in enumerate(kinds[: 1 + is_decoder]):
        names[f"{ours}_norm"] = f"layer.{index}.layer_norm"
        names |= {f"{ours}_{part}": f"layer.{index}.{theirs}.{part}" for part in "qkvo"}
    return names

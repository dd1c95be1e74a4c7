"""GPT-NeoX and Pythia."""

from dataclasses import replace

from truetoken.models.decoder import Decoder, DecoderLayout
from truetoken.models.families.common import layer_range, read_attention, read_decoder, read_mlp
from truetoken.models.settings import Settings


def gpt_neox(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=50432,
        hidden_size=6144,
        intermediate_size=24576,
        num_hidden_layers=44,
        num_attention_heads=64,
        hidden_act="gelu",
    ).with_values(
        num_key_value_heads=None,
        head_dim=None,
        rope_theta=config.number("rotary_emb_base", 10000),
        partial_rotary_factor=config.number("rotary_pct", 0.25),
        rms_norm_eps=config.number("layer_norm_eps", 1e-5, zero=True),
    )
    attention = read_attention(config, partial=True, bias=config.flag("attention_bias", True))
    attention = replace(
        attention, module="attention", qkv=("query_key_value",), qkv_by_head=True, out="dense"
    )
    mlp = read_mlp(config, bias=True)
    mlp = replace(mlp, gated=False, up=("dense_h_to_4h",), down="dense_4h_to_h")
    return replace(
        read_decoder(config, [attention for _ in layer_range(config)], mlp),
        layout=DecoderLayout(
            embedding="embed_in", final_norm="final_layer_norm", output=("embed_out", "lm_head")
        ),
        norm="layer",
        parallel=config.flag("use_parallel_residual", True),
    )

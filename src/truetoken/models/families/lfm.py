"""LFM2, dense and with experts, and LFM3: gated short convolutions among attention layers."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.decoder import Decoder, DecoderLayout
from truetoken.models.families.common import (
    QK_NORMS,
    layer_range,
    layer_types,
    read_attention,
    read_decoder,
    read_experts,
    windowed,
)
from truetoken.models.layers.mlp import Mlp
from truetoken.models.layers.short_conv import ShortConv
from truetoken.models.recorder import Sublayer
from truetoken.models.rotary import rope_of_layer_type
from truetoken.models.settings import Settings

_CONV = "conv"
_LAYOUT = DecoderLayout(
    final_norm="embedding_norm",
    mixer_norms=("operator_norm", None),
    feed_forward_norms=("ffn_norm", None),
)
_SANDWICH = replace(
    _LAYOUT,
    mixer_norms=("operator_norm", "post_operator_norm"),
    feed_forward_norms=("ffn_norm", "post_ffn_norm"),
)
_LFM2 = {"vocab_size": 65536, "num_key_value_heads": 8, "conv_L_cache": 3}
_LFM3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def lfm2(config: Settings) -> Decoder:
    config = _common(config).with_defaults(**_LFM2, hidden_size=2560, block_ffn_dim_multiplier=1)
    size = config.count("block_ff_dim", config.count("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if config.has("block_ffn_dim_multiplier"):
            step = config.count("block_multiple_of", 256)
            size = -(-int(config.number("block_ffn_dim_multiplier") * size) // step) * step
    return replace(read_decoder(config, _lfm2_mixers(config), _mlp(size)), layout=_LAYOUT)


def lfm2_moe(config: Settings) -> Decoder:
    config = _common(config).with_defaults(
        **_LFM2, hidden_size=2048, moe_intermediate_size=1792, num_experts=32, num_experts_per_tok=4
    )
    experts = replace(
        read_experts(config, "num_experts"),
        sigmoid=True,
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
        module="feed_forward",
        choice_bias="expert_bias" if config.flag("use_expert_bias", True) else None,
        names=("w1", "w3", "w2"),
    )
    mlp = _mlp(config.count("intermediate_size", 7168))
    num_dense = config.count("num_dense_layers", 2, least=0)
    parts: list[Sublayer] = [mlp if index < num_dense else experts for index in layer_range(config)]
    return replace(read_decoder(config, _lfm2_mixers(config), parts), layout=_LAYOUT)


def lfm3(config: Settings) -> Decoder:
    config.unsupported_if_set("rope_scaling", "partial_rotary_factor")
    config = _common(config).with_defaults(
        vocab_size=128000,
        hidden_size=2048,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=128,
        sliding_window=256,
        conv_L_cache=7,
    )
    if not config.has("rope_parameters"):
        config = config.with_values(rope_parameters=_LFM3_ROPE)
    mixers: dict[str, Sublayer] = {_CONV: _convolution(config)}
    for kind in (FULL, SLIDING):
        rope = rope_of_layer_type(config, kind, config.number("rope_theta"))
        attention = read_attention(config, rope, bias=config.flag("attention_bias", False))
        gated = config.flag("use_attention_gate", True)
        attention = replace(attention, qk_norms=QK_NORMS, gate="per_head" if gated else None)
        mixers[kind] = windowed(config, attention, kind)
    default = [(SLIDING, _CONV, FULL, _CONV)[i % 4] if i else _CONV for i in layer_range(config)]
    kinds = layer_types(config, default, list(mixers))
    mlp = _mlp(config.count("intermediate_size", 7680))
    layout = _SANDWICH if config.flag("use_sandwich_norm", True) else _LAYOUT
    return replace(read_decoder(config, [mixers[kind] for kind in kinds], mlp), layout=layout)


def _common(config: Settings) -> Settings:
    return config.with_defaults(max_position_embeddings=128000, rope_theta=1e6).with_values(
        hidden_act=None,
        rms_norm_eps=config.number("norm_eps", 1e-5, zero=True),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )


def _lfm2_mixers(config: Settings) -> list[Sublayer]:
    norms, layers = ("q_layernorm", "k_layernorm"), layer_range(config)
    attention = replace(read_attention(config), qk_norms=norms, out="out_proj")
    full = config.counts("full_attn_idxs", list(layers))
    kinds = layer_types(config, [FULL if i in full else _CONV for i in layers], (FULL, _CONV))
    return [attention if kind == FULL else _convolution(config) for kind in kinds]


def _convolution(config: Settings) -> ShortConv:
    return ShortConv(num_taps=config.count("conv_L_cache"), bias=config.flag("conv_bias", False))


def _mlp(size: int) -> Mlp:
    return Mlp(size=size, activation="silu", module="feed_forward", up=("w1", "w3"), down="w2")

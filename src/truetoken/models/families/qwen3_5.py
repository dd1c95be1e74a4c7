"""Qwen3.5 and its successors: gated delta net in most layers, gated attention in the rest."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL
from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    QK_NORMS,
    every,
    layer_types,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
)
from truetoken.models.layers.delta_net import DeltaNet
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Sublayer
from truetoken.models.settings import MAX_HEAD_SIZE, Settings

_LINEAR = "linear_attention"
_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


def qwen3_5_text(config: Settings) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, intermediate_size=12288, num_key_value_heads=4)
    return _hybrid(config, read_mlp(config))


def qwen3_5_moe_text(config: Settings) -> Decoder:
    config = config.with_defaults(
        **_DEFAULTS,
        hidden_size=2048,
        num_hidden_layers=40,
        num_key_value_heads=2,
        moe_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
    )
    experts = read_experts(config, "num_experts")
    size = config.count("shared_expert_intermediate_size", 512)
    shared = Mlp(size=size, activation=experts.activation, module="shared_expert")
    return _hybrid(config, replace(experts, shared=shared))


def _hybrid(config: Settings, feed_forward: Sublayer) -> Decoder:
    # The rotary sections for height and width all see the same position in text.
    attention = read_attention(config, partial=True, bias=config.flag("attention_bias", False))
    attention = replace(attention, qk_norms=QK_NORMS, gate="in_queries")
    delta_net = DeltaNet(
        num_key_heads=config.count("linear_num_key_heads", 16),
        num_value_heads=config.count("linear_num_value_heads", 32),
        key_size=config.count("linear_key_head_dim", 128, most=MAX_HEAD_SIZE),
        value_size=config.count("linear_value_head_dim", 128, most=MAX_HEAD_SIZE),
        num_taps=config.count("linear_conv_kernel_dim", 4),
        activation=config.activation("hidden_act", "silu"),
        tiled_heads=config.flag("linear_value_heads_tiled", False),  # as GGUF orders them
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
    default = every(config.count("full_attention_interval", 4), config, _LINEAR)
    kinds = layer_types(config, default, (FULL, _LINEAR))
    mixers: list[Sublayer] = [attention if kind == FULL else delta_net for kind in kinds]
    return replace(read_decoder(config, mixers, feed_forward), norm="rms_plus_one")

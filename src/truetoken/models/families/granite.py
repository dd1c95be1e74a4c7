"""Granite 3, dense and with experts: Llama with four multipliers."""

from dataclasses import replace

from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    layer_range,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
)
from truetoken.models.recorder import Sublayer
from truetoken.models.settings import Settings


def granite(config: Settings) -> Decoder:
    return _granite(config, read_mlp(config, bias=config.flag("mlp_bias", False)))


def granitemoe(config: Settings) -> Decoder:
    config = config.with_defaults(
        intermediate_size=11008, num_local_experts=8, num_experts_per_tok=2
    )
    experts = replace(
        read_experts(config, "num_local_experts", size="intermediate_size"),
        module="block_sparse_moe",
        router=("router.layer", "router"),
        stacked_up=("input_linear.weight", "experts.gate_up_proj"),
        stacked_down=("output_linear.weight", "experts.down_proj"),
    )
    return _granite(config, experts)


def _granite(config: Settings, feed_forward: Sublayer) -> Decoder:
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    attention = replace(attention, scale=config.number("attention_multiplier", 1))
    return replace(
        read_decoder(config, [attention for _ in layer_range(config)], feed_forward),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )

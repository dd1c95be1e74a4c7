"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    every,
    layer_types,
    read_attention,
    read_decoder,
    read_experts,
    windowed,
)
from truetoken.models.settings import Settings

_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_ALPHA = 1.702  # clamped_swiglu's


def gpt_oss(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        sliding_window=128,
        rope_theta=150000,
        rms_norm_eps=1e-5,
        num_local_experts=128,
        num_experts_per_tok=4,
    ).with_values(hidden_act=None)
    if not config.has("rope_parameters"):
        config = config.with_values(rope_parameters=_ROPE)
    if config.number("swiglu_alpha", _ALPHA) != _ALPHA:
        config.unsupported("swiglu_alpha")
    attention = read_attention(config, bias=config.flag("attention_bias", True))
    attention = replace(attention, sinks=True)
    experts = replace(
        read_experts(config, "num_experts", "num_local_experts", size="intermediate_size"),
        activation="clamped_swiglu",
        limit=config.number("swiglu_limit", 7),
        bias=True,
        router=("router",),
        interleaved=True,
    )
    kinds = layer_types(config, every(2, config))
    return read_decoder(config, [windowed(config, attention, kind) for kind in kinds], experts)

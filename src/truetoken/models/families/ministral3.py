"""Ministral 3: Mistral whose queries grow with their position."""

from dataclasses import replace

from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    layer_range,
    read_attention,
    read_decoder,
    read_mlp,
    windowed,
)
from truetoken.models.rotary import rope_settings
from truetoken.models.settings import Settings

_ORIGINAL = "original_max_position_embeddings"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    _ORIGINAL: 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=131072,
        intermediate_size=14336,
        num_hidden_layers=34,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
    )
    if not config.has("rope_parameters"):
        config = config.with_values(rope_parameters=_ROPE)
    rope = rope_settings(config)
    attention = windowed(config, read_attention(config, rope))
    if beta := rope.number("llama_4_scaling_beta", 0, zero=True):
        period = rope.count(_ORIGINAL, config.count("max_position_embeddings"))
        attention = replace(attention, query_growth=(beta, period))
    return read_decoder(config, [attention for _ in layer_range(config)], read_mlp(config))

"""Mistral: Llama with a sliding window."""

from truetoken.checkpoints.config_terms import SLIDING
from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    layer_range,
    layer_types,
    read_attention,
    read_decoder,
    read_mlp,
    windowed,
)
from truetoken.models.settings import Settings


def mistral(config: Settings) -> Decoder:
    config = config.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    attention = read_attention(config)
    kinds = layer_types(config, [SLIDING for _ in layer_range(config)])
    return read_decoder(config, [windowed(config, attention, k) for k in kinds], read_mlp(config))

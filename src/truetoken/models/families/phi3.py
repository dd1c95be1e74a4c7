"""Phi-3, whose projections are fused."""

from dataclasses import replace

from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    layer_range,
    read_attention,
    read_decoder,
    read_mlp,
    windowed,
)
from truetoken.models.rotary import rope_settings, rope_type
from truetoken.models.settings import Settings


def phi3(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    rope = rope_settings(config)
    if rope_type(rope) in ("su", "yarn"):  # Phi-3's first names for it
        rope = rope.with_values(rope_type="longrope")
    attention = replace(read_attention(config, rope, partial=True), qkv=("qkv_proj",))
    mlp = replace(read_mlp(config), up=("gate_up_proj",))
    return read_decoder(config, [windowed(config, attention) for _ in layer_range(config)], mlp)

"""SmolLM3: Llama in which some layers have no positions."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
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


def smollm3(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=128256,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    layers, interval = layer_range(config), config.count("no_rope_layer_interval", 4)
    # Despite the key's name, 1 means that the layer does rotate.
    rotates = config.counts("no_rope_layers", [(index + 1) % interval for index in layers])
    if len(rotates) < len(layers):
        config.invalid("no_rope_layers", f"a list of {len(layers)} numbers")
    slides = config.flag("use_sliding_window", False)
    kinds = layer_types(config, [SLIDING if slides and not rotates[i] else FULL for i in layers])
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    unrotated = replace(attention, rotary=None)
    mixers = [windowed(config, attention if rotates[i] else unrotated, kinds[i]) for i in layers]
    return read_decoder(config, mixers, read_mlp(config, bias=config.flag("mlp_bias", False)))

"""Qwen2 and Qwen2.5, and Qwen3, which norms each head in place of a bias."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    QK_NORMS,
    layer_range,
    layer_types,
    read_attention,
    read_decoder,
    read_mlp,
    windowed,
)
from truetoken.models.layers.attention import Attention
from truetoken.models.settings import Settings

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def qwen2(config: Settings) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    return _qwen(config, replace(read_attention(config), qkv_bias=True))


def qwen3(config: Settings) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, head_dim=128)
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    return _qwen(config, replace(attention, qk_norms=QK_NORMS))


def _qwen(config: Settings, attention: Attention) -> Decoder:
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    first = config.count("max_window_layers", 28, least=0)
    kinds = layer_types(config, [SLIDING if i >= first else FULL for i in layer_range(config)])
    return read_decoder(config, [windowed(config, attention, k) for k in kinds], read_mlp(config))


def qwen3_vl_text(config: Settings) -> Decoder:
    return qwen3(config.with_defaults(max_position_embeddings=128000, rope_theta=5e5))

"""Reads the keys of config.json that most families share with Llama."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.decoder import Decoder, Layer
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.experts import Experts
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Sublayer
from truetoken.models.rotary import read_rotary, rope_settings
from truetoken.models.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings

QK_NORMS = ("q_norm", "k_norm")
_MAX_EXPERTS = 1 << 16


def classifies(config: Settings) -> bool:
    """Whether the checkpoint's class has a head that scores whole texts."""
    return "ForSequenceClassification" in str(config.values.get("architectures"))


def layer_range(config: Settings) -> range:
    return range(config.count("num_hidden_layers", 32, most=MAX_LAYERS))


def read_attention(
    config: Settings, rope: Settings | None = None, *, partial: bool = False, bias: bool = False
) -> Attention:
    """Reads a layer's attention. With `partial`, it may rotate just the first part of each head."""
    num_heads = config.count("num_attention_heads", 32)
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {num_heads}")
    hidden_size = config.count("hidden_size", 4096)
    size = config.count("head_dim", hidden_size // num_heads, most=MAX_HEAD_SIZE)
    context = config.count("max_position_embeddings", 2048)
    rope = rope or rope_settings(config)
    return Attention(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=size,
        scale=1 / math.sqrt(size),
        rotary=read_rotary(rope, head_size=size, context=context, partial=partial),
        qkv_bias=bias,
        out_bias=bias,
    )


def read_mlp(config: Settings, *, bias: bool = False) -> Mlp:
    size = config.count("intermediate_size", 11008)
    return Mlp(size=size, activation=config.activation("hidden_act", "silu"), bias=bias)


def read_experts(
    config: Settings,
    *count_keys: str,
    size: str = "moe_intermediate_size",
    top_k: str = "num_experts_per_tok",
) -> Experts:
    """Reads a mixture of experts. The arguments name keys; the first of `count_keys` set counts."""
    count = config.count(next(filter(config.has, count_keys), count_keys[-1]), most=_MAX_EXPERTS)
    return Experts(
        num_experts=count,
        top_k=config.count(top_k, most=count),
        size=config.count(size),
        activation=config.activation("hidden_act", "silu"),
    )


def read_decoder(
    config: Settings, mixers: Iterable[Sublayer], feed_forward: Sublayer | Sequence[Sublayer]
) -> Decoder:
    """Reads a decoder round its mixers. `feed_forward` is one for all layers, or one for each."""
    config.unsupported_if_set("per_layer_config")
    parts = feed_forward if isinstance(feed_forward, Sequence) else [feed_forward] * MAX_LAYERS
    return Decoder(
        layers=tuple(map(Layer, mixers, parts)),
        vocab_size=config.count("vocab_size", 32000),
        context=config.count("max_position_embeddings", 2048),
        hidden_size=config.count("hidden_size", 4096),
        norm_eps=config.number("rms_norm_eps", 1e-6, zero=True),
        tied=config.flag("tie_word_embeddings", False),
    )


def layer_types(
    config: Settings, default: Sequence[str], known: Sequence[str] = (FULL, SLIDING)
) -> Sequence[str]:
    kinds = config.values["layer_types"] if config.has("layer_types") else list(default)
    if not isinstance(kinds, list) or len(kinds) != len(layer_range(config)):
        config.invalid("layer_types", f"a list of {len(layer_range(config))} names")
    if any(kind not in known for kind in kinds):
        config.unsupported("layer_types")
    return kinds


def every(period: int, config: Settings, other: str = SLIDING) -> list[str]:
    """Layer types in which each `period`th layer has full attention."""
    return [other if (index + 1) % period else FULL for index in layer_range(config)]


def both_ways(config: Settings, attention: Attention, kind: str, window_key: str) -> Attention:
    """An encoder's attention. In a sliding layer, half of the window lies on each side."""
    radius = config.count(window_key, least=2) // 2 if kind == SLIDING else None
    return replace(attention, bidirectional=True, radius=radius)


def windowed(config: Settings, attention: Attention, kind: str = SLIDING) -> Attention:
    if kind != SLIDING or not config.has("sliding_window"):
        return attention
    return replace(attention, window=config.count("sliding_window"))

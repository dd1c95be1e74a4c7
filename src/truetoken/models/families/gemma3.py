"""Gemma 3: local and global layers, with a norm on each side of each part."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.classifier import SCORE_HEAD
from truetoken.models.decoder import Decoder, DecoderLayout
from truetoken.models.encoder import Encoder
from truetoken.models.families.common import (
    QK_NORMS,
    both_ways,
    classifies,
    every,
    layer_types,
    read_attention,
    read_decoder,
    windowed,
)
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.rotary import rope_of_layer_type
from truetoken.models.settings import Settings

LAYOUT = DecoderLayout(
    mixer_norms=("input_layernorm", "post_attention_layernorm"),
    feed_forward_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def gemma3_text(config: Settings) -> Decoder:
    config.unsupported_if_set("use_bidirectional_attention")
    return _stack(config, windowed)


def bidirectional_gemma3(config: Settings) -> Encoder:
    """EmbeddingGemma: a `gemma3_text` model with `use_bidirectional_attention`."""
    stack = _stack(config, partial(both_ways, window_key="sliding_window"))
    return Encoder(stack=stack, classifier=SCORE_HEAD if classifies(config) else None)


def _stack(
    config: Settings, with_reach: Callable[[Settings, Attention, str], Attention]
) -> Decoder:
    # transformers accepts a cap on Gemma 3's attention scores but does not apply it.
    config.unsupported_if_set("attn_logit_softcapping")
    config = config.with_defaults(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    thetas = config.number("rope_local_base_freq", 1e4), config.number("rope_theta", 1e6)
    mixers = {}
    for kind, theta in zip((SLIDING, FULL), thetas, strict=True):
        rope = rope_of_layer_type(config, kind, theta)
        attention = read_attention(config, rope, bias=config.flag("attention_bias", False))
        mixers[kind] = with_reach(config, replace(attention, scale=scale, qk_norms=QK_NORMS), kind)
    kinds = layer_types(config, every(config.count("sliding_window_pattern", 6), config))
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    mlp = Mlp(size=config.count("intermediate_size"), activation=activation)
    cap = "final_logit_softcapping"
    return replace(
        read_decoder(config, [mixers[kind] for kind in kinds], mlp),
        layout=LAYOUT,
        norm="rms_plus_one",
        embedding_scale=math.sqrt(config.count("hidden_size")),
        logit_softcap=config.number(cap) if config.has(cap) else None,
    )


def gemma3(config: Settings) -> Decoder:
    """The text model of a checkpoint that also sees images."""
    text = config.section("text_config")
    text.unsupported_if_set("final_logit_softcapping")  # transformers ignores it here
    return replace(gemma3_text(text), tied=config.flag("tie_word_embeddings", True))

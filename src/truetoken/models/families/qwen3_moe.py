"""Qwen3 with experts."""

from dataclasses import replace

from truetoken.models.decoder import Decoder, Layer
from truetoken.models.families.common import (
    QK_NORMS,
    layer_range,
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
    windowed,
)
from truetoken.models.layers.experts import Experts
from truetoken.models.recorder import Sublayer
from truetoken.models.settings import Settings


def qwen3_moe(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        sliding_window=4096,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
    )
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    attention = replace(attention, qk_norms=QK_NORMS)
    if config.flag("use_sliding_window", False):
        attention = windowed(config, attention)
    experts = read_experts(config, "num_local_experts", "num_experts")
    experts = replace(experts, normalize=config.flag("norm_topk_prob", False))
    step, dense = config.count("decoder_sparse_step", 1), config.counts("mlp_only_layers", [])
    parts: list[Sublayer] = [
        read_mlp(config) if index in dense or (index + 1) % step else experts
        for index in layer_range(config)
    ]
    return read_decoder(config, [attention] * len(parts), parts)


def qwen3_vl_moe_text(config: Settings) -> Decoder:
    config = config.with_defaults(
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=16,
        max_position_embeddings=128000,
        rope_theta=5e5,
        moe_intermediate_size=1408,
        num_experts=60,
        num_experts_per_tok=4,
        tie_word_embeddings=True,
    )
    model = qwen3_moe(config.with_values(norm_topk_prob=True, use_sliding_window=False))
    layers = (
        Layer(mixer, replace(part, may_be_transposed=True) if isinstance(part, Experts) else part)
        for mixer, part in model.layers
    )
    return replace(model, layers=tuple(layers))

"""OLMo 2, which norms each part's output and not its input, and Olmo 3, which adds windows."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.decoder import Decoder, DecoderLayout
from truetoken.models.families.common import (
    QK_NORMS,
    every,
    layer_range,
    layer_types,
    read_attention,
    read_decoder,
    read_mlp,
    windowed,
)
from truetoken.models.layers.attention import Attention
from truetoken.models.rotary import rope_of_layer_type, rope_settings
from truetoken.models.settings import Settings

_LAYOUT = DecoderLayout(
    mixer_norms=(None, "post_attention_layernorm"),
    feed_forward_norms=(None, "post_feedforward_layernorm"),
)
_THETA = 5e5


def olmo2(config: Settings) -> Decoder:
    return _olmo(config, [_attention(config, rope_settings(config))] * len(layer_range(config)))


def olmo3(config: Settings) -> Decoder:
    config = config.with_defaults(sliding_window=4096)
    # transformers gives a plain `rope_theta` to the full layers alone.
    thetas = {FULL: config.number("rope_theta", _THETA), SLIDING: _THETA}
    mixers = {
        kind: windowed(config, _attention(config, rope_of_layer_type(config, kind, theta)), kind)
        for kind, theta in thetas.items()
    }
    return _olmo(config, [mixers[kind] for kind in layer_types(config, every(4, config))])


def _attention(config: Settings, rope: Settings) -> Attention:
    attention = read_attention(config, rope, bias=config.flag("attention_bias", False))
    return replace(attention, qk_norms=QK_NORMS, qk_norms_span_heads=True)


def _olmo(config: Settings, mixers: list[Attention]) -> Decoder:
    config = config.with_defaults(vocab_size=50304, rms_norm_eps=1e-5)
    return replace(read_decoder(config, mixers, read_mlp(config)), layout=_LAYOUT)

"""GPT-2."""

import math
from dataclasses import replace

from truetoken.models.decoder import Decoder, DecoderLayout, Layer
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.settings import MAX_LAYERS, Settings

_LAYOUT = DecoderLayout(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    mixer_norms=("ln_1", None),
    feed_forward_norms=("ln_2", None),
    transposed=True,
)


def gpt2(config: Settings) -> Decoder:
    hidden_size = config.count("hidden_size", config.count("n_embd", 768))
    num_heads = config.count("num_attention_heads", config.count("n_head", 12))
    num_layers = config.count("n_layer", 12, most=MAX_LAYERS)
    num_layers = config.count("num_hidden_layers", num_layers, most=MAX_LAYERS)
    if hidden_size % num_heads:
        config.invalid("n_head", f"a divisor of the hidden size, {hidden_size}")
    head_size = hidden_size // num_heads
    scale = 1 / math.sqrt(head_size) if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    first = Attention(num_heads=num_heads, num_kv_heads=num_heads, head_size=head_size, scale=scale)
    first = replace(
        first, qkv_bias=True, out_bias=True, module="attn", qkv=("c_attn",), out="c_proj"
    )
    mixers = [replace(first, scale=scale / (i + 1 if by_depth else 1)) for i in range(num_layers)]
    size = config.count("n_inner", 4 * hidden_size)
    activation = config.activation("activation_function", "gelu_new")
    mlp = Mlp(size=size, activation=activation, gated=False, bias=True, up=("c_fc",), down="c_proj")
    return Decoder(
        layers=tuple(Layer(mixer, mlp) for mixer in mixers),
        vocab_size=config.count("vocab_size", 50257),
        context=config.count("max_position_embeddings", config.count("n_positions", 1024)),
        hidden_size=hidden_size,
        norm_eps=config.number("layer_norm_epsilon", 1e-5, zero=True),
        tied=config.flag("tie_word_embeddings", True),
        layout=_LAYOUT,
        norm="layer",
    )

"""ModernBERT: rotary positions, a norm before each part, and local and global layers."""

from dataclasses import replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.models.classifier import ClassifierHead, HeadTransform
from truetoken.models.decoder import DecoderLayout
from truetoken.models.encoder import Encoder, MaskedHead
from truetoken.models.families.common import (
    both_ways,
    classifies,
    layer_range,
    layer_types,
    read_attention,
    read_decoder,
)
from truetoken.models.layers.mlp import Mlp
from truetoken.models.rotary import rope_of_layer_type
from truetoken.models.settings import Settings

_LAYOUT = DecoderLayout(
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    final_norm="final_norm",
    mixer_norms=("attn_norm", None),
    feed_forward_norms=("mlp_norm", None),
)
_THETAS = {FULL: ("global_rope_theta", 160000), SLIDING: ("local_rope_theta", 10000)}
# From the kernels' names to torch's.
_ACTIVATIONS = {
    "none": "Identity",
    "relu": "ReLU",
    "silu": "SiLU",
    "gelu": "GELU",
    "gelu_tanh": "GELUTanh",
}


def modernbert(config: Settings) -> Encoder:
    config = config.with_defaults(
        vocab_size=50368,
        hidden_size=768,
        intermediate_size=1152,
        num_hidden_layers=22,
        num_attention_heads=12,
        max_position_embeddings=8192,
        local_attention=128,
        tie_word_embeddings=True,
    )
    if config.has("sliding_window"):  # transformers' name for half of the window
        config = config.with_values(local_attention=2 * config.count("sliding_window"))
    if config.values.get("local_rope_theta", True) is None:  # which once meant the global one
        config = config.with_values(local_rope_theta=config.number(*_THETAS[FULL]))
    period = config.count("global_attn_every_n_layers", 3)
    kinds = layer_types(config, [SLIDING if i % period else FULL for i in layer_range(config)])
    mixers = {}
    for kind in dict.fromkeys(kinds):
        rope = rope_of_layer_type(
            config, kind, config.number(*_THETAS[kind]), scaled=(FULL, SLIDING)
        )
        attention = read_attention(config, rope, bias=config.flag("attention_bias", False))
        attention = replace(attention, module="attn", qkv=("Wqkv",), out="Wo")
        mixers[kind] = both_ways(config, attention, kind, "local_attention")
    mlp = Mlp(
        size=config.count("intermediate_size"),
        activation=config.activation("hidden_activation", "gelu"),
        bias=config.flag("mlp_bias", False),
        up=("Wi",),
        down="Wo",
    )
    stack = replace(
        read_decoder(config, [mixers[kind] for kind in kinds], mlp),
        layout=_LAYOUT,
        norm="layer" if config.flag("norm_bias", False) else "layer_without_bias",
        norm_eps=config.number("norm_eps", 1e-5, zero=True),
    )
    has_bias = config.flag("classifier_bias", False)
    if not classifies(config):
        head = MaskedHead(
            activation=config.activation("classifier_activation", "gelu"),
            dense="head.dense",
            dense_has_bias=has_bias,
            norm="head.norm",
            decoder="decoder",
            biases=("decoder.bias",) * config.flag("decoder_bias", True),
        )
        return Encoder(stack=stack, masked_head=head)
    if (mode := config.text("classifier_pooling", "cls")) not in ("cls", "mean"):
        config.invalid("classifier_pooling", "cls or mean")
    transform = HeadTransform(
        "head.dense",
        _activation(config),
        has_bias,
        "head.norm",
        stack.norm_eps,
        stack.norm == "layer",
    )
    return Encoder(stack=stack, classifier=ClassifierHead(mode, transform, "classifier"))


def _activation(config: Settings) -> str:
    if config.text("classifier_activation", "gelu") == "tanh":
        return "Tanh"
    return _ACTIVATIONS[config.activation("classifier_activation", "gelu")]

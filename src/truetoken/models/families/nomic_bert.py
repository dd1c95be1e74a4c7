"""Nomic's BERT: rotary positions, a gated MLP and no biases.

It is published with the config keys and tensor names of its own code, and transformers has others.
"""

from dataclasses import replace

from truetoken.models.encoder import Encoder, MaskedHead
from truetoken.models.families.bert import BERT_CLASSIFIER, read_post_norm_stack, with_heads
from truetoken.models.families.common import read_attention
from truetoken.models.post_norm import PostNormLayout
from truetoken.models.rotary import rope_settings, rope_type
from truetoken.models.settings import MAX_LAYERS, Settings

_PUBLISHED = PostNormLayout(
    embedding_norm="emb_ln",
    layers="encoder.layers",
    qkv=("attn.Wqkv",),
    out="attn.out_proj",
    attention_norm="norm1",
    up=("mlp.fc12", "mlp.fc11"),
    down="mlp.fc2",
    mlp_norm="norm2",
)
_IN_TRANSFORMERS = PostNormLayout(
    layers="layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    attention_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    mlp_norm="post_mlp_layernorm",
)
_GATES = {"swiglu": "silu", "geglu": "gelu"}
_MAX_POSITIONS = 1 << 17  # each takes a row of a table


def nomic_bert(config: Settings) -> Encoder:
    config = _in_transformers_terms(config)
    rope, stack = rope_settings(config), read_post_norm_stack(config)
    if config.has("rotary_scaling_factor") and rope_type(rope) == "default":
        rope = rope.with_values(rope_type="dynamic")
    # n_positions says how far past its training the model may be taken, if positions are unscaled.
    reach = config.count("n_positions", 1, most=_MAX_POSITIONS) * (rope_type(rope) == "default")
    stack = replace(
        stack,
        layout=_PUBLISHED,
        other_layout=_IN_TRANSFORMERS,
        attention=replace(read_attention(config, rope), bidirectional=True),
        mlp=replace(stack.mlp, gated=True, bias=False),
        max_positions=reach,
    )
    norm = "cls.predictions.transform.layer_norm"
    return with_heads(
        stack, BERT_CLASSIFIER, MaskedHead(activation=stack.mlp.activation, norm=norm)
    )


def _in_transformers_terms(config: Settings) -> Settings:
    """The config with transformers' keys, each of which wins over its older name."""
    config.unsupported_if_set(
        *("moe_every_n_layers", "causal", "prenorm", "parallel_block", "use_rms_norm"),
        *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "num_heads_kv"),
        *("rotary_emb_interleaved", "rotary_emb_scale_base", "rotary_head_dim"),
        "scale_attn_by_inverse_layer_idx",
    )
    if config.number("rotary_emb_fraction", 1, zero=True) != 1:
        config.unsupported("rotary_emb_fraction")
    if (gate := config.text("activation_function", "swiglu")) not in _GATES:
        config.unsupported("activation_function")
    size = config.count("n_embd", 768)
    trained = min(config.count("n_positions", 2048), config.count("max_trained_positions", 2048))
    config = config.with_defaults(
        vocab_size=30528,
        hidden_size=size,
        num_hidden_layers=config.count("n_layer", 12, most=MAX_LAYERS),
        num_attention_heads=config.count("n_head", 12),
        intermediate_size=config.count("n_inner", 4 * size),
        hidden_act=_GATES[gate],
        layer_norm_eps=config.number("layer_norm_epsilon", 1e-12, zero=True),
        max_position_embeddings=trained,
        rope_theta=config.number("rotary_emb_base", 1000),
    )
    context = config.count("max_position_embeddings", most=_MAX_POSITIONS)
    if config.has("rotary_scaling_factor"):  # which applies past the trained length
        return config.with_values(max_position_embeddings=min(context, trained))
    return config

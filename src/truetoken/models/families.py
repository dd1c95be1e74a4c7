"""One short entry for each family of decoders, from its config.json to a `Decoder`.

The defaults are those of the family's configuration class in transformers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from truetoken.models.decoder import Attention, Decoder, Layout
from truetoken.models.rotary import Rotary, read_rotary, rope_settings, rope_type
from truetoken.models.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings

_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def llama(config: Settings) -> Decoder:
    bias = config.flag("attention_bias", False)
    return replace(
        _with_rotary(_llama_like(config), config),
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=config.flag("mlp_bias", False),
    )


def mistral(config: Settings) -> Decoder:
    config = config.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    model = _with_rotary(_llama_like(config), config)
    return _with_windows(model, config, _sliding_layers(config, [True] * len(model.layers)))


def qwen2(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    model = replace(_with_rotary(_llama_like(config), config), qkv_bias=True)
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    first = config.count("max_window_layers", 28, least=0)
    sliding = [index >= first for index in range(len(model.layers))]
    return _with_windows(model, config, _sliding_layers(config, sliding))


def qwen3(config: Settings) -> Decoder:
    bias = config.flag("attention_bias", False)
    return replace(
        qwen2(config.with_defaults(head_dim=128)),
        layout=Layout(head_norms=_HEAD_NORMS),
        qkv_bias=bias,
        attention_out_bias=bias,
    )


def phi3(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    model = _llama_like(config)
    rope = _rope_settings(config)
    if rope_type(rope) in ("su", "yarn"):  # Phi-3's first names for it
        rope = rope.with_values(rope_type="longrope")
    model = _with_windows(_rotated(model, rope, partial=True), config, [True] * len(model.layers))
    return replace(model, layout=Layout(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)))


def gemma3_text(config: Settings) -> Decoder:
    # transformers accepts a cap on Gemma 3's attention scores but does not apply it.
    config.unsupported_if_set("use_bidirectional_attention", "attn_logit_softcapping")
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
    model = _llama_like(config.with_values(hidden_act=None))
    period = config.count("sliding_window_pattern", 6)
    sliding = _sliding_layers(config, [(i + 1) % period > 0 for i in range(len(model.layers))])
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    local, overall = _gemma3_rotaries(config, model)
    layers = tuple(Attention(scale=scale, rotary=local if s else overall) for s in sliding)
    bias, cap = config.flag("attention_bias", False), "final_logit_softcapping"
    return replace(
        _with_windows(replace(model, layers=layers), config, sliding),
        layout=Layout(
            prefixes=(
                "model.",
                "",
                "language_model.model.",
                "model.language_model.",
                "language_model.",
            ),
            head_norms=_HEAD_NORMS,
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm="rms_plus_one",
        qkv_bias=bias,
        attention_out_bias=bias,
        embedding_scale=math.sqrt(model.hidden_size),
        logit_softcap=config.number(cap) if config.has(cap) else None,
    )


def gemma3(config: Settings) -> Decoder:
    """The text model of a checkpoint that also sees images."""
    text = config.section("text_config")
    text.unsupported_if_set("final_logit_softcapping")  # transformers ignores it here
    return replace(gemma3_text(text), tied=config.flag("tie_word_embeddings", True))


def gpt_neox(config: Settings) -> Decoder:
    config = config.with_defaults(
        vocab_size=50432,
        hidden_size=6144,
        intermediate_size=24576,
        num_hidden_layers=44,
        num_attention_heads=64,
        hidden_act="gelu",
    ).with_values(num_key_value_heads=None, head_dim=None)
    theta, fraction = config.number("rotary_emb_base", 10000), config.number("rotary_pct", 0.25)
    rope = rope_settings(config, theta=theta, fraction=fraction)
    bias = config.flag("attention_bias", True)
    return replace(
        _rotated(_llama_like(config), rope, partial=True),
        layout=Layout(
            prefixes=("gpt_neox.", ""),
            embedding="embed_in",
            final_norm="final_layer_norm",
            output=("embed_out", "lm_head"),
            qkv=("attention.query_key_value",),
            qkv_by_head=True,
            attention_out="attention.dense",
            mlp_in=("mlp.dense_h_to_4h",),
            mlp_out="mlp.dense_4h_to_h",
        ),
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5, zero=True),
        gated=False,
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=True,
        parallel=config.flag("use_parallel_residual", True),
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
    return Decoder(
        layout=Layout(
            prefixes=("transformer.", ""),
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers="h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            transposed=True,
        ),
        layers=tuple(
            Attention(scale=scale / (i + 1 if by_depth else 1)) for i in range(num_layers)
        ),
        vocab_size=config.count("vocab_size", 50257),
        context=config.count("max_position_embeddings", config.count("n_positions", 1024)),
        hidden_size=hidden_size,
        mlp_size=config.count("n_inner", 4 * hidden_size),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        activation=config.activation("activation_function", "gelu_new"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5, zero=True),
        tied=config.flag("tie_word_embeddings", True),
        gated=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


# By config.json's model_type.
FAMILIES: dict[str, Callable[[Settings], Decoder]] = {
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "llama": llama,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def _llama_like(config: Settings) -> Decoder:
    """Reads the keys that most families spell as Llama does. The layers have no positions yet."""
    hidden_size = config.count("hidden_size", 4096)
    num_heads = config.count("num_attention_heads", 32)
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {num_heads}")
    head_size = config.count("head_dim", hidden_size // num_heads, most=MAX_HEAD_SIZE)
    num_layers = config.count("num_hidden_layers", 32, most=MAX_LAYERS)
    return Decoder(
        layout=Layout(),
        layers=(Attention(scale=1 / math.sqrt(head_size)),) * num_layers,
        vocab_size=config.count("vocab_size", 32000),
        context=config.count("max_position_embeddings", 2048),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size", 11008),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        activation=config.activation("hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6, zero=True),
        tied=config.flag("tie_word_embeddings", False),
    )


def _rope_settings(config: Settings) -> Settings:
    theta, fraction = config.number("rope_theta", 10000), config.number("partial_rotary_factor", 1)
    return rope_settings(config, theta=theta, fraction=fraction)


def _with_rotary(model: Decoder, config: Settings) -> Decoder:
    return _rotated(model, _rope_settings(config), partial=False)


def _rotated(model: Decoder, rope: Settings, *, partial: bool) -> Decoder:
    rotary = read_rotary(rope, head_size=model.head_size, context=model.context, partial=partial)
    return replace(model, layers=tuple(replace(layer, rotary=rotary) for layer in model.layers))


def _gemma3_rotaries(config: Settings, model: Decoder) -> tuple[Rotary, Rotary]:
    """Those of the sliding layers and of the others. Only the latter take `rope_scaling`."""
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {"sliding_attention", "full_attention"}:
        config.unsupported("rope_parameters")

    def read(kind: str, theta: float, scaling: Settings) -> Rotary:
        rope = by_kind.section(kind) if by_kind.has(kind) else Settings({"rope_type": "default"})
        rope = Settings({"rope_theta": theta, **rope.values, **scaling.values})
        # transformers reads neither of these here, though it does in every other family.
        if scaling.has("type") and scaling.text("type") != rope_type(rope):
            scaling.unsupported("type")
        if not rope.flag("truncate", True):
            rope.unsupported("truncate")
        return read_rotary(rope, head_size=model.head_size, context=model.context)

    return (
        read("sliding_attention", config.number("rope_local_base_freq", 1e4), Settings({})),
        read("full_attention", config.number("rope_theta", 1e6), config.section("rope_scaling")),
    )


def _sliding_layers(config: Settings, default: Sequence[bool]) -> Sequence[bool]:
    if not config.has("layer_types"):
        return default
    kinds = config.values["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != len(default):
        config.invalid("layer_types", f"a list of {len(default)} names")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.unsupported("layer_types")
    return [kind == "sliding_attention" for kind in kinds]


def _with_windows(model: Decoder, config: Settings, sliding: Sequence[bool]) -> Decoder:
    if not config.has("sliding_window") or not any(sliding):
        return model
    window = config.count("sliding_window")
    layers = zip(model.layers, sliding, strict=True)
    return replace(model, layers=tuple(replace(a, window=window) if s else a for a, s in layers))

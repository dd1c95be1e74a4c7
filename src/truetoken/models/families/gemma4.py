"""Gemma 4: two sizes of head, layers that share keys and values, and inputs for each layer."""

import math
from dataclasses import dataclass, replace

from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.kernels.program import Buffer
from truetoken.models.decoder import Decoder
from truetoken.models.families.common import (
    QK_NORMS,
    every,
    layer_types,
    read_attention,
    read_decoder,
    read_experts,
    windowed,
)
from truetoken.models.families.gemma3 import LAYOUT
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.experts import Experts
from truetoken.models.layers.mlp import Mlp
from truetoken.models.layers.per_layer_inputs import PerLayerInputs
from truetoken.models.recorder import Recorder, Sublayer
from truetoken.models.rotary import rope_of_layer_type
from truetoken.models.settings import MAX_HEAD_SIZE, Settings

# With experts, the feed-forward part norms its own inputs.
_EXPERTS_LAYOUT = replace(LAYOUT, feed_forward_norms=(None, "post_feedforward_layernorm"))
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4_text(config: Settings) -> Decoder:
    config.unsupported_if_set("rope_scaling", "partial_rotary_factor")
    if config.text("use_bidirectional_attention", "vision") != "vision":
        config.unsupported("use_bidirectional_attention")
    config = config.with_defaults(
        vocab_size=262144,
        hidden_size=2304,
        num_hidden_layers=30,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=512,
        tie_word_embeddings=True,
    ).with_values(hidden_act=None)
    if not config.has("rope_parameters"):
        config = config.with_values(rope_parameters=_ROPE)
    kinds = [*layer_types(config, every(6, config))[:-1], FULL]  # transformers forces the last
    num_storing = len(kinds) - config.count("num_kv_shared_layers", 0, least=0, most=len(kinds))
    last_storing = {kind: index for index, kind in enumerate(kinds[:num_storing])}
    if set(last_storing) != set(kinds):
        config.invalid("num_kv_shared_layers", "small enough to leave a layer of each type")
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    has_experts = config.flag("enable_moe_block", False)
    mixers: list[Attention] = []
    parts: list[Sublayer] = []
    for index, (kind, overrides) in enumerate(zip(kinds, _overrides(config, kinds), strict=True)):
        shares = index >= num_storing
        attention = _attention(config.with_values(**overrides), kind)
        mixers.append(replace(attention, kv_of=last_storing[kind] if shares else None))
        widening = 2 if shares and config.flag("use_double_wide_mlp", False) else 1
        mlp = Mlp(size=config.count("intermediate_size", 9216) * widening, activation=activation)
        parts.append(_with_experts(config, mlp) if has_experts else mlp)

    model = read_decoder(config.with_values(per_layer_config=None), mixers, parts)
    if size := config.count("hidden_size_per_layer_input", 256, least=0):
        if (vocab_size := config.count("vocab_size_per_layer_input", 262144)) < model.vocab_size:
            config.unsupported("vocab_size_per_layer_input")
        inputs = PerLayerInputs(size=size, vocab_size=vocab_size, activation=activation)
        model = replace(model, per_layer_inputs=inputs)
    cap = "final_logit_softcapping"
    return replace(
        model,
        layout=_EXPERTS_LAYOUT if has_experts else LAYOUT,
        layer_scalars=True,
        embedding_scale=math.sqrt(model.hidden_size),
        logit_softcap=config.number(cap) if config.has(cap) else None,
    )


def gemma4_unified_text(config: Settings) -> Decoder:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _overrides(config: Settings, kinds: list[str]) -> list[dict[str, int]]:
    """Each layer's own sizes. Older files give those of the full layers under other keys."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.count("global_head_dim", 512, most=MAX_HEAD_SIZE)}
        if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in kinds]
    listed, overrides = config.section("per_layer_config"), [dict[str, int]() for _ in kinds]
    indices = {str(index).lstrip("0"): index for index in range(len(kinds))}
    for key in listed.values:
        layer = listed.section(key)
        if key.lstrip("0") not in indices or layer.values.keys() - {
            "head_dim",
            "num_key_value_heads",
        }:
            listed.unsupported(key)
        overrides[indices[key.lstrip("0")]] = {name: layer.count(name) for name in layer.values}
    return overrides


def _attention(config: Settings, kind: str) -> Attention:
    rope = rope_of_layer_type(config, kind, 1e4)
    from_keys = kind == FULL and config.flag("attention_k_eq_v", False)
    return replace(
        windowed(
            config, read_attention(config, rope, bias=config.flag("attention_bias", False)), kind
        ),
        scale=1.0,
        qk_norms=QK_NORMS,
        values="normed_keys" if from_keys else "normed",
    )


@dataclass(frozen=True)
class _MlpAndExperts:
    """An MLP and experts side by side. Both read the residual, each through norms of its own."""

    mlp: Mlp
    experts: Experts

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        normed, part, routed = (recorder.buffer(r, x.width) for r in ("normed", "part", "routed"))
        recorder.norm(normed, x, "pre_feedforward_layernorm")
        self.mlp.record(recorder, part, normed, False)
        recorder.norm(normed, x, "pre_feedforward_layernorm_2")
        scale = recorder.floats("router.scale", x.width) / math.sqrt(x.width)
        recorder.stage.norm(routed, x, scale, eps=recorder.norm_eps)
        recorder.norm(out, part, "post_feedforward_layernorm_1", accumulate=accumulate)
        self.experts.record(recorder, part, normed, False, router_input=routed)
        recorder.norm(out, part, "post_feedforward_layernorm_2", accumulate=True)


def _with_experts(config: Settings, mlp: Mlp) -> _MlpAndExperts:
    experts = replace(
        read_experts(config, "num_experts", top_k="top_k_experts"),
        activation=mlp.activation,
        module="",
        router=("router.proj",),
        expert_scales="router.per_expert_scale",
    )
    return _MlpAndExperts(mlp, experts)

"""Brings the files of Ollama's library into the layout that llama.cpp's converter writes.

Ollama has a converter of its own. It spells some keys and tensors otherwise, leaves out values
that its engine has built in, and keeps the vision and audio towers in the model's file.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.metadata import Metadata

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# With these values, a key changes nothing under either name.
_DEFAULTS = {
    "norm_top_k_prob": True,
    "rope.global.freq_base": 1e6,
    "rope.local.freq_base": 1e4,
    "rope.scaling.beta_fast": 32,
    "rope.scaling.beta_slow": 1,
    "rope.scaling.extrapolation_factor": 1,
}
_TENSOR_ENDINGS = {
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".attn_sinks": ".attn_sinks.weight",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
    ".ssm_dt": ".ssm_dt.bias",
}
# Text never passes through the towers, their projector or the draft head.
_TOWER_TENSORS = ("v.", "model.vision_tower.")
_OTHER_TENSORS = (*_TOWER_TENSORS, "a.", "mm.", "mtp.")
_OTHER_KEYS = re.compile(
    r"(vision|audio|mm)\.|(image|vision)_\w*token|spatial_merge_size|.*mrope_(sections?|interleaved)"
)
_PRE_TOKENIZERS = {"gpt-oss": b"gpt-4o", "lfm2": b"lfm2", "lfm2moe": b"lfm2", "mistral3": b"tekken"}
_EPSILON = "attention.layer_norm_rms_epsilon"
_LLAMA3_TURN_END = 128009


def in_standard_layout(header: Header, repairs: list[str]) -> Header:
    """The header as llama.cpp would write it. Changes to the numbers are added to `repairs`."""
    given = Metadata(header.path, header.metadata, "general.").text("architecture", "")
    architecture = _ARCHITECTURES.get(given, given)
    own = Metadata(header.path, header.metadata, f"{given}.").values
    is_ollamas = given in _ARCHITECTURES or _has_ollamas_marks(header, own)
    keys = {k: v for k, v in own.items() if k not in _KEYS and not _OTHER_KEYS.match(k)}
    for key in sorted(own.keys() & _KEYS.keys()):
        if _KEYS[key] not in keys:
            keys[_KEYS[key]] = own[key]
            if not isinstance(own[key], int | float) or own[key] != _DEFAULTS.get(key):
                repairs.append(f"{key} is read as {_KEYS[key]}")
    tensors = {
        _tensor_name(name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(_OTHER_TENSORS)
    }
    if given == "gptoss":
        keys.setdefault("rope.scaling.type", b"yarn")
    if architecture == "gemma3":
        is_ollamas = is_ollamas or _EPSILON not in keys
        keys.setdefault(_EPSILON, 1e-6)
    if architecture == "lfm2" and (gate := tensors.get("blk.0.ffn_gate.weight")):
        keys["feed_forward_length"] = gate.shape[0]  # the key may hold the width before rounding
    metadata = {k: v for k, v in header.metadata.items() if not k.startswith(f"{given}.")}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= _tokenizer_keys(header, architecture)
    if given:
        metadata["general.architecture"] = architecture.encode()
    return replace(header, metadata=metadata, tensors=tensors, is_ollamas=is_ollamas)


def holds_tower(header: Header) -> bool:
    return any(name.startswith(_TOWER_TENSORS) for name in header.tensors)


def _has_ollamas_marks(header: Header, own: Mapping[str, Any]) -> bool:
    return (
        any(key in _KEYS or _OTHER_KEYS.match(key) for key in own)
        or any(name.startswith(_OTHER_TENSORS) for name in header.tensors)
        or "tokenizer.ggml.add_padding_token" in header.metadata
        or header.path.name.startswith("sha256-")
    )


def _tensor_name(name: str) -> str:
    for ending, standard in _TENSOR_ENDINGS.items():
        if name.endswith(ending):
            return name.removesuffix(ending) + standard
    return name


def _tokenizer_keys(header: Header, architecture: str) -> dict[str, bytes]:
    """Names the tokenizer where the file does not, and only one is possible."""
    keys = Metadata(header.path, header.metadata, "tokenizer.ggml.")
    model, pre = keys.text("model", ""), keys.text("pre", "") or "default"
    if (architecture, model) == ("gemma4", "llama") and "merges" in keys:
        return {"tokenizer.ggml.model": b"gemma4"}
    if (model, pre) != ("gpt2", "default"):
        return {}
    tokens = keys.values.get("tokens")
    if isinstance(tokens, list) and tokens[_LLAMA3_TURN_END:][:1] == [b"<|eot_id|>"]:
        return {"tokenizer.ggml.pre": b"llama-bpe"}
    if architecture in _PRE_TOKENIZERS:
        return {"tokenizer.ggml.pre": _PRE_TOKENIZERS[architecture]}
    return {}

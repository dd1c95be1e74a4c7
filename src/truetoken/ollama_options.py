"""Ollama's options, which both its requests and its Modelfiles have, by our names."""

from collections.abc import Mapping
from typing import Any

OWN_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# These size or place Ollama's own engine.
ENGINE_OPTIONS = frozenset({
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "use_mmap"),
    *("use_mlock", "low_vram", "f16_kv", "numa", "num_gqa", "vocab_only", "logits_all"),
})  # fmt: skip
_PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
_DEFAULT_LAST_N = 64


def own_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that shape a reply. A penalty gets Ollama's window, unless it has its own."""
    settings = {OWN_NAMES.get(k, k): v for k, v in options.items() if k not in ENGINE_OPTIONS}
    if any(name in options for name in _PENALTIES):
        settings.setdefault("repeat_last_n", _DEFAULT_LAST_N)
    if settings.get("max_tokens") == -2:  # "until the context is full", as -1 is here
        settings["max_tokens"] = -1
    return settings

"""Merges into the base's weights the parts of an adapter that cannot run beside a matmul.

These are saved tensors, LoRA on the embedding or the output, and DoRA. An adapter that has any can
be the model itself, but cannot share a model with others.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from truetoken.checkpoints.adapter import LoraFactors, PeftAdapter, core_name
from truetoken.checkpoints.tensors import ComputedTensor, Tensor
from truetoken.kernels.weights import Weight

_EMBEDDING = re.compile(r"(embed_tokens|wte|embed_in)\.weight")
SERVE_ALONE = "so it cannot share a model; serve the adapter's folder as the model itself"
_OUTPUT = "lm_head.weight"
_ITEMS_AT_ONCE = 1 << 16  # they stay in the CPU's cache


def must_merge(name: str, module: LoraFactors) -> bool:
    return module.magnitude is not None or _is_table(f"{name}.weight")


def check_shareable(adapter: PeftAdapter, base: Mapping[str, Tensor]) -> None:
    """Raises LoadError if the adapter changes the base's weights, and so cannot share them.

    PEFT also saves tables that it did not train. Those that equal the base's are harmless.
    """
    if adapter.config.get("use_dora"):
        adapter.fail(f"use_dora rescales the base's weights, {SERVE_ALONE}")
    for name, module in adapter.modules.items():
        if must_merge(name, module):
            adapter.fail(f"it adapts {name}, {SERVE_ALONE}")
    tensors = {core_name(name): tensor for name, tensor in base.items()}
    if embedding := _embedding_name(tensors):
        tensors.setdefault(_OUTPUT, tensors[embedding])
    for name, saved in adapter.saved.items():
        if name not in tensors:
            _refuse_new_head(adapter, name)
        if name not in tensors or not _equal(saved, tensors[name]):
            adapter.fail(f"it replaces {name} (modules_to_save, bias or new tokens), {SERVE_ALONE}")


def merged_config(adapter: PeftAdapter, config: dict[str, Any]) -> dict[str, Any]:
    """The base's config with the vocabulary size of a saved table, which may have grown."""
    tables = [tensor for name, tensor in adapter.saved.items() if _is_table(name) and tensor.shape]
    if not tables:
        return config
    size = {"vocab_size": tables[0].shape[0]}
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": text | size}
    return config | size


def merged_tensors(
    adapter: PeftAdapter, config: Mapping[str, Any], base: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    stored_names = {core_name(name): name for name in base}
    tensors = {core: base[name] for core, name in stored_names.items()}
    modules = {f"{name}.weight": m for name, m in adapter.modules.items() if must_merge(name, m)}
    saved = dict(adapter.saved)
    if tables := [name for name in {*saved, *modules} if _is_table(name)]:
        embedding = _embedding_name(tensors)
        if embedding is None:
            adapter.fail(f"{min(tables)} can be changed only in a decoder-only model")
        if adapter.config.get("ensure_weight_tying") and len(tables) == 1:
            adapter.fail("ensure_weight_tying is supported only if both tables were saved")
        # Tied tables load as one, unless modules_to_save has made a copy of either.
        copies = map(str, adapter.config.get("modules_to_save") or ())
        is_tied = _OUTPUT not in tensors or config.get("tie_word_embeddings")
        if is_tied and not any(_is_table(f"{core_name(name)}.weight") for name in copies):
            shared = saved.get(embedding) or saved.get(_OUTPUT) or tensors[embedding]
            saved = {embedding: shared, _OUTPUT: shared} | saved
        tensors.setdefault(_OUTPUT, tensors[embedding])
    for name in (*saved, *modules):
        if name not in tensors:
            _refuse_new_head(adapter, name)
            adapter.fail(f"the base has no tensor {name}")
        if config.get("linear_value_heads_tiled") and ".linear_attn." in name:
            adapter.fail(f"it changes {name}, whose heads a GGUF file reorders; use safetensors")
    tensors |= saved
    for name, module in modules.items():
        transposed = config.get("model_type") == "gpt2" and not _is_table(name)
        weight = tensors[name].transposed() if transposed else tensors[name]
        check_fits(adapter, name.removesuffix(".weight"), weight.shape)
        if module.bias:
            adapter.fail(f"lora_bias is not supported on {name}")
        weight = ComputedTensor(name, weight.shape, _Merge(weight, module))
        tensors[name] = weight.transposed() if transposed else weight
    return {stored_names.get(core, core): tensor for core, tensor in tensors.items()}


def check_fits(adapter: PeftAdapter, name: str, shape: tuple[int, ...]) -> None:
    module = adapter.modules[name]
    if (own := (module.b.shape[0], module.a.shape[1])) != shape:
        adapter.fail(
            f"it was made for another model: its {name} is {list(own)}, "
            f"and the base's is {list(shape)}"
        )


class _Merge:
    """Merges a LoRA update into a weight, rank by rank: NumPy's matmul differs between CPUs."""

    def __init__(self, weight: Tensor, module: LoraFactors) -> None:
        self._weight, self._module = weight, module

    def __call__(self) -> Weight:
        module, merged = (
            self._module,
            np.require(self._weight.view().to_float32(), None, ("C", "W")),
        )
        a = np.ascontiguousarray(module.a.view().to_float32())
        b = module.b.view().to_float32() * np.float32(module.scale)
        magnitude = module.magnitude.view().to_float32() if module.magnitude else None
        step = max(1, _ITEMS_AT_ONCE // merged.shape[1])
        for at in range(0, len(merged), step):
            rows = merged[at : at + step]
            for column, row in zip(b[at : at + step].T, a, strict=True):
                rows += column[:, None] * row
            if magnitude is not None:
                lengths = np.sqrt(np.square(rows, dtype=np.float64).cumsum(axis=1)[:, -1])
                rows *= (magnitude[at : at + step] / lengths).astype(np.float32)[:, None]
        return Weight("F32", merged)


def _refuse_new_head(adapter: PeftAdapter, name: str) -> None:
    if (task := adapter.config.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        adapter.fail(
            f"it brings a head for another job than the base's ({name}, for {task}); "
            "merge it with PEFT's merge_and_unload"
        )


def _is_table(name: str) -> bool:
    return name == _OUTPUT or _EMBEDDING.fullmatch(name) is not None


def _embedding_name(tensors: Mapping[str, Tensor]) -> str | None:
    return next(filter(_EMBEDDING.fullmatch, tensors), None)


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.shape:
        return False
    left, right = first.view(), second.view()
    step = 4096 if len(first.shape) > 1 else first.shape[0] + 1
    return all(
        np.array_equal(left[at : at + step].to_float32(), right[at : at + step].to_float32())
        for at in range(0, first.shape[0], step)
    )

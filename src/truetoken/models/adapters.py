"""Arranges a LoRA adapter's modules for the matrices of a recorded program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.checkpoints.adapter import PeftAdapter, core_name
from truetoken.checkpoints.adapter_merging import check_fits, must_merge
from truetoken.config import LoraDtype
from truetoken.kernels.program import Floats, LoraPart, LoraUpdate, Matrix, Program
from truetoken.kernels.weights import Weight

_NO_BIAS = np.empty(0, np.float32)

_Order = NDArray[np.intp] | slice


def lora_updates(
    adapter: PeftAdapter, program: Program, config: Mapping[str, Any], dtype: LoraDtype = "auto"
) -> dict[Matrix, LoraUpdate]:
    """Reads the modules that `must_merge` does not name, on any thread. Raises LoadError."""
    stacks: dict[Matrix, dict[str, NDArray[np.intp]]] = {}
    for name, (matrix, rows) in program.modules.items():
        stacks.setdefault(matrix, {})[core_name(name)] = rows
    wanted = {name for name, module in adapter.modules.items() if not must_merge(name, module)}
    for name in sorted(wanted.difference(*stacks.values())):
        # A module that the model never runs was never trained, and B starts as zeros.
        if adapter.modules[name].b.view().to_float32().any():
            is_expert = ".experts." in f"{name}."
            reason = (
                "experts cannot be adapted" if is_expert else "the base has no such linear module"
            )
            adapter.fail(f"it adapts {name}, and {reason}")
    updates, reader = {}, _Reader(adapter, config, dtype)
    for matrix, modules in stacks.items():  # in the order in which a step reads them
        if wanted & modules.keys():
            parts = [
                reader.module(name, rows, matrix.inputs) if name in wanted else _zeros(rows, matrix)
                for name, rows in modules.items()
            ]
            updates[matrix] = LoraUpdate(
                _narrowed(np.concatenate([part.a for part in parts]), dtype),
                [LoraPart(_narrowed(part.b, dtype), part.bias, part.scale) for part in parts],
            )
    return updates


@dataclass(frozen=True)
class _Part:
    """A module's update, with its inputs and outputs in the matrix's order."""

    a: Floats
    b: Floats
    bias: Floats
    scale: float


def _zeros(rows: NDArray[np.intp], matrix: Matrix) -> _Part:
    a, b = np.empty((0, matrix.inputs), np.float32), np.empty((len(rows), 0), np.float32)
    return _Part(a, b, _NO_BIAS, 1.0)


@dataclass(frozen=True)
class _Reader:
    adapter: PeftAdapter
    config: Mapping[str, Any]
    dtype: LoraDtype

    def module(self, name: str, rows: NDArray[np.intp], num_inputs: int) -> _Part:
        check_fits(self.adapter, name, (len(rows), num_inputs))
        module = self.adapter.modules[name]
        inputs, outputs = _tiled_heads(name, self.config, num_inputs, len(rows))
        order = np.arange(len(rows))[outputs][np.argsort(rows)]
        a, b = module.a.view().to_float32()[:, inputs], module.b.view().to_float32()[order]
        bias = module.bias.view().to_float32()[order] if module.bias else _NO_BIAS
        most = np.finfo(np.float16 if self.dtype == "float16" else np.float32).max
        if not all((np.abs(values) <= most).all() for values in (a, b, bias)):
            self.adapter.fail(f"the weights of {name} are not all finite")
        return _Part(a, b, bias, module.scale)


def _narrowed(values: Floats, dtype: LoraDtype) -> Weight:
    """The values in 16 bits if that loses nothing, or if `dtype` asks for it."""
    values = np.ascontiguousarray(values)
    bits: NDArray[Any] = values.view(np.uint32)
    if dtype == "bfloat16":
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16  # to the nearest, and ties to even
    if dtype != "float16" and not (bits & 0xFFFF).any():
        return Weight("BF16", (bits >> 16).astype(np.uint16))
    if dtype == "float16" or not (bits & 0x1FFF).any():
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        if dtype == "float16" or np.array_equal(halves, values):
            return Weight("F16", halves)
    return Weight("F32", values)


def _tiled_heads(
    name: str, config: Mapping[str, Any], num_inputs: int, num_outputs: int
) -> tuple[_Order, _Order]:
    """Which of PEFT's inputs and outputs stand at each of the base's.

    A GGUF file reorders the value heads of a delta net. They are the last part of each projection.
    """
    same = slice(None)
    if not (config.get("linear_value_heads_tiled") and ".linear_attn." in name):
        return same, same
    is_output, num_heads = name.endswith("out_proj"), config["linear_num_value_heads"]
    order = np.arange(num_inputs if is_output else num_outputs)
    head_size = 1 if name.endswith(("_a", "_b")) else config["linear_value_head_dim"]
    values = order[-num_heads * head_size :]
    values[:] = (
        values.reshape(config["linear_num_key_heads"], -1, head_size).swapaxes(0, 1).flatten()
    )
    return (order, same) if is_output else (same, order)

"""Publishers' quantised safetensors, FP8 and MXFP4, presented as plain tensors in blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truetoken.checkpoints.tensors import ComputedTensor, StoredTensor, Tensor
from truetoken.errors import LoadError
from truetoken.kernels.weights import Floats, Weight

_BLOCK = 32  # weights in one of the kernels' blocks, in both encodings
_SCALE_ENDINGS = ("_scale_inv", "_scale")


@dataclass(frozen=True)
class Scheme:
    """A `quantization_config` that we read. FP8 with no `block` has one scale for each tensor."""

    method: str
    block: tuple[int, int] | None = None


def read_scheme(config: dict[str, Any]) -> tuple[Scheme | None, dict[str, Any]]:
    """The scheme, and `config` without it. Any other stays, with its name first, to be refused."""
    settings: Any = config.get("quantization_config")
    match settings:
        case {"quant_method": "mxfp4"}:
            scheme = Scheme("mxfp4")
        case {"quant_method": "fp8"} if settings.get("fmt", "e4m3") == "e4m3":
            match settings.get("weight_block_size"):
                case [int(rows), int(columns)] if min(rows, columns) > 0:
                    scheme = Scheme("fp8", (rows, columns))
                case None:
                    scheme = Scheme("fp8")
                case other:
                    raise LoadError(f"config.json: weight_block_size cannot be {other!r:.80}")
        case dict():
            first = {key: settings[key] for key in ("quant_method", "fmt") if key in settings}
            return None, config | {"quantization_config": first | settings}
        case _:
            return None, config
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {k: v for k, v in text.items() if k != "quantization_config"}
    return scheme, plain


def join_scales(scheme: Scheme, stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """Replaces each quantised tensor and its scales by one tensor."""
    tensors: dict[str, Tensor] = dict(stored)
    for name, codes in stored.items():
        if scheme.method == "fp8" and codes.encoding == "F8_E4M3":
            scales = next(
                (stored[name + end] for end in _SCALE_ENDINGS if name + end in stored), None
            )
            tensors[name] = _fp8(codes, scales, scheme.block)
        elif scheme.method == "mxfp4" and name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            tensors[plain] = _mxfp4(plain, codes, stored.get(f"{plain}_scales"))
    return tensors


def _fp8(codes: StoredTensor, scales: StoredTensor | None, block: tuple[int, int] | None) -> Tensor:
    if scales is None or len(codes.shape) < 2 or 0 in codes.shape:
        raise LoadError(f"tensor {codes.name} is FP8, and has no {codes.name}_scale_inv")
    *stack, rows, columns = codes.shape
    block = block or (rows, columns)
    grid = *stack, -(-rows // block[0]), -(-columns // block[1])
    if [size for size in scales.shape if size != 1] != [size for size in grid if size != 1]:
        raise LoadError(
            f"tensor {scales.name} has shape {list(scales.shape)}, "
            f"but blocks of {block[0]} by {block[1]} call for {list(grid)}"
        )
    _check_bytes(codes)
    return ComputedTensor(codes.name, codes.shape, partial(_fp8_blocks, codes, scales, grid, block))


def _fp8_blocks(
    codes: StoredTensor, scales: StoredTensor, grid: tuple[int, ...], block: tuple[int, int]
) -> Weight:
    """Packs FP8 into blocks of a float32 scale and 32 codes, or expands rows that do not divide."""
    *stack, rows, columns = codes.shape
    by_row = _scale_values(scales).reshape(grid)[..., np.arange(rows) // block[0], :]
    values = codes.bytes().reshape(codes.shape)
    if columns % _BLOCK or (grid[-1] > 1 and block[1] % _BLOCK):
        return Weight("F32", _e4m3_values()[values] * by_row[..., np.arange(columns) // block[1]])
    layout = np.dtype([("scale", "<f4"), ("codes", np.uint8, _BLOCK)])
    blocks = np.empty((*stack, rows, columns // _BLOCK), layout)
    blocks["scale"] = by_row[..., np.arange(0, columns, _BLOCK) // block[1]]
    blocks["codes"] = values.reshape(*blocks.shape, _BLOCK)
    return Weight("FP8", blocks.view(np.uint8))


def _scale_values(scales: StoredTensor) -> Floats:
    if scales.encoding not in ("F8_E8M0", "U8"):
        return scales.view().to_float32()
    _check_bytes(scales)
    return np.ldexp(np.float32(1), scales.bytes().astype(np.int32) - 127)


def _e4m3_values() -> Floats:
    """The value of each FP8 code. Its seven low bits are those of a float16 256 times smaller."""
    codes = np.arange(256, dtype=np.uint16)
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
    return np.where(codes & 0x7F == 0x7F, np.nan, halves.astype(np.float32) * 256).astype(
        np.float32
    )


def _mxfp4(name: str, codes: StoredTensor, scales: StoredTensor | None) -> Tensor:
    """Presents MXFP4's [experts, outputs, blocks, 16] as a plain [experts, in, out] tensor."""
    if scales is None or len(codes.shape) != 4 or codes.shape != (*scales.shape, _BLOCK // 2):
        raise LoadError(
            f"tensor {codes.name} is MXFP4, and {name}_scales is missing or does not fit"
        )
    _check_bytes(codes, scales)
    shape = *codes.shape[:2], codes.shape[2] * _BLOCK
    return ComputedTensor(name, shape, partial(_mxfp4_blocks, codes, scales)).transposed()


def _mxfp4_blocks(codes: StoredTensor, scales: StoredTensor) -> Weight:
    """Repacks as GGUF's blocks, whose bytes pair weights 0 and 16 where the file's pair 0 and 1."""
    blocks = np.empty((*scales.shape, 1 + _BLOCK // 2), np.uint8)
    blocks[..., 0] = scales.bytes().reshape(scales.shape)
    for expert, pairs in zip(blocks, codes.bytes().reshape(codes.shape), strict=True):
        first, second = pairs[..., :8], pairs[..., 8:]
        expert[..., 1::2] = first & 0x0F | second << 4
        expert[..., 2::2] = first >> 4 | second & 0xF0
    return Weight("MXFP4", blocks.reshape(*blocks.shape[:2], -1))


def _check_bytes(*tensors: StoredTensor) -> None:
    for tensor in tensors:
        if tensor.num_bytes != math.prod(tensor.shape) or not tensor.num_bytes:
            raise LoadError(f"{tensor.path} is damaged: {tensor.name} must have one byte an item")

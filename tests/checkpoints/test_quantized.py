"""FP8 and MXFP4 safetensors give the bits of their weights, expanded. Others are refused."""

import json
import shutil

import numpy as np
import pytest
from support.gguf_files import logprobs

from truetoken.errors import LoadError

pytestmark = pytest.mark.slow


def quantize(folder, target, settings, change):
    """`change(name, tensor)` gives the stored tensors and their expansion, which `folder` keeps."""
    from safetensors.torch import load_file, save_file

    stored, expanded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts, expanded[name] = change(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    save_file({n: t.contiguous() for n, t in expanded.items()}, folder / "model.safetensors")
    shutil.copytree(folder, target)
    save_file(stored, target / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return target


@pytest.mark.parametrize(
    ("width", "block", "scale_type"),
    [
        (160, [128, 128], "float32"),
        (160, [24, 64], "bfloat16"),
        (160, None, "float32"),
        (160, [32, 32], "float8_e8m0fnu"),
        (40, [16, 16], "float32"),
    ],
)
def test_fp8(tmp_path, width, block, scale_type):
    import torch
    from support import random_models

    generator = torch.Generator().manual_seed(0)

    def change(name, tensor):
        if not name.endswith("proj.weight"):
            return None
        sizes = block or tensor.shape
        grid = [-(-total // size) for total, size in zip(tensor.shape, sizes, strict=True)]
        scales = ((torch.rand(grid, generator=generator) + 1) / 300).to(getattr(torch, scale_type))
        spread = scales.float().repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
        spread = spread[: tensor.shape[0], : tensor.shape[1]]
        codes = (tensor / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = scales if block else scales.reshape(())
        return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": 16}
    folder = random_models.build(tmp_path / "expanded", "qwen3", **sizes)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    quantized = quantize(folder, tmp_path / "fp8", settings, change)
    assert logprobs(quantized, backend="native") == logprobs(folder)

    random_models.edit_config(
        quantized, quantization_config=settings | {"weight_block_size": [8, 8]}
    )
    with pytest.raises(LoadError, match=r"scale_inv has shape .* blocks of 8 by 8"):
        logprobs(quantized, backend="native")


def test_mxfp4(tmp_path):
    import torch
    from support import random_models
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)

    def change(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        experts, inputs, outputs = tensor.shape
        blocks = torch.tensor(rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8))
        scales = torch.tensor(rng.integers(120, 124, blocks.shape[:-1], np.uint8))
        expanded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, expanded.float()

    folder = random_models.build(tmp_path / "a", "gpt_oss", hidden_size=64, intermediate_size=96)
    quantized = quantize(folder, tmp_path / "mxfp4", {"quant_method": "mxfp4"}, change)
    assert logprobs(quantized, backend="native") == logprobs(folder)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bits": 4, "modules": ["x" * 99], "quant_method": "awq"}, "'quant_method': 'awq'"),
        ({"quant_method": "compressed-tensors"}, "'compressed-tensors'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'fmt': 'e5m2'"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, settings, words):
    from truetoken.checkpoints.opening import open_checkpoint
    from truetoken.models.native import check_supported

    config = {"model_type": "llama", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=words):
        check_supported(open_checkpoint(str(tmp_path)))

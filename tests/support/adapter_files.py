"""Random LoRA adapters for the tiny model, written without PEFT."""

import json

import numpy as np
from safetensors.numpy import save_file
from support.tiny_model import tiny_model

LAYER = "base_model.model.model.layers.0"
MODULES = ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj")
WIDTH = 32


def write_adapter(folder, seed=0, *, modules=MODULES, rank=4, change=None, extra=(), **config):
    """`change` edits each matrix, and `extra` has more tensors. Returns the folder as text."""
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors = np.random.default_rng(seed), {}
    for module in modules:
        for half, shape in ("A", (rank, WIDTH)), ("B", (WIDTH, rank)):
            values = random.normal(0, 0.2, shape).astype(np.float32)
            tensors[f"{LAYER}.{module}.lora_{half}.weight"] = change(values) if change else values
    save_file(tensors | dict(extra), folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": rank, "base_model_name_or_path": str(tiny_model())}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return str(folder)

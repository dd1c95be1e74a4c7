"""Every instance of the CUDA kernels that a model can ask for, and what NVRTC must make of each."""

import re

import numpy as np

from truetoken.kernels._native import Kernels
from truetoken.kernels.cuda import logits, matmul, nvrtc, planner
from truetoken.kernels.cuda.device import CudaDevice
from truetoken.kernels.cuda.emulator import EmulatedGpu
from truetoken.kernels.cuda.source import Kernel
from truetoken.kernels.weights import BLOCK_ENCODINGS, SCALAR_ENCODINGS, Weight, flat_floats

ARCHITECTURES = (75, 90, 120)


def matmul_kernels(gpu):
    """For each codec and kind of input that packing gives, its kernels."""
    device = CudaDevice(gpu, Kernels("portable", 1, False))
    weights = [Weight(name, np.zeros((1, 32), kind)) for name, kind in SCALAR_ENCODINGS.items()]
    weights += [
        Weight(name, np.zeros((1, n), np.uint8)) for name, (_, n) in BLOCK_ENCODINGS.items()
    ]
    runs = [
        run
        for weight in weights
        for arithmetic in ("float32", "bfloat16", "int8", "w8a16", "w8a8")
        for run in device.pack([weight], arithmetic, flat_floats(None), False).runs
    ]
    return {
        (run.codec, run.kind): [
            planner.embed_kernel(run.codec),
            *(tiling.kernel(run.codec, run.kind) for tiling in matmul.tilings_for(run.kind)),
        ]
        for run in runs
    }


def other_kernels():
    values = [value for module in (planner, logits) for value in vars(module).values()]
    return [
        *(value for value in values if isinstance(value, Kernel)),
        *(form.kernel for form in matmul._FORMS.values()),
        *(planner.store_kv_kernel(is_integer) for is_integer in (False, True)),
        *(planner.attend_kernel(is_integer, n) for is_integer in (False, True) for n in (4, 16)),
        *(planner.delta_rule_kernel(key_size) for key_size in (11, 128)),  # Qwen3.5 has 128
    ]


def every_kernel(gpu=None):
    kernels = [
        kernel for kernels in matmul_kernels(gpu or EmulatedGpu()).values() for kernel in kernels
    ]
    return list(dict.fromkeys([*other_kernels(), *kernels]))


# A multiply or an add without .rn is one that the assembler may fuse.
_FORBIDDEN = re.compile(
    r"\.approx|\.ftz|div\.full|\b(atom|red)\.|\b(add|sub|mul|mad)\.f(32|64)|\.(tf32|f16x2|bf16)\b"
)


def faults_of(kernel, architecture):
    """What is wrong with the compiled kernel: inexact instructions, atomics, or local memory."""
    compiled = nvrtc.compile_kernel(kernel, architecture, "--ptxas-options=--verbose", "--no-cache")
    faults = {match[0] for match in _FORBIDDEN.finditer(compiled.ptx)}
    sizes = re.findall(r"(\d+) bytes (stack frame|spill stores|spill loads)", compiled.log)
    assert sizes, compiled.log
    faults |= {f"{size} bytes {what}" for size, what in sizes if int(size)}
    return sorted(faults) + re.findall(r".*warning.*", compiled.log)

"""A GPU as a device. It runs a model only once it has given the portable CPU kernels' bits."""

import os
from collections.abc import Sequence

import numpy as np

from truetoken.config import Arithmetic
from truetoken.errors import DeviceError, LoadError
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.cuda.executor import CudaExecutor
from truetoken.kernels.cuda.gpu import Gpu
from truetoken.kernels.cuda.matmul import FLOAT_TILINGS, TilingRule, best_tiling, forced_tiling
from truetoken.kernels.cuda.matrices import GpuMatrix, MatrixPacker
from truetoken.kernels.program import Program
from truetoken.kernels.trial import MatrixSample, run_trial
from truetoken.kernels.weights import BLOCK_ENCODINGS, Floats, Weight

_EMULATIONS = {"emulate": False, "emulate-reverse": True}
_SAMPLE_ROWS, _SAMPLE_INPUTS = 40, 512  # more than a panel, and two superblocks


def open_gpu(number: int) -> Gpu:
    """That GPU, or the emulator if TRUETOKEN_CUDA says so. Raises DeviceError or ImportError."""
    if mode := os.environ.get("TRUETOKEN_CUDA"):
        if mode not in _EMULATIONS:
            raise LoadError(f"TRUETOKEN_CUDA is {mode!r:.80}, not {' or '.join(_EMULATIONS)}")
        from truetoken.kernels.cuda.emulator import EmulatedGpu

        return EmulatedGpu(reverse=_EMULATIONS[mode])
    from truetoken.kernels.cuda.driver import DriverGpu

    return DriverGpu(number)


class CudaDevice:
    """Packs and builds for one GPU, and trusts it. `host` has the threads that sample."""

    is_gpu, bf16_dot = True, False

    def __init__(
        self, gpu: Gpu, host: Kernels, rule: TilingRule = best_tiling, *, uses_graphs: bool = True
    ) -> None:
        self.gpu, self.host, self.rule, self._uses_graphs = gpu, host, rule, uses_graphs
        self.description = gpu.description
        self._packer = MatrixPacker(gpu, host.num_threads)

    def free_memory(self) -> int:
        return self.gpu.free_memory()

    def pack(
        self, parts: Sequence[Weight], arithmetic: Arithmetic, bias: Floats, gated: bool
    ) -> GpuMatrix:
        return self._packer.pack(parts, arithmetic, bias, gated)

    def build(self, program: Program) -> CudaExecutor:
        return CudaExecutor(
            program, self.gpu, self._packer, self.host, self.rule, self._uses_graphs
        )


class CheckedCudaDevice(CudaDevice):
    """Keeps a corner of a matrix in each encoding, and runs the trial on them before it builds."""

    def __init__(self, gpu: Gpu, host: Kernels, *, uses_graphs: bool) -> None:
        super().__init__(gpu, host, uses_graphs=uses_graphs)
        self._samples: dict[tuple[str, Arithmetic], MatrixSample] = {}

    def pack(
        self, parts: Sequence[Weight], arithmetic: Arithmetic, bias: Floats, gated: bool
    ) -> GpuMatrix:
        matrix = super().pack(parts, arithmetic, bias, gated)
        for part in parts:
            if (key := (part.encoding, arithmetic)) not in self._samples:
                size, num_bytes = BLOCK_ENCODINGS.get(part.encoding, (1, 1))
                corner = part.data[:_SAMPLE_ROWS, : _SAMPLE_INPUTS // size * num_bytes]
                weight = Weight(part.encoding, corner.copy())
                self._samples[key] = MatrixSample(weight, exact=arithmetic == "float32")
        return matrix

    def build(self, program: Program) -> CudaExecutor:
        """Raises DeviceError if any of the matmul's kernels, or any other, gives other bits."""
        samples, self._samples = list(self._samples.values()), {}
        expected = run_trial(CpuDevice(Kernels("portable", 1, False)), program.arithmetic, samples)
        tried = CudaDevice(self.gpu, self.host)
        for index in range(len(FLOAT_TILINGS)):
            tried.rule = forced_tiling(index)
            found = run_trial(tried, program.arithmetic, samples)
            if not np.array_equal(found, expected, equal_nan=True):
                raise DeviceError(
                    f"the kernels on {self.description} do not give the CPU's bits (a small "
                    f"model's logprobs differ by {np.abs(found - expected).max():.1e})"
                )
        return super().build(program)

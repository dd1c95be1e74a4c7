"""Compiles every kernel for this GPU, on all cores, and loads it."""

from support.cuda_kernels import every_kernel

from truetoken.kernels.cuda.device import open_gpu

gpu = open_gpu(0)
gpu.load(kernels := every_kernel(gpu))
print(f"{len(kernels)} kernels")

"""The native kernels on an NVIDIA GPU. Their source is in csrc/cuda/."""

"""Picks the instruction set, and trusts it only once it has matched the portable one."""

import logging
import os

import numpy as np

from truetoken.config import Arithmetic
from truetoken.errors import LoadError
from truetoken.kernels._native import Kernels, supported_sets
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.trial import made_up_samples, run_trial

logger = logging.getLogger(__name__)


def open_kernels(
    num_threads: int, arithmetic: Arithmetic = "float32", *, packs_weights: bool = True
) -> Kernels:
    """The best sound set for this CPU, or the one that TRUETOKEN_ISA names."""
    kernels = _first_sound(num_threads, arithmetic)
    kernels.packs_weights = packs_weights
    return kernels


def _first_sound(num_threads: int, arithmetic: Arithmetic) -> Kernels:
    names = supported_sets()
    if forced := os.environ.get("TRUETOKEN_ISA"):
        if forced not in names:
            offered = ", ".join(name for name in names if name not in ("wide", "plain8"))
            raise LoadError(f"TRUETOKEN_ISA is {forced!r}, but this CPU runs only: {offered}")
        names = [forced]
    for name in names:
        for extensions in (True, False):
            kernels = Kernels(name, num_threads, extensions)
            if _is_sound(kernels, arithmetic):
                return kernels
        logger.warning("The %s kernels differ from the portable ones here and are not used", name)
    return Kernels("portable", num_threads, False)


def _is_sound(kernels: Kernels, arithmetic: Arithmetic) -> bool:
    # A CPU may round its bfloat16 dot products in its own way; nothing else may differ.
    dot = arithmetic == "bfloat16" and kernels.bf16_dot
    plain = Kernels("wide" if dot else "portable", 1, dot)
    plain.packs_weights = False
    samples = made_up_samples()
    tried, expected = (run_trial(CpuDevice(k), arithmetic, samples) for k in (kernels, plain))
    return bool(np.abs(tried - expected).max() <= (0.02 if dot else 0.0))

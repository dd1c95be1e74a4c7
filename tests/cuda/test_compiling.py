"""NVRTC makes exact code of every kernel, for the oldest GPUs, for Hopper and for the newest."""

import itertools
import re

import pytest
from support.cuda_kernels import (
    ARCHITECTURES,
    every_kernel,
    faults_of,
    matmul_kernels,
    other_kernels,
)
from support.gpus import IS_THOROUGH

from truetoken.kernels.cuda import nvrtc, structs
from truetoken.kernels.cuda.emulator import EmulatedGpu

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_approximates_flushes_or_spills(architecture):
    """Unless it is thorough, each codec's kernels are compiled for one architecture in turn."""
    kernels = every_kernel()
    if not IS_THOROUGH:
        codecs = list(matmul_kernels(EmulatedGpu()).values())
        own = codecs[ARCHITECTURES.index(architecture) :: len(ARCHITECTURES)]
        kernels = [*other_kernels(), *itertools.chain(*own)]
    faults = {kernel.function: faults_of(kernel, architecture) for kernel in kernels}
    assert {name: found for name, found in faults.items() if found} == {}


def test_that_is_every_kernel_in_the_source():
    text = "".join(path.read_text() for path in structs.SOURCE_DIR.glob("cuda/*.cu"))
    declared = set(re.findall(r"^TT_INLINE void (\w+)\(const \w+Args& a\)", text, re.MULTILINE))
    assert declared == {kernel.function.partition("<")[0] for kernel in every_kernel()}


@pytest.mark.parametrize(
    ("option", "found"),
    [("--ftz=true", ".ftz"), ("--prec-div=false", "div.full"), ("--fmad=true", "mul.f32")],
)
def test_an_inexact_option_would_be_seen(option, found, monkeypatch):
    others = [one for one in nvrtc._OPTIONS if one.partition("=")[0] != option.partition("=")[0]]
    monkeypatch.setattr(nvrtc, "_OPTIONS", (*others, option))
    (norm,) = (kernel for kernel in every_kernel() if kernel.function == "norm")
    assert found in faults_of(norm, 90)


def test_a_spill_would_be_seen():
    kernel = next(k for k in every_kernel() if k.function == "matmul_many<F32Codec, 128>")
    assert any("spill" in fault for fault in faults_of(kernel._replace(least_blocks=4), 90))

"""Compiles kernels with NVRTC, which needs no GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from truetoken.errors import LoadError
from truetoken.kernels.cuda import structs
from truetoken.kernels.cuda.source import Kernel, cached_build, source_digest

# The same bits: nothing is fused, division and roots are exact, and subnormals are kept.
_OPTIONS = (
    *("--std=c++20", "--device-as-default-execution-space"),
    *("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false"),
)


class CompiledKernel(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def supported_architectures() -> list[int]:
    """Compute capabilities, such as 90 for 9.0. Raises ImportError if NVRTC is missing."""
    try:
        return list(_checked(nvrtc.nvrtcGetSupportedArchs())[0])
    except RuntimeError as error:  # the bindings found no library to load
        raise ImportError(str(error)) from None


def cubin_of(kernel: Kernel, architecture: int) -> bytes:
    version = _checked(nvrtc.nvrtcVersion())
    key = ("nvrtc", version, _OPTIONS, architecture, kernel.source, source_digest(kernel.file))
    return cached_build(key, lambda: compile_kernel(kernel, architecture).cubin)


def compile_kernel(kernel: Kernel, architecture: int, *more_options: str) -> CompiledKernel:
    target = (f"--gpu-architecture=sm_{architecture}", f"--include-path={structs.SOURCE_DIR}")
    options = [option.encode() for option in (*_OPTIONS, *target, *more_options)]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"entry.cu", 0, [], []))

    def result(kind: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program))
        _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, data := bytearray(size)))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = result("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise LoadError(f"NVRTC cannot compile {kernel.function}: {log or status.name}")
        return CompiledKernel(result("CUBIN"), result("PTX").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise LoadError(f"NVRTC fails with {returned[0].name}")
    return returned[1:]

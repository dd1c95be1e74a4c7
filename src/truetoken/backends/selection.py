"""Picks the backend for a checkpoint. torch and CUDA are imported only once they are needed."""

import importlib.util
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from truetoken.backends.native import NativeBackend
from truetoken.batch import Backend
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import LoadError, MissingExtraError, UnsupportedModelError, plain, setting
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import Device
from truetoken.models.jobs import check_job, native_only_job
from truetoken.models.native import check_supported
from truetoken.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from truetoken.kernels.cuda.gpu import Gpu

logger = logging.getLogger(__name__)

_DEVICE = re.compile(r"cpu|(cuda|mps)(:[0-9]{1,3})?")


class LoadedBackend(Backend, Protocol):
    name: str
    weight_bytes: int  # in memory


def connect_gpu(number: int) -> "Gpu":
    from truetoken.kernels.cuda import device

    return device.open_gpu(number)


def native_gpu(config: EngineConfig, gpu_for: Callable[[int], "Gpu"]) -> "Gpu | None":
    """The GPU on which our own kernels are to run, if they are."""
    found = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", config.device)
    if not found or config.backend != "native":
        return None
    try:
        return gpu_for(int(found[1] or 0))
    except ImportError:
        where = f"{setting('backend', 'native')} on {setting('device', config.device)}"
        raise MissingExtraError.naming("cuda", f"{where} needs NVIDIA's libraries") from None


def open_backend(
    checkpoint: Checkpoint,
    kernels: Kernels,
    config: EngineConfig,
    gpu_for: Callable[[int], "Gpu"],
) -> LoadedBackend:
    """Loads the model on the native backend if it can, or else on torch. Raises LoadError.

    Models that share a cache budget must get one GPU object from `gpu_for`.
    """
    if not _DEVICE.fullmatch(config.device):
        raise LoadError(
            f"{setting('device')} must be cpu, cuda, cuda:N or mps, and is {config.device!r:.80}"
        )
    if config.backend == "torch":
        return _open_torch(checkpoint, kernels, config, f"{setting('backend', 'torch')} was given")
    (kind, _, number), device = config.device.partition(":"), setting("device", config.device)
    if gpu := native_gpu(config, gpu_for):
        from truetoken.kernels.cuda.device import CheckedCudaDevice

        checked = CheckedCudaDevice(gpu, kernels, uses_graphs=not config.enforce_eager)
        return _open_native(checkpoint, checked, config)
    if kind == "cuda":
        if not importlib.util.find_spec("torch"):  # advice on backends is no use without a GPU
            with suppress(ImportError):
                gpu_for(int(number or 0))
        reason = f"{device} means torch unless {setting('backend', 'native')} is given"
        return _open_torch(checkpoint, kernels, config, reason)
    if kind == "mps":
        if config.backend == "native":
            raise LoadError(f"{setting('backend', 'native')} runs on cpu or cuda, not on {device}")
        return _open_torch(checkpoint, kernels, config, f"{device} names a GPU")
    try:
        return _open_native(checkpoint, CpuDevice(kernels), config)
    except UnsupportedModelError as error:
        if config.backend == "native":
            raise
        reason = error.marked
    # Outside the handler, whose traceback would keep alive any weights already packed.
    return _open_torch(checkpoint, kernels, config, reason)


def open_tokenizer(checkpoint: Checkpoint, config: EngineConfig) -> Tokenizer:
    """Reads the tokenizer's files or, if we cannot, has transformers convert them."""
    if config.tokenizer is not None:
        checkpoint = open_checkpoint(
            config.tokenizer, None, config.download_dir, default_config=checkpoint.config
        )
    try:
        return checkpoint.read_tokenizer()
    except UnsupportedModelError:
        if config.backend == "native":
            raise
    if native_only_job(checkpoint):
        check_supported(checkpoint)  # or installing torch would lead only to the next refusal
    with needing_torch(f"{checkpoint.name} has no tokenizer.json, and transformers must make one"):
        from truetoken.backends.torch.tokenizer import convert_tokenizer
    return convert_tokenizer(checkpoint, trust_remote_code=config.trust_remote_code)


def open_draft(config: EngineConfig, served: Backend, tokenizer: Tokenizer) -> Backend | None:
    if config.draft_model is None:
        return None
    asked = setting("draft_model")
    if not config.speculation:
        raise LoadError(f"{asked} and {setting('speculation', False)} contradict each other")
    shape = served.shape
    is_decoder = shape.generates and shape.decoder_start_id is None
    if not (isinstance(served, NativeBackend) and is_decoder):
        raise LoadError(f"{asked} needs a decoder-only model on the native backend")
    checkpoint = open_checkpoint(config.draft_model, None, config.download_dir)
    check_job(checkpoint)
    own = checkpoint.read_tokenizer()
    draft = NativeBackend(
        checkpoint, served.program.device, replace(config, mm_processor_kwargs={})
    )
    if draft.shape.decoder_start_id is not None or not draft.shape.generates:
        raise LoadError(f"the draft model {checkpoint.name} is not decoder-only")
    if own.backend.get_vocab() != tokenizer.backend.get_vocab():
        raise LoadError(f"the draft model {checkpoint.name} has another vocabulary")
    return draft


def _open_native(checkpoint: Checkpoint, device: Device, config: EngineConfig) -> LoadedBackend:
    backend = NativeBackend(checkpoint, device, config)
    if config.quantization and config.dtype == "bfloat16":
        logger.warning("--dtype sets the matmuls' arithmetic, and --quantization replaces it")
    if config.arithmetic == "int8":
        logger.info("Inputs take 8 bits where the weights are quantised, and 16 elsewhere")
    if config.arithmetic == "bfloat16" and not device.bf16_dot:
        logger.info("Without a bfloat16 dot product, 16-bit integers take its place")
    logger.info(
        "Backend: native, %s on %s; the same bits every time",
        config.arithmetic,
        device.description,
    )
    return backend


def _open_torch(
    checkpoint: Checkpoint, kernels: Kernels, config: EngineConfig, reason: str
) -> LoadedBackend:
    if job := native_only_job(checkpoint):
        raise LoadError(f"{checkpoint.name} is {job} and needs the native backend, but {reason}")
    for name in ("quantization", "draft_model"):
        if getattr(config, name) is not None:
            raise LoadError(f"{setting(name)} needs the native backend, but {reason}")
    if isinstance(checkpoint, AdapterCheckpoint) and "quantization_config" in checkpoint.config:
        checkpoint.adapter.fail(
            f"its base is quantised, and {reason}; serve the unquantised model or a GGUF file of "
            "it, and add the adapter with --lora-modules or LLM.with_adapter"
        )
    if config.lora_modules or isinstance(checkpoint, AdapterCheckpoint):
        raise LoadError(
            f"LoRA adapters need the native backend, but {reason}; "
            "for torch, merge the adapter with PEFT's merge_and_unload"
        )
    try:  # before the import, which takes seconds
        checkpoint.fetch_for_transformers(trust_remote_code=False)
    except UnsupportedModelError as error:
        raise LoadError(f"{reason}, but {error.marked}") from None
    logger.info("Importing torch and transformers for %s", checkpoint.name)
    if config.dtype == "int8":
        raise LoadError(f"{setting('dtype', 'int8')} needs the native backend, but {reason}")
    with needing_torch(f"{reason}, so the torch backend is needed"):
        from truetoken.backends.torch.backend import TorchBackend
    backend = TorchBackend(checkpoint, kernels, config)
    logger.info(
        "Backend: torch, because %s. It runs %s on %s with %d threads, using %s. "
        "Same bits is a promise of the native backend only",
        plain(reason),
        config.dtype,
        backend.device,
        kernels.num_threads,
        backend.method,
    )
    return backend


@contextmanager
def needing_torch(reason: str) -> Iterator[None]:
    """Turns a failed import into advice on installing the extra."""
    try:
        yield
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "transformers"):
            raise MissingExtraError.naming("torch", reason) from None
        broken = f"{reason}, but an import fails ({' '.join(str(error).split()):.200})"
        raise MissingExtraError.naming("torch", broken) from error

"""Whether a model would run, on which backend and in how much memory, from its configuration."""

from dataclasses import dataclass

from truetoken.backends.prepared.finding import PreparedWeights
from truetoken.backends.selection import needing_torch
from truetoken.backends.weight_memory import loading_bytes
from truetoken.cards import PoolingCard
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.catalog import CatalogEntry, look_up
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.config import EngineConfig
from truetoken.errors import UnsupportedModelError
from truetoken.kernels._native import Kernels
from truetoken.kernels.cpu import CpuDevice
from truetoken.models.footprint import Footprint, footprint
from truetoken.models.jobs import check_job, native_only_job
from truetoken.models.native import check_supported, describe
from truetoken.models.pooling import read_pooling
from truetoken.models.sight import Sight, find_sight


@dataclass(frozen=True, kw_only=True)
class Forecast:
    weight_bytes: int  # at most: the files may hold a vision tower too
    why_torch: str | None = None
    cache: Footprint | None = None  # known for the native backend
    pooling: PoolingCard | None = None
    default_context: int | None = None  # these two are known for the native backend too
    max_context: int | None = None
    takes_images: bool = False
    why_no_images: str = ""  # for one that was made to take them


def forecast(entry: CatalogEntry, config: EngineConfig, *, asks_transformers: bool) -> Forecast:
    """Says how the model would run, or raises LoadError. `asks_transformers` takes seconds."""
    checkpoint = entry.checkpoint
    check_job(checkpoint)
    try:
        model = describe(checkpoint, config.max_model_len)
        pooling = read_pooling(checkpoint, model)
        if entry.is_pickled:
            raise UnsupportedModelError("it has only pickled weights")
    except UnsupportedModelError as error:
        if isinstance(checkpoint, GgufCheckpoint | AdapterCheckpoint) or native_only_job(
            checkpoint
        ):
            raise
        reason = error.marked
    else:
        card = pooling.card if pooling else None
        context, max_context = model.context_limits()
        sight = "" if pooling else find_sight(checkpoint, 0, {})
        return Forecast(
            weight_bytes=entry.weight_bytes,
            cache=footprint(model),
            pooling=card,
            default_context=min(context, (pooling and pooling.max_length) or context),
            max_context=max_context,
            takes_images=isinstance(sight, Sight),
            why_no_images=sight if isinstance(sight, str) else "",
        )
    if asks_transformers:
        with needing_torch(f"{reason}, so the torch backend is needed"):
            from truetoken.backends.torch.failures import guarded_load
            from truetoken.backends.torch.pretrained import choose_class
        with guarded_load(f"transformers cannot load {checkpoint.name}"):
            choose_class(checkpoint, trust_remote_code=config.trust_remote_code)
    return Forecast(weight_bytes=_float32_bytes(entry), why_torch=reason)


def weights_to_load(
    checkpoint: Checkpoint, config: EngineConfig, kernels: Kernels
) -> tuple[int, bool]:
    """About the memory that the weights would take, and whether they would be mapped."""
    try:
        check_supported(checkpoint)
        checkpoint.fetch_weights()
        is_native = config.backend != "torch"
    except UnsupportedModelError:
        if config.backend == "native" or native_only_job(checkpoint):
            raise
        is_native = False
    if not is_native:
        entry = look_up(config.model, config.revision, config.download_dir)
        as_floats = _float32_bytes(entry)
        return (as_floats if config.dtype == "float32" else as_floats // 2), False
    prepared = PreparedWeights(checkpoint, kernels, config.arithmetic)
    if config.device == "cpu" and (mapped := prepared.current()):
        return mapped.num_bytes, True
    return loading_bytes(checkpoint, CpuDevice(kernels), config.arithmetic), False


def _float32_bytes(entry: CatalogEntry) -> int:
    settings = entry.checkpoint.config
    stored = str(settings.get("dtype") or settings.get("torch_dtype") or "float32")
    return entry.weight_bytes * (2 if stored.endswith("16") else 1)

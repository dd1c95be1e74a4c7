"""Whether a model would run, on which backend and in how much memory, from its configuration."""

from dataclasses import dataclass

from truetoken.backends.selection import needing_torch
from truetoken.cards import PoolingCard
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.catalog import CatalogEntry
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.config import EngineConfig
from truetoken.errors import UnsupportedModelError
from truetoken.models.footprint import Footprint, footprint
from truetoken.models.jobs import check_job, native_only_job
from truetoken.models.native import describe
from truetoken.models.pooling import read_pooling


@dataclass(frozen=True, kw_only=True)
class Forecast:
    weight_bytes: int  # at most: the files may hold a vision tower too
    why_torch: str | None = None
    cache: Footprint | None = None  # known for the native backend
    pooling: PoolingCard | None = None


def forecast(entry: CatalogEntry, config: EngineConfig, *, asks_transformers: bool) -> Forecast:
    """Says how the model would run, or raises LoadError. `asks_transformers` takes seconds."""
    checkpoint = entry.checkpoint
    check_job(checkpoint)
    settings = checkpoint.config
    stored = str(settings.get("dtype") or settings.get("torch_dtype") or "float32")
    num_weights = entry.weight_bytes // (2 if stored.endswith("16") else 4)
    try:
        model = describe(checkpoint)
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
        return Forecast(weight_bytes=entry.weight_bytes, cache=footprint(model), pooling=card)
    if asks_transformers:
        with needing_torch(f"{reason}, so the torch backend is needed"):
            from truetoken.backends.torch.failures import guarded_load
            from truetoken.backends.torch.pretrained import choose_class
        with guarded_load(f"transformers cannot load {checkpoint.name}"):
            choose_class(checkpoint, trust_remote_code=config.trust_remote_code)
    return Forecast(weight_bytes=4 * num_weights, why_torch=reason)

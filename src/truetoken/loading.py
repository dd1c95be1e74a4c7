"""From a configuration to a running engine."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetoken import __version__
from truetoken.backends.adapters import Adapters
from truetoken.backends.native import NativeBackend
from truetoken.backends.selection import connect_gpu, open_backend, open_draft, open_tokenizer
from truetoken.batch import Backend, ModelShape
from truetoken.cards import ModelCard
from truetoken.checkpoints.checkpoint import Checkpoint, eos_ids
from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.disk.opening import check_disk_settings, open_disk_cache
from truetoken.engine.cache.pages import MemoryBudget, PagePool
from truetoken.engine.cache.sizing import Demand, sequence_bytes, size_cache
from truetoken.engine.client import LocalEngineClient
from truetoken.engine.engine import Engine
from truetoken.engine.speculation.draft_model import DraftModel
from truetoken.engine.speculation.speculator import Speculator
from truetoken.engine.thread import EngineThread
from truetoken.errors import DeviceError, LoadError, setting
from truetoken.kernels._native import Kernels
from truetoken.kernels.selection import open_kernels
from truetoken.machine import (
    available_memory,
    available_text,
    save_address_space,
    size_text,
    usable_cores,
)
from truetoken.models.jobs import check_job
from truetoken.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from truetoken.kernels.cuda.gpu import Gpu

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    card: ModelCard
    tokenizer: Tokenizer
    engine: LocalEngineClient
    adapters: Adapters

    def close(self) -> None:
        self.engine.close()


@dataclass(frozen=True)
class _Opened:
    """A model whose weights are in memory, and which has no cache yet."""

    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    backend: Backend
    draft: Backend | None
    max_rows: int
    adapters: Adapters


def load(config: EngineConfig) -> LoadedModel:
    """Loads one model and starts its engine. Raises LoadError."""
    return load_all([config])[0]


def load_all(configs: Sequence[EngineConfig], *, memory_share: float = 1.0) -> list[LoadedModel]:
    """Loads models that share the threads and one cache budget, which the first config sets.

    The default cache is sized as if only `memory_share` of the free memory were free.
    """
    thread, engines = EngineThread(), _load(configs, memory_share)
    return [
        LoadedModel(
            e.card,
            e.tokenizer,
            LocalEngineClient(e, max_queued_seqs=c.max_queued_seqs, thread=thread),
            adapters,
        )
        for (e, adapters), c in zip(engines, configs, strict=True)
    ]


def load_engine(config: EngineConfig) -> Engine:
    return load_engines([config])[0]


def load_engines(configs: Sequence[EngineConfig]) -> list[Engine]:
    """Loads engines that have no thread. The caller must step them all from one thread."""
    return [engine for engine, _ in _load(configs, memory_share=1.0)]


def _load(configs: Sequence[EngineConfig], memory_share: float) -> list[tuple[Engine, Adapters]]:
    save_address_space()
    check_disk_settings(configs[0])
    try:
        shared = functools.cache(open_kernels), functools.cache(connect_gpu)
        models = [_open(config, *shared) for config in configs]
        _check_saving(models)
        sizes = _size_caches(models, memory_share)
        return [(_assemble(model, *sizes[at]), model.adapters) for at, model in enumerate(models)]
    except MemoryError as error:
        names = ", ".join(config.model for config in configs)
        lack, other = available_text(available_memory()), "quantization"
        if isinstance(error, DeviceError):  # the weights are known to fit, so a step does not
            lack, other = str(error), "max_num_batched_tokens"
        raise LoadError(
            f"too little memory for {names} and the cache: {lack}; "
            f"see {setting('kv_cache_memory')} and {setting(other)}"
        ) from None
    except DeviceError as error:
        raise LoadError(f"{setting('device', configs[0].device)}: {error}") from None


def _open(
    config: EngineConfig, kernels_for: Callable[..., Kernels], gpu_for: Callable[[int], "Gpu"]
) -> _Opened:
    checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
    check_job(checkpoint)
    kernels = kernels_for(
        config.threads or usable_cores(), config.arithmetic, packs_weights=config.weight_packing
    )
    tokenizer = open_tokenizer(checkpoint, config)
    backend = open_backend(checkpoint, kernels, config, gpu_for)
    logger.info(
        "Loaded %s: %s, on the %s backend in %s, with %s of weights",
        checkpoint.name,
        checkpoint.config.get("model_type"),
        backend.name,
        config.arithmetic,
        size_text(backend.weight_bytes),
    )
    draft = open_draft(config, backend, tokenizer)
    max_rows = config.max_num_batched_tokens or _default_budget(config, kernels)
    for opened in (backend, draft):
        if isinstance(opened, NativeBackend):
            opened.reserve_step(max_rows)
    adapters = Adapters(checkpoint, backend, tokenizer, config)
    return _Opened(config, checkpoint, tokenizer, backend, draft, max_rows, adapters)


def _size_caches(models: list[_Opened], share: float) -> dict[int, tuple[MemoryBudget, int]]:
    """Each model's cache budget and context length.

    Models on a device share one budget. A backend that cannot give memory back gets a fixed part.
    """
    config, longest = models[0].config, max(model.backend.shape.max_context for model in models)
    if (config.max_model_len or 0) > longest:
        raise LoadError(
            f"{setting('max_model_len')} is {config.max_model_len}, "
            f"but the model's limit is {longest}"
        )
    groups: dict[int | str, list[int]] = {}
    for index, model in enumerate(models):
        groups.setdefault(
            model.config.device if model.backend.shape.discards else index, []
        ).append(index)
    sizes: dict[int, tuple[MemoryBudget, int]] = {}
    for group in groups.values():
        memory = config.kv_cache_memory and config.kv_cache_memory * len(group) // len(models)
        budget, contexts = size_cache(
            [_demand(models[index]) for index in group],
            replace(config, kv_cache_memory=memory),
            models[group[0]].backend.free_memory(),
            share * len(group) / len(models),
        )
        logger.info(
            "Context: %s tokens. Cache: up to %s, %s",
            ", ".join(map(str, contexts)),
            size_text(budget.capacity),
            "committed as it is used" if config.device == "cpu" else "reserved on the GPU",
        )
        sizes |= {index: (budget, context) for index, context in zip(group, contexts, strict=True)}
    return sizes


def _demand(model: _Opened) -> Demand:
    shape, asked = model.backend.shape, model.config.max_model_len
    return Demand(
        model.checkpoint.name,
        [shape, model.draft.shape] if model.draft else [shape],
        min(asked, shape.max_context) if asked else shape.default_context,
        is_exact=asked is not None,
        max_rows=model.max_rows,
    )


def _assemble(model: _Opened, budget: MemoryBudget, context_len: int) -> Engine:
    config, checkpoint, shape = model.config, model.checkpoint, model.backend.shape
    is_encoder_decoder = shape.decoder_start_id is not None

    def open_pool(backend: Backend) -> PagePool:
        pool = PagePool(backend, budget, sequence_bytes(backend.shape, context_len, model.max_rows))
        # An encoder takes its input whole.
        num_encoded = context_len if is_encoder_decoder or shape.is_encoder else 0
        backend.allocate(pool.num_pages, max_rows=model.max_rows + num_encoded)
        return pool

    speculator = None
    # Where rows change one another's bits, draft tokens would change replies.
    if config.speculation and shape.batch_invariant and shape.step_cost:
        draft_model = None
        if model.draft and model.draft.shape.step_cost:
            cost = model.draft.shape.step_cost.weight_bytes / shape.step_cost.weight_bytes
            pool, vocab_size = open_pool(model.draft), shape.vocab_size
            draft_model = DraftModel(
                pool, max_rows=model.max_rows, cost=cost, vocab_size=vocab_size
            )
        speculator = Speculator(shape.step_cost, draft_model)

    card = ModelCard(
        name=checkpoint.name,
        vocab_size=shape.vocab_size,
        context_len=context_len,
        eos_ids=frozenset(
            i for i in eos_ids(checkpoint, model.tokenizer) if 0 <= i < shape.vocab_size
        ),
        is_encoder_decoder=is_encoder_decoder,
        num_layers=shape.num_layers,
        fingerprint=f"truetoken-{__version__}-{model.backend.fingerprint}-"
        + short_digest(checkpoint.identity, model.tokenizer.identity),
        generation_config=checkpoint.generation_config,
        generates=shape.generates,
        mask_id=_mask_id(model.tokenizer, shape),
        pooling=shape.pooler.card if shape.pooler else None,
        adapters=tuple(adapter.card for adapter in model.adapters.configured),
    )
    return Engine(
        open_pool(model.backend),
        model.tokenizer,
        card,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=model.max_rows,
        speculator=speculator,
        adapters=model.adapters,
        disk=_disk_cache(model),
    )


def _why_unsaved(backend: Backend) -> str | None:
    """Why a cache folder cannot serve this backend, if it cannot."""
    if not isinstance(backend, NativeBackend):
        return "it needs the native backend"
    return None if backend.shape.paged else "an encoder has no prefix cache"


def _check_saving(models: list[_Opened]) -> None:
    """Names the models that a cache folder cannot serve. Raises LoadError if that is all."""
    notes = [
        f"{setting('kv_cache_dir')} does nothing for {model.checkpoint.name}: {reason}"
        for model in models
        if model.config.kv_cache_dir and (reason := _why_unsaved(model.backend))
    ]
    if len(notes) == len(models):
        raise LoadError("; ".join(notes))
    for note in notes:
        logger.warning("%s", note)


def _disk_cache(model: _Opened) -> DiskCache | None:
    backend = model.backend
    if not model.config.kv_cache_dir or _why_unsaved(backend):
        return None
    assert isinstance(backend, NativeBackend)
    identity = f"{model.checkpoint.identity} {backend.fingerprint}"
    return open_disk_cache(model.config, identity, backend.pages, backend.shape)


def _mask_id(tokenizer: Tokenizer, shape: ModelShape) -> int | None:
    mask_id = tokenizer.mask_id
    is_usable = shape.fills_masks and mask_id is not None and mask_id < shape.vocab_size
    return mask_id if is_usable else None


def _default_budget(config: EngineConfig, kernels: Kernels) -> int:
    """The rows of a step: enough to keep the cores busy, few enough that replies barely pause."""
    rows = 2048 if config.device != "cpu" else min(2048, max(288, 48 * kernels.num_threads))
    return max(rows, 2 * config.max_num_seqs)

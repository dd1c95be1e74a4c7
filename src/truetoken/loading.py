"""From a configuration to a running engine."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetoken import __version__
from truetoken.backends.adapters import Adapters
from truetoken.backends.native import NativeBackend
from truetoken.backends.selection import (
    LoadedBackend,
    connect_gpu,
    open_backend,
    open_draft,
    open_tokenizer,
)
from truetoken.batch import Backend, ModelShape
from truetoken.cards import ModelCard
from truetoken.checkpoints.checkpoint import Checkpoint, eos_ids
from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.model_files import describe_files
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
from truetoken.errors import DeviceError, LoadError, plain, setting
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
class OpenedModel:
    """A model whose weights are in memory, and which has no cache yet."""

    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    backend: LoadedBackend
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
    with explaining_shortage(configs):
        shared = functools.cache(open_kernels), functools.cache(connect_gpu)
        models = [open_model(find_checkpoint(config), config, *shared) for config in configs]
        _check_saving(models)
        sizes = _size_caches(models, memory_share)
        return [(assemble(model, *sizes[at]), model.adapters) for at, model in enumerate(models)]


@contextmanager
def explaining_shortage(configs: Sequence[EngineConfig]) -> Iterator[None]:
    """Turns a lack of memory or a GPU's failure, while these models load, into a LoadError."""
    try:
        yield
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


def find_checkpoint(config: EngineConfig) -> Checkpoint:
    checkpoint = open_checkpoint(
        config.model, config.revision, config.download_dir, mmproj=config.mmproj
    )
    check_job(checkpoint)
    return checkpoint


def kernels_of(config: EngineConfig, kernels_for: Callable[..., Kernels] = open_kernels) -> Kernels:
    threads = config.threads or usable_cores()
    return kernels_for(threads, config.arithmetic, packs_weights=config.weight_packing)


def open_model(
    checkpoint: Checkpoint,
    config: EngineConfig,
    kernels_for: Callable[..., Kernels],
    gpu_for: Callable[[int], "Gpu"],
) -> OpenedModel:
    kernels = kernels_of(config, kernels_for)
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
    reason = _why_no_images(checkpoint, backend)
    if config.mmproj and not backend.shape.vision:
        raise LoadError(f"{setting('mmproj')} cannot be used: {reason or 'the model only embeds'}")
    if reason:
        logger.info("%s reads no images, since %s", checkpoint.name, reason)
    if config.mm_processor_kwargs and not backend.shape.vision:
        logger.warning(
            "%s does nothing for %s", plain(setting("mm_processor_kwargs")), checkpoint.name
        )
    draft = open_draft(config, backend, tokenizer)
    max_rows = config.max_num_batched_tokens or _default_budget(config, kernels)
    for opened in (backend, draft):
        if isinstance(opened, NativeBackend):
            opened.reserve_step(max_rows)
    adapters = Adapters(checkpoint, backend, tokenizer, config)
    return OpenedModel(config, checkpoint, tokenizer, backend, draft, max_rows, adapters)


def _why_no_images(checkpoint: Checkpoint, backend: LoadedBackend) -> str:
    if isinstance(backend, NativeBackend):
        return backend.why_no_images
    return "that needs the native backend" * bool(checkpoint.config.get("vision_config"))


def _size_caches(models: list[OpenedModel], share: float) -> dict[int, tuple[MemoryBudget, int]]:
    """Each model's cache budget and context length.

    Models on a device share one budget. A backend that cannot give memory back gets a fixed part.
    """
    config = models[0].config
    check_contexts(models)
    groups: dict[int | str, list[int]] = {}
    for index, model in enumerate(models):
        groups.setdefault(
            model.config.device if model.backend.shape.discards else index, []
        ).append(index)
    sizes: dict[int, tuple[MemoryBudget, int]] = {}
    for group in groups.values():
        memory = config.kv_cache_memory and config.kv_cache_memory * len(group) // len(models)
        budget, contexts = size_cache(
            [cache_demand(models[index]) for index in group],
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


def check_contexts(models: Sequence[OpenedModel]) -> None:
    """Refuses a context that is longer than any of the models that it is set for allows."""
    for asked in filter(None, (model.config.max_model_len for model in models)):
        sharing = [model for model in models if model.config.max_model_len == asked]
        if asked > (longest := max(model.backend.shape.max_context for model in sharing)):
            limit = f"the model's limit is {longest}"
            raise LoadError(f"{setting('max_model_len')} is {asked}, but {limit}")


def cache_demand(model: OpenedModel) -> Demand:
    shape, asked = model.backend.shape, model.config.max_model_len
    return Demand(
        model.checkpoint.name,
        [shape, model.draft.shape] if model.draft else [shape],
        min(asked, shape.max_context) if asked else shape.default_context,
        is_exact=asked is not None,
        max_rows=model.max_rows,
    )


def assemble(model: OpenedModel, budget: MemoryBudget, context_len: int) -> Engine:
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

    sight = model.backend.sight if isinstance(model.backend, NativeBackend) else None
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
        + short_digest(checkpoint.identity, model.tokenizer.identity)
        + (f"-images-{shape.vision.identity}" if shape.vision else ""),
        generation_config=checkpoint.generation_config,
        generates=shape.generates,
        mask_id=_mask_id(model.tokenizer, shape),
        pooling=shape.pooler.card if shape.pooler else None,
        image_processor=sight.tower.processor if sight else None,
        why_no_images=_why_no_images(model.checkpoint, model.backend),
        adapters=tuple(adapter.card for adapter in model.adapters.configured),
        files=describe_files(checkpoint),
        weight_bytes=model.backend.weight_bytes,
        is_on_gpu=config.device != "cpu",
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


def _check_saving(models: list[OpenedModel]) -> None:
    """Names the models that a cache folder cannot serve. Raises LoadError if that is all."""
    if all(notes := list(map(_unsaved_note, models))):
        raise LoadError("; ".join(notes))
    for model in models:
        warn_if_unsaved(model)


def warn_if_unsaved(model: OpenedModel) -> None:
    if note := _unsaved_note(model):
        logger.warning("%s", plain(note))


def _unsaved_note(model: OpenedModel) -> str:
    if model.config.kv_cache_dir and (reason := _why_unsaved(model.backend)):
        return f"{setting('kv_cache_dir')} does nothing for {model.checkpoint.name}: {reason}"
    return ""


def _disk_cache(model: OpenedModel) -> DiskCache | None:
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

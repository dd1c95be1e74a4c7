"""From a configuration to a running engine."""

import logging
from dataclasses import dataclass

from truetoken import __version__
from truetoken.backends.selection import open_backend, open_draft, open_tokenizer
from truetoken.batch import BLOCK_SIZE, Backend
from truetoken.checkpoints.checkpoint import Checkpoint, open_checkpoint
from truetoken.checkpoints.files import short_digest
from truetoken.config import EngineConfig
from truetoken.engine.cache.block_table import blocks_for
from truetoken.engine.cache.blocks import BlockPool
from truetoken.engine.engine import Engine
from truetoken.engine.runner import Runner
from truetoken.engine.speculation.draft_model import DraftModel
from truetoken.engine.speculation.speculator import Speculator
from truetoken.errors import LoadError, setting
from truetoken.kernels._native import Kernels
from truetoken.kernels.selection import open_kernels
from truetoken.machine import usable_cores
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import ModelCard

logger = logging.getLogger(__name__)

_CACHE_SHARE = 0.25  # of the free memory
_MAX_CACHE_SHARE = 0.8  # where one full context needs more
_MAX_BLOCKS = 1 << 24


@dataclass(frozen=True)
class LoadedModel:
    card: ModelCard
    tokenizer: Tokenizer
    generator: Runner

    def close(self) -> None:
        self.generator.close()


def load(config: EngineConfig, *, memory_share: float = 1.0) -> LoadedModel:
    """Raises LoadError. The default cache is sized as if only this share of memory were free."""
    engine = load_engine(config, memory_share=memory_share)
    runner = Runner(engine, max_queued_seqs=config.max_queued_seqs)
    return LoadedModel(engine.card, engine.tokenizer, runner)


def load_engine(config: EngineConfig, *, memory_share: float = 1.0) -> Engine:
    try:
        return _assemble(config, memory_share)
    except MemoryError:
        raise LoadError(f"too little memory for {config.model} and its cache") from None


def _assemble(config: EngineConfig, memory_share: float) -> Engine:
    checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
    kernels = open_kernels(config.threads or usable_cores(), config.arithmetic)
    tokenizer = open_tokenizer(checkpoint, config)
    backend = open_backend(checkpoint, kernels, config)
    draft = open_draft(config, kernels, backend, tokenizer)

    block_bytes = backend.shape.block_bytes + (draft.shape.block_bytes if draft else 0)
    num_blocks, context_len = _size_cache(backend, block_bytes, config, memory_share)
    budget = config.max_num_batched_tokens or _default_budget(config, kernels)
    # An encoder takes its input whole.
    is_encoder_decoder = backend.shape.decoder_start_id is not None
    max_rows = budget + context_len if is_encoder_decoder else budget
    backend.allocate((num_blocks, 0, 0), max_rows=max_rows)

    speculator, step_cost = None, backend.shape.step_cost
    # Where rows change one another's bits, draft tokens would change replies.
    if config.speculation and backend.shape.batch_invariant and step_cost:
        draft_model = None
        if draft and draft.shape.step_cost:
            draft.allocate((num_blocks, 0, 0), max_rows=budget)
            cost = draft.shape.step_cost.weight_bytes / step_cost.weight_bytes
            pool, vocab_size = BlockPool(num_blocks), backend.shape.vocab_size
            draft_model = DraftModel(draft, pool, max_rows=budget, cost=cost, vocab_size=vocab_size)
        speculator = Speculator(step_cost, draft_model)

    card = ModelCard(
        name=checkpoint.name,
        vocab_size=backend.shape.vocab_size,
        context_len=context_len,
        eos_ids=_eos_ids(checkpoint, tokenizer, backend.shape.vocab_size),
        is_encoder_decoder=is_encoder_decoder,
        fingerprint=f"truetoken-{__version__}-{backend.fingerprint}-"
        + short_digest(checkpoint.identity, tokenizer.identity),
        generation_config=checkpoint.generation_config,
    )
    return Engine(
        backend,
        tokenizer,
        card,
        num_blocks=num_blocks,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=budget,
        speculator=speculator,
    )


def _default_budget(config: EngineConfig, kernels: Kernels) -> int:
    """Enough rows to keep the cores busy, and few enough that running replies barely pause."""
    rows = 2048 if config.device != "cpu" else min(2048, max(288, 48 * kernels.num_threads))
    return max(rows, 2 * config.max_num_seqs)


def _size_cache(
    backend: Backend, block_bytes: int, config: EngineConfig, memory_share: float
) -> tuple[int, int]:
    """The number of blocks and the context. One sequence of any allowed length always fits."""
    shape = backend.shape
    context_len = config.max_model_len or shape.default_context
    if context_len > shape.max_context:
        raise LoadError(
            f"{setting('max_model_len')} is {context_len}, "
            f"but the model's limit is {shape.max_context}"
        )
    # An encoder's input and the decoder's tokens each end in a block of their own.
    spare = 2 if shape.decoder_start_id is not None else 0
    needed = (blocks_for(context_len) + spare) * block_bytes
    free = backend.free_memory()
    memory = config.kv_cache_memory
    if memory is None:
        ours = free * memory_share
        wanted = ours * _CACHE_SHARE
        if config.max_cache_tokens is not None:
            wanted = min(wanted, blocks_for(config.max_cache_tokens) * block_bytes)
        memory = int(min(max(wanted, needed), ours * _MAX_CACHE_SHARE))
    elif memory > free:
        raise LoadError(
            f"too little memory: {setting('kv_cache_memory')} asks for {memory >> 20:,} MiB, "
            f"and {free >> 20:,} MiB are available"
        )
    num_blocks = min(memory // block_bytes, _MAX_BLOCKS)
    fitting = (num_blocks - spare) * BLOCK_SIZE
    if fitting < context_len:
        if config.max_model_len or fitting <= 0:
            raise LoadError(
                f"too little memory for the cache: a context of {context_len} tokens needs "
                f"{-(-needed >> 20):,} MiB, and it has {memory >> 20:,} MiB; "
                f"see {setting('max_model_len')} and {setting('kv_cache_memory')}"
            )
        logger.warning("The context is cut from %d tokens to the %d that fit", context_len, fitting)
        context_len = fitting
    logger.info(
        "Context: %d tokens. Cache: up to %d tokens in %d MiB, committed as it is used",
        context_len,
        num_blocks * BLOCK_SIZE,
        num_blocks * block_bytes >> 20,
    )
    return num_blocks, context_len


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    named = checkpoint.generation_config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_id]
    return frozenset(id_ for id_ in ids if type(id_) is int and 0 <= id_ < vocab_size)

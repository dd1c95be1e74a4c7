"""How large the cache is, and how long a context fits it."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from truetoken.batch import BLOCK_SIZE, ModelShape, blocks_for
from truetoken.config import EngineConfig
from truetoken.engine.cache.pages import MAX_PAGES, MemoryBudget
from truetoken.errors import LoadError, setting
from truetoken.machine import address_room, available_text, size_text

logger = logging.getLogger(__name__)

_CACHE_SHARE = 0.25  # of the free memory
_MAX_CACHE_SHARE = 0.8  # where full contexts need more
_MIN_STATES = 16  # in a cache that `max_cache_tokens` bounds, so that there is room for snapshots


class Demand(NamedTuple):
    """What one served model asks of the cache."""

    name: str
    shapes: Sequence[ModelShape]  # its own, and its draft model's
    context_len: int
    is_exact: bool  # the operator chose the context, so it may not be cut
    max_rows: int

    def context_within(self, cap: int) -> int:
        return self.context_len if self.is_exact else min(self.context_len, cap)


def sequence_bytes(shape: ModelShape, context_len: int, max_rows: int) -> int:
    """The most bytes of cache that one sequence can need."""
    num_blocks = blocks_for(context_len)
    num_window_blocks = min(
        num_blocks, blocks_for(shape.window + max(max_rows, shape.joined_rows)) + 1
    )
    if shape.decoder_start_id is not None:
        num_blocks += 2  # the encoder's input and the decoder's tokens each end in their own block
    windows = num_window_blocks * shape.window_block_bytes
    return num_blocks * shape.block_bytes + windows + shape.state_bytes


def size_cache(
    demands: Sequence[Demand], config: EngineConfig, free: int, share: float
) -> tuple[MemoryBudget, list[int]]:
    """One budget, and each model's context. A sequence of each, of any allowed length, fits.

    `share` is the part of the free memory on which the default size is based.
    """
    shapes = [shape for demand in demands for shape in demand.shapes]
    if (room := address_room()) is not None:
        # Each store of each model maps the whole budget, though together they touch it only once.
        free = min(free, room // sum(bool(size) for shape in shapes for size in shape.page_bytes))
    longest = max(demand.context_len for demand in demands)
    memory = idle_limit = config.kv_cache_memory
    if memory is None:
        wanted = idle_limit = int(free * share * _CACHE_SHARE)
        if (tokens := config.max_cache_tokens) is not None:
            bounded = (
                blocks_for(tokens) * (shape.block_bytes + shape.window_block_bytes)
                + _MIN_STATES * shape.state_bytes
                for shape in shapes
            )
            wanted = idle_limit = min(wanted, sum(bounded))
        memory = min(max(wanted, _needed(demands, longest)), int(free * share * _MAX_CACHE_SHARE))
    elif memory > free:
        raise LoadError(
            f"too little memory: {setting('kv_cache_memory')} asks for {size_text(memory)}, "
            f"and {available_text(free, on_gpu=config.device != 'cpu')}"
        )
    memory = min(memory, MAX_PAGES * min(size for s in shapes for size in s.page_bytes if size))
    budget = MemoryBudget(
        memory, min(memory, idle_limit or 0), is_soft=config.max_cache_tokens is None
    )
    return budget, fit_contexts(demands, memory, setting("kv_cache_memory"))


def fit_contexts(demands: Sequence[Demand], memory: int, its_setting: str) -> list[int]:
    """The contexts with which a sequence of each model fits. The longest are cut first."""
    longest = max(demand.context_len for demand in demands)
    caps = range(BLOCK_SIZE, longest + BLOCK_SIZE, BLOCK_SIZE)
    cap = bisect_right(caps, memory, key=partial(_needed, demands)) * BLOCK_SIZE
    if not cap:
        raise LoadError(
            f"too little memory for the cache: a context of {longest} tokens needs "
            f"{size_text(_needed(demands, longest))}, and it has {size_text(memory)}; "
            f"see {setting('max_model_len')} and {its_setting}"
        )
    for demand in demands:
        if (fitting := demand.context_within(cap)) < demand.context_len:
            message = "%s: the context is cut from %d tokens to the %d that fit"
            logger.warning(message, demand.name, demand.context_len, fitting)
    return [demand.context_within(cap) for demand in demands]


def _needed(demands: Sequence[Demand], cap: int) -> int:
    return sum(
        sequence_bytes(shape, demand.context_within(cap), demand.max_rows)
        for demand in demands
        for shape in demand.shapes
    )

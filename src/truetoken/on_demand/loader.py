"""Loads and unloads models within one budget for their weights and their caches.

A model takes its weights, its working memory and a cache for one full context. What is left is
cache for whichever model needs it.
"""

import ctypes
import functools
import gc
import platform
import time
from collections.abc import Callable
from typing import NamedTuple

from truetoken import loading
from truetoken.backends.forecast import weights_to_load
from truetoken.backends.native import NativeBackend
from truetoken.backends.selection import connect_gpu, native_gpu
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.config import EngineConfig
from truetoken.engine.cache.disk.opening import check_disk_settings
from truetoken.engine.cache.pages import MemoryBudget, PagePool
from truetoken.engine.cache.sizing import fit_contexts, sequence_bytes
from truetoken.engine.client import LocalEngineClient
from truetoken.engine.images import KEPT_VECTOR_BYTES
from truetoken.engine.thread import EngineThread
from truetoken.errors import LoadError, setting
from truetoken.kernels.analysis import step_bytes
from truetoken.kernels.selection import open_kernels
from truetoken.machine import available_memory, available_text, save_address_space, size_text

_BUDGET_SHARE = 0.8  # of the free memory
_LEAST_BUDGET = 1 << 16  # a smaller one is a number without its unit
_CACHE_SHARE = 0.25  # of the budget: for a default context, and for prompts that nobody holds
_TOKEN_BYTES = 1000  # that a tokenizer and its tables take, for each token of the vocabulary
_POLL_S = 0.01


class BudgetedModel(NamedTuple):
    model: loading.LoadedModel
    num_bytes: int
    set_aside: int  # the part of them that is not in the shared cache
    pools: list[PagePool]


class BudgetedLoader:
    """Its methods block, and may be called from any thread. Loads must take turns."""

    def __init__(self, config: EngineConfig, budget_bytes: int | None) -> None:
        """`config` has the settings that all models share. Raises LoadError."""
        save_address_space()
        check_disk_settings(config)
        self._kernels_for = functools.cache(open_kernels)
        self._gpu_for = functools.cache(connect_gpu)
        free = self._free_memory(config)
        self.budget_bytes = budget_bytes or int(free * _BUDGET_SHARE)
        if self.budget_bytes < _LEAST_BUDGET:
            size = size_text(self.budget_bytes)
            raise LoadError(f"{setting('memory_budget')} is {size}; give a size such as 8GiB")
        if self.budget_bytes > free:
            raise LoadError(
                f"too little memory: {setting('memory_budget')} is {size_text(self.budget_bytes)}, "
                f"and {available_text(free, on_gpu=config.device != 'cpu')}"
            )
        self.context_bytes = int(self.budget_bytes * _CACHE_SHARE)
        self._budget = MemoryBudget(self.budget_bytes, self.context_bytes, is_soft=True)
        self._thread = EngineThread()

    def load(
        self, config: EngineConfig, context_len: int | None, make_room: Callable[[int], None]
    ) -> BudgetedModel:
        """`make_room` returns once other models leave so many bytes. Raises LoadError.

        `context_len` bounds the default context.
        """
        set_aside = 0

        def take(num_bytes: int) -> None:
            """Makes this model's part of the budget so large, and takes it from the cache."""
            nonlocal set_aside
            more, set_aside = num_bytes - set_aside, num_bytes
            self._thread.between_steps(lambda: self._budget.set_aside(more))

        def claim(num_bytes: int) -> None:
            make_room(num_bytes)
            take(num_bytes)
            while not self._thread.between_steps(self._budget.make_way):
                time.sleep(_POLL_S)

        others = [*self._budget.pools]
        try:
            with loading.explaining_shortage([config]):
                checkpoint = loading.find_checkpoint(config)
                claim(self._weights_before_loading(checkpoint, config))
                opened = loading.open_model(checkpoint, config, self._kernels_for, self._gpu_for)
                loading.warn_if_unsaved(opened)
                fixed = self._fixed_bytes(opened)
                context_len, reserve = self._context(opened, context_len, self.budget_bytes - fixed)
                claim(fixed + reserve)
                is_shared = opened.backend.shape.discards
                budget = self._budget if is_shared else MemoryBudget(reserve)
                engine = loading.assemble(opened, budget, context_len)
        except BaseException:
            self._forget(set_aside, [pool for pool in self._budget.pools if pool not in others])
            raise
        take(fixed if is_shared else fixed + reserve)  # its pools now hold the reserve
        most = config.max_queued_seqs
        client = LocalEngineClient(engine, max_queued_seqs=most, thread=self._thread)
        model = loading.LoadedModel(engine.card, engine.tokenizer, client, opened.adapters)
        pools = [pool for pool in self._budget.pools if pool not in others]
        return BudgetedModel(model, fixed + reserve, set_aside, pools)

    def unload(self, holder: list[BudgetedModel]) -> None:
        """Takes the model out of `holder`, which must be the last reference to it."""
        model, _, set_aside, pools = holder.pop()
        model.close()
        self._forget(0, pools)
        del model, pools
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which would keep the tokenizer's memory
            ctypes.CDLL(None).malloc_trim(0)
        self._forget(set_aside, [])

    def _forget(self, set_aside: int, pools: list[PagePool]) -> None:
        def change() -> None:
            for pool in pools:
                self._budget.remove(pool)
            self._budget.set_aside(-set_aside)

        self._thread.between_steps(change)

    def _free_memory(self, config: EngineConfig) -> int:
        if config.device == "cpu":
            return available_memory()
        with loading.explaining_shortage([config]):
            if gpu := native_gpu(config, self._gpu_for):
                return gpu.free_memory()
        raise LoadError(
            f"{setting('on_demand')} on a GPU needs {setting('backend', 'native')} and CUDA"
        )

    def _weights_before_loading(self, checkpoint: Checkpoint, config: EngineConfig) -> int:
        kernels = loading.kernels_of(config, self._kernels_for)
        num_bytes, is_mapped = weights_to_load(checkpoint, config, kernels)
        if is_mapped:
            return min(num_bytes, self.budget_bytes - self.context_bytes)
        self._require(checkpoint.name, num_bytes)
        return num_bytes

    def _fixed_bytes(self, model: loading.OpenedModel) -> int:
        """All that the model takes besides its cache."""
        essential = _TOKEN_BYTES * model.tokenizer.vocab_size
        experts = 0
        for backend in filter(None, (model.backend, model.draft)):
            if isinstance(backend, NativeBackend):
                essential += backend.essential_bytes + step_bytes(backend.program, model.max_rows)
                if backend.vision and not backend.program.device.is_gpu:
                    essential += backend.vision.weight_bytes + KEPT_VECTOR_BYTES
                experts += backend.weight_bytes - backend.essential_bytes
            else:
                essential += model.backend.weight_bytes
        self._require(model.checkpoint.name, essential)
        # Mapped experts get what the cache leaves, and the rest stay on the disk.
        return max(essential, min(essential + experts, self.budget_bytes - self.context_bytes))

    def _context(self, model: loading.OpenedModel, most: int | None, room: int) -> tuple[int, int]:
        """The model's context and its cache. They do not depend on what else is loaded."""
        loading.check_contexts([model])
        demand = loading.cache_demand(model)
        demand = demand._replace(context_len=demand.context_within(most or demand.context_len))
        (context_len,) = fit_contexts([demand], room, setting("memory_budget"))
        sizes = (sequence_bytes(shape, context_len, model.max_rows) for shape in demand.shapes)
        return context_len, sum(sizes)

    def _require(self, name: str, num_bytes: int) -> None:
        if num_bytes >= self.budget_bytes:
            raise LoadError(
                f"{name} needs about {size_text(num_bytes)}, and {setting('memory_budget')} is "
                f"{size_text(self.budget_bytes)}"
            )

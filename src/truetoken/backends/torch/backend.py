"""Runs a batch on a model of transformers. Its logits go through the native sampler."""

import logging
from collections.abc import Sequence

import torch
import transformers

from truetoken.backends.torch import devices, limits, probe
from truetoken.backends.torch.failures import guarded_load, report_step_failure
from truetoken.backends.torch.pretrained import load_model
from truetoken.backends.torch.sampling import read_on_device
from truetoken.batch import Batch, CacheStore, LogitsQuery, LogitsResult, ModelShape
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import setting
from truetoken.kernels._native import Kernels
from truetoken.kernels.logits import read_logits

logger = logging.getLogger(__name__)

_LOGIT_ROWS = 64  # held at one time


class TorchBackend:
    name = "torch"

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, config: EngineConfig) -> None:
        """Loads the model, and probes for the fastest way to run it. Raises LoadError."""
        self._kernels = kernels
        self._use_threads()
        dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}[config.dtype]
        with guarded_load(f"transformers cannot load {checkpoint.name}"):
            self.device = devices.open_device(config.device)
            trusted = config.trust_remote_code
            model = load_model(checkpoint, self.device, dtype, trust_remote_code=trusted)
        self.weight_bytes: int = model.get_memory_footprint()  # type: ignore[no-untyped-call]
        logger.info("Trying which way of running the model gives its own numbers")
        with guarded_load(f"transformers cannot run {checkpoint.name}"), torch.inference_mode():
            default_context, max_context = limits.model_context_limits(model)
            choice = probe.choose_executor(model, dtype, max_context)
            self.shape = ModelShape(
                vocab_size=choice.vocab_size,
                max_context=max_context,
                default_context=default_context,
                hidden_size=choice.hidden_size,
                num_layers=choice.num_layers,
                block_bytes=choice.executor.measure_block(),
                decoder_start_id=limits.model_decoder_start_id(model, choice.vocab_size),
                paged=choice.executor.paged,
                discards=False,
            )
        self.network, self._executor = choice.network, choice.executor
        self.method = self._executor.description
        if choice.why_not_paged:
            self.method += f", and no shared prefixes ({choice.why_not_paged})"
        versions = f"torch{torch.__version__}-transformers{transformers.__version__}"
        self.fingerprint = f"{versions}-{self.device.type}-{config.dtype}"

    def free_memory(self) -> int:
        return devices.free_memory(self.device)

    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None:
        failure = f"cannot allocate the cache; see {setting('kv_cache_memory')}"
        with guarded_load(failure), torch.inference_mode():
            self._executor.allocate(num_pages[CacheStore.BLOCKS])

    def run(self, batch: Batch) -> list[LogitsResult]:
        self._use_threads()
        results: list[LogitsResult] = []
        with torch.inference_mode():
            hidden, lost = self._executor.run(batch)
            queries = [query for index, query in enumerate(batch.queries) if index not in lost]
            for first in range(0, len(queries), _LOGIT_ROWS):
                rows = slice(first, first + _LOGIT_ROWS)
                results += self._read(hidden[rows], queries[rows])
        for index in lost:
            results.insert(index, LogitsResult(0, None))
        return results

    def discard(self, store: CacheStore, pages: Sequence[int]) -> None:
        """Does nothing: the cache is one tensor for each layer, which cannot shrink."""

    def forget(self, sequence: int) -> None:
        self._executor.forget(sequence)

    def _read(self, hidden: torch.Tensor, queries: list[LogitsQuery]) -> list[LogitsResult]:
        """Answers the queries. On a failure, as for lack of memory, it tries half at a time."""
        try:
            if self.device.type != "cpu":
                return read_on_device(self._kernels, self.network.logits(hidden), queries)
            return read_logits(
                self._kernels, self.network.logits(hidden).contiguous().numpy(), queries
            )
        except Exception as error:
            if len(queries) == 1:
                return [LogitsResult(0, None, report_step_failure(error))]
        middle = len(queries) // 2
        return self._read(hidden[:middle], queries[:middle]) + self._read(
            hidden[middle:], queries[middle:]
        )

    def _use_threads(self) -> None:
        """Sets torch's thread count on the calling thread, which may not be the loading one."""
        if torch.get_num_threads() != self._kernels.num_threads:
            torch.set_num_threads(self._kernels.num_threads)

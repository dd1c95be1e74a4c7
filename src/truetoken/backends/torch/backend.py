"""Runs a batch on a model of transformers. Its logits go through the native sampler."""

from collections.abc import Sequence

import torch
import transformers

from truetoken.backends.torch import devices, limits, probe
from truetoken.backends.torch.failures import loading
from truetoken.backends.torch.pretrained import load_model
from truetoken.batch import Batch, LogitsResult, ModelShape, Store
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import setting
from truetoken.kernels._native import Kernels
from truetoken.kernels.logits import read_logits

_LOGIT_ROWS = 64  # held at one time


class TorchBackend:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, config: EngineConfig) -> None:
        """Raises LoadError."""
        self._kernels = kernels
        self._use_threads()
        dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}[config.dtype]
        with loading(f"transformers cannot load {checkpoint.name}"):
            self.device = devices.open_device(config.device)
            trusted = config.trust_remote_code
            model = load_model(checkpoint, self.device, dtype, trust_remote_code=trusted)
        with loading(f"transformers cannot run {checkpoint.name}"), torch.inference_mode():
            default_context, max_context = limits.context_limits(model)
            choice = probe.choose(model, dtype, max_context)
            self.shape = ModelShape(
                vocab_size=choice.vocab_size,
                max_context=max_context,
                default_context=default_context,
                block_bytes=choice.executor.measure_block(),
                decoder_start_id=limits.decoder_start_id(model),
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
        with loading(failure), torch.inference_mode():
            self._executor.allocate(num_pages[Store.BLOCKS])

    def run(self, batch: Batch) -> list[LogitsResult]:
        self._use_threads()
        results: list[LogitsResult] = []
        with torch.inference_mode():
            hidden, faults = self._executor.run(batch)
            sound = [query for index, query in enumerate(batch.queries) if index not in faults]
            for first in range(0, len(sound), _LOGIT_ROWS):
                rows = slice(first, first + _LOGIT_ROWS)
                logits = self.network.logits(hidden[rows]).contiguous().cpu().numpy()
                results += read_logits(self._kernels, logits, sound[rows])
        for index in sorted(faults):
            results.insert(index, LogitsResult(0, None, faults[index]))
        return results

    def discard(self, store: Store, pages: Sequence[int]) -> None:
        """The cache is one tensor for each layer, which cannot shrink."""

    def forget(self, sequence: int) -> None:
        self._executor.forget(sequence)

    def _use_threads(self) -> None:
        """The setting belongs to the calling thread, and the engine's is not the one that loads."""
        if torch.get_num_threads() != self._kernels.num_threads:
            torch.set_num_threads(self._kernels.num_threads)

"""The least time that this machine could take over a model's work."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from truetoken.backends.native import NativeBackend
from truetoken.batch import BLOCK_SIZE
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import UnsupportedModelError
from truetoken.kernels._native import Arithmetic, Kernels
from truetoken.kernels.analysis import row_work
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.selection import open_kernels
from truetoken.machine import available_memory, usable_cores

_MAX_PROBE_BYTES = 1 << 30
_RATES = ("bytes_per_s", "matmul_products_per_s", "attention_products_per_s")


@dataclass(frozen=True, kw_only=True)
class MachineLimits:
    kernels: str
    threads: int
    bytes_per_s: float = 0
    matmul_products_per_s: float = 0  # multiply-adds, in the model's own mix of instructions
    attention_products_per_s: float = 0
    weight_bytes: int  # that one token reads
    expert_bytes: int  # the part of those that the token chooses
    all_expert_bytes: int
    state_bytes: int  # of a sequence's recurrent layers
    products_per_token: int
    products_per_output: int
    # The cache of the layers that see every key, and then of those that see only a window.
    cache_bytes_per_token: int
    products_per_key: int
    window_bytes_per_token: int
    products_per_window_key: int
    window: int

    def reading_s(self, length: int, *, after: int = 0, scored: bool = False) -> float:
        """The least time to prefill `length` tokens that follow `after` cached ones."""
        products = self.products_per_token + scored * self.products_per_output
        contexts = range(after + 1, after + length + 1)
        attention = self.products_per_key * sum(contexts)
        attention += self.products_per_window_key * sum(min(n, self.window) for n in contexts)
        return (
            length * products / self.matmul_products_per_s
            + attention / self.attention_products_per_s
        )

    def decoding_s(self, steps: int, *, after: int, clients: int = 1) -> float:
        """The least time for `steps` decode steps, bound by memory or by arithmetic."""
        context = after + steps // 2
        cached = context * self.cache_bytes_per_token + self.state_bytes
        cached += min(context, self.window) * self.window_bytes_per_token
        memory_s = (self.step_weight_bytes(clients) + clients * cached) / self.bytes_per_s
        return steps * max(memory_s, clients * self.reading_s(1, after=context, scored=True))

    def step_weight_bytes(self, rows: int) -> float:
        """The bytes of weights that a step reads, if its rows choose experts evenly."""
        if not self.all_expert_bytes:
            return self.weight_bytes
        unchosen = (1 - self.expert_bytes / self.all_expert_bytes) ** rows
        return self.weight_bytes - self.expert_bytes + self.all_expert_bytes * (1 - unchosen)


def median_limits(samples: Sequence[MachineLimits]) -> MachineLimits:
    rates = {name: statistics.median(getattr(one, name) for one in samples) for name in _RATES}
    return replace(samples[0], **rates)


class Probe:
    """Times the machine at one model's kind of work. It keeps the counts, and not the weights."""

    def __init__(self, backend: NativeBackend, kernels: Kernels, arithmetic: Arithmetic) -> None:
        work, shape = row_work(backend.program), backend.shape
        self._kernels, self._attention_input = kernels, kernels.attention_input(arithmetic)
        self._products = work.products
        self.counts = MachineLimits(
            kernels=kernels.name,
            threads=kernels.num_threads,
            weight_bytes=work.weight_bytes,
            expert_bytes=work.expert_bytes,
            all_expert_bytes=work.all_expert_bytes,
            state_bytes=shape.state_bytes,
            products_per_token=work.products.total(),
            products_per_output=work.products_per_output,
            cache_bytes_per_token=shape.block_bytes // BLOCK_SIZE,
            products_per_key=work.products_per_key,
            window_bytes_per_token=shape.window_block_bytes // BLOCK_SIZE,
            products_per_window_key=work.products_per_window_key,
            window=shape.window,
        )

    def measure(self) -> MachineLimits:
        kinds = {*self._products, self._attention_input}
        peaks = {kind: self._kernels.measure_products(kind) for kind in kinds}
        token_s = sum(count / peaks[kind] for kind, count in self._products.items())
        # As large as the weights, so that the CPU's caches help the probe as they help a step.
        size = min(self.counts.weight_bytes, _MAX_PROBE_BYTES, available_memory() // 2)
        return replace(
            self.counts,
            bytes_per_s=self._kernels.measure_bandwidth(max(1 << 20, size)),
            matmul_products_per_s=self.counts.products_per_token / token_s,
            attention_products_per_s=peaks[self._attention_input],
        )


def open_probe(checkpoint: Checkpoint, config: EngineConfig) -> Probe | None:
    """A probe for the model. None for torch and encoder-decoders, whose work is not counted."""
    if config.backend == "torch" or config.device != "cpu":
        return None
    threads = config.threads or usable_cores()
    kernels = open_kernels(threads, config.arithmetic, packs_weights=config.weight_packing)
    try:
        backend = NativeBackend(checkpoint, CpuDevice(kernels), config)
    except UnsupportedModelError:
        return None
    if backend.shape.decoder_start_id is not None:
        return None
    return Probe(backend, kernels, Arithmetic[config.arithmetic])

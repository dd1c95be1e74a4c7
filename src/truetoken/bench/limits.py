"""The least time that this machine could take over a model's work."""

from dataclasses import dataclass

from truetoken.backends.native import NativeBackend
from truetoken.batch import BLOCK_SIZE
from truetoken.checkpoints.checkpoint import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import UnsupportedModelError
from truetoken.kernels._native import Arithmetic
from truetoken.kernels.selection import open_kernels
from truetoken.machine import available_memory, usable_cores

_MAX_PROBE_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class MachineLimits:
    kernels: str
    threads: int
    bytes_per_s: float
    matmul_products_per_s: float  # multiply-adds in the chosen arithmetic
    attention_products_per_s: float
    weight_bytes: int
    cache_bytes_per_token: int
    products_per_token: int
    products_per_key: int
    products_per_output: int

    def reading_s(self, length: int, *, after: int = 0, scored: bool = False) -> float:
        """To read `length` tokens that follow `after` cached ones."""
        products = self.products_per_token + scored * self.products_per_output
        attention = self.products_per_key * (after + length / 2)
        return length * (
            products / self.matmul_products_per_s + attention / self.attention_products_per_s
        )

    def decoding_s(self, steps: int, *, after: int, clients: int = 1) -> float:
        """Each step must both read the weights and the cache, and do its arithmetic."""
        context = after + steps // 2
        memory_s = (
            self.weight_bytes + clients * context * self.cache_bytes_per_token
        ) / self.bytes_per_s
        return steps * max(memory_s, clients * self.reading_s(1, after=context, scored=True))


def measure_limits(config: EngineConfig) -> MachineLimits | None:
    """None for a model that is not a native decoder, whose work we do not count."""
    checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
    kernels = open_kernels(
        config.threads or usable_cores(), config.arithmetic, packs_weights=config.weight_packing
    )
    try:
        backend = NativeBackend(checkpoint, kernels, config.arithmetic)
    except UnsupportedModelError:
        return None
    if backend.shape.decoder_start_id is not None:
        return None
    program, shape = backend.program, backend.shape
    # As large as the weights, so that the CPU's caches help the probe as much as they help a step.
    probe_bytes = max(
        1 << 20, min(program.bytes_per_step, _MAX_PROBE_BYTES, available_memory() // 2)
    )
    matmul, attention = kernels.measure_products(Arithmetic[config.arithmetic])
    return MachineLimits(
        kernels=kernels.name,
        threads=kernels.num_threads,
        bytes_per_s=kernels.measure_bandwidth(probe_bytes),
        matmul_products_per_s=matmul,
        attention_products_per_s=attention,
        weight_bytes=program.bytes_per_step,
        cache_bytes_per_token=(shape.block_bytes + shape.window_block_bytes) // BLOCK_SIZE,
        products_per_token=program.products_per_token,
        products_per_key=program.products_per_key,
        products_per_output=program.products_per_output,
    )

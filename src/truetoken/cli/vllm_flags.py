"""Flags that people bring from `vllm serve`, and that have nothing to do here."""

import logging
from dataclasses import dataclass

from truetoken.errors import LoadError
from truetoken.settings import Topic, flag

logger = logging.getLogger(__name__)

_NO_EFFECT, _ALWAYS_ON, _ONLY_ONE = "No effect.", "Always on.", "Only 1; see --replicas."


@dataclass(frozen=True, kw_only=True)
class VllmFlags:
    tensor_parallel_size: int | None = flag(
        None, Topic.VLLM, _ONLY_ONE, "--tensor-parallel-size", "-tp", low=1
    )
    pipeline_parallel_size: int | None = flag(
        None, Topic.VLLM, _ONLY_ONE, "--pipeline-parallel-size", "-pp", low=1
    )
    data_parallel_size: int | None = flag(
        None, Topic.VLLM, _ONLY_ONE, "--data-parallel-size", "-dp", low=1
    )
    gpu_memory_utilization: float | None = flag(None, Topic.VLLM, _NO_EFFECT, low=0, high=1)
    enable_prefix_caching: bool | None = flag(None, Topic.VLLM, _ALWAYS_ON)
    enable_chunked_prefill: bool | None = flag(None, Topic.VLLM, _ALWAYS_ON)
    enable_auto_tool_choice: bool = flag(False, Topic.VLLM, _ALWAYS_ON)
    max_loras: int | None = flag(None, Topic.VLLM, _NO_EFFECT, low=1)
    max_cpu_loras: int | None = flag(None, Topic.VLLM, _NO_EFFECT, low=1)

    def check(self) -> None:
        """Refuses each flag that was given, with advice, or logs why it has no effect."""
        for kind, size in (
            ("tensor", self.tensor_parallel_size),
            ("pipeline", self.pipeline_parallel_size),
            ("data", self.data_parallel_size),
        ):
            if size is not None and size > 1:
                raise LoadError(
                    f"--{kind}-parallel-size {size}: a model runs whole on one device here; "
                    f"use --replicas {size} for that many copies, and --threads for a CPU's cores"
                )
            _note(f"--{kind}-parallel-size 1", size, "a model always runs on one device")
        if self.enable_prefix_caching is False:
            raise LoadError(
                "--no-enable-prefix-caching: the cache cannot be turned off; leave the flag out, "
                "and give requests that must not share a prefix different values of cache_salt"
            )
        if self.enable_chunked_prefill is False:
            raise LoadError(
                "--no-enable-chunked-prefill: prompts are always read in chunks; "
                "raise --max-num-batched-tokens for larger ones"
            )
        for name, value, reason in (
            (
                "--gpu-memory-utilization",
                self.gpu_memory_utilization,
                "--kv-cache-memory sizes the cache",
            ),
            ("--enable-prefix-caching", self.enable_prefix_caching, "prefixes are always cached"),
            ("--enable-chunked-prefill", self.enable_chunked_prefill, "prompts are read in chunks"),
            (
                "--enable-auto-tool-choice",
                self.enable_auto_tool_choice or None,
                "tools always work",
            ),
            ("--max-loras", self.max_loras, "a batch may have any number of adapters"),
            ("--max-cpu-loras", self.max_cpu_loras, "every adapter stays in memory"),
        ):
            _note(name, value, reason)


def _note(name: str, value: object, reason: str) -> None:
    if value is not None:
        logger.info("%s changes nothing here: %s", name, reason)

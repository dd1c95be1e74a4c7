"""How a model is loaded and run. The command line and the library both fill this in."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None leaves the choice to the loader."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    quantization: Literal["int8"] | None = None
    backend: Literal["auto", "native", "torch"] = "auto"
    device: str = "cpu"
    trust_remote_code: bool = False
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    max_queued_seqs: int = 16384
    kv_cache_memory: int | None = None  # bytes
    max_cache_tokens: int | None = None  # bounds the default cache, though never below the context
    speculation: bool = True
    draft_model: str | None = None

    @property
    def arithmetic(self) -> Literal["float32", "bfloat16", "int8"]:
        return self.quantization or self.dtype

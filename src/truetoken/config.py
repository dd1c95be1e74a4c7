"""What an operator decides. The command line and the library both fill these in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How a model is loaded and run. None leaves the choice to the loader."""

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


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one call may bring or ask for."""

    max_body_bytes: int = 16 * 2**20
    max_json_depth: int = 128
    max_json_containers: int = 200_000  # arrays and objects, each far larger parsed than written
    max_prompts: int = 2048
    max_prompt_chars: int = 2_000_000  # of one prompt or chat, before any truncation
    max_choices: int = 128  # of one prompt
    max_sequences: int = 8192  # prompts times choices
    max_stop_strings: int = 256
    max_bad_words: int = 4096
    max_string_chars: int = 1024  # of a stop string, a bad word or a cache salt
    max_listed_token_ids: int = 1024  # in stop_token_ids or logprob_token_ids
    max_schema_chars: int = 2**20  # of a grammar, or of all the schemas of a call
    max_logprobs: int | None = 20  # alternatives for each token; None allows the whole vocabulary
    max_reply_entries: int = 8_000_000  # tokens and their alternatives, if every choice runs on


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    served_model_names: tuple[str, ...] = ()  # empty: the model's own name
    chat_template: str | None = None  # Jinja source, in place of the checkpoint's
    trust_special_tokens: bool = False
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    limits: Limits = Limits()

"""What an operator decides. The command line and the library both fill these in."""

import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field
from datetime import date
from typing import Any, Literal, get_args, get_origin

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

LoraDtype = Literal["auto", "float32", "float16", "bfloat16"]

# How matmuls are done: in a dtype, or with weights quantised to 8 bits at load and inputs of 16
# bits or of 8.
Arithmetic = Literal["float32", "bfloat16", "int8", "w8a16", "w8a8"]

_SIZE_TEXT = r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?b|i)?|b)?"


def parse_size(text: str) -> int:
    """As in vLLM, `4k` is 4,000 and `4K` is 4,096. `4kB` and `4KiB` say which they mean."""
    match = re.fullmatch(_SIZE_TEXT, text, re.IGNORECASE | re.ASCII)
    if match is None:
        raise ValueError(f"{text!r} is not a number or a size such as 4GiB")
    digits, prefix, unit = match.groups("")
    is_binary = "i" in unit.lower() if unit else prefix.isupper()
    power = " kmgt".index(prefix.lower())
    size = int(float(digits) * (1024 if is_binary else 1000) ** power)
    if size < 1:
        raise ValueError("it must be at least 1")
    return size


def _setting(default: object, help: str | None, *, is_size: bool = False, **synonyms: str) -> Any:
    """With `help`, it is a flag too. Its check follows from its type: an int is at least 1."""
    return field(default=default, metadata={"help": help, "is_size": is_size, "synonyms": synonyms})


def setting_type(declared: Field[Any]) -> Any:
    """Its type without None or, for a Literal, the tuple of its words."""
    kind = declared.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    return get_args(kind) if get_origin(kind) is Literal else kind


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How a model is loaded and run. None leaves the choice to the loader."""

    model: str = _setting(
        DEFAULT_MODEL, "A Hugging Face name, a folder, a GGUF file or REPO:Q4_K_M."
    )
    revision: str | None = _setting(None, "A branch, tag or commit of the model.")
    tokenizer: str | None = _setting(None, "A model or folder whose tokenizer to use instead.")
    download_dir: str | None = _setting(None, "Keep downloads here, not in Hugging Face's cache.")
    dtype: Literal["float32", "bfloat16", "int8"] = _setting(
        "float32", "The arithmetic; auto is float32.", auto="float32"
    )
    quantization: Literal["int8"] | None = _setting(None, "Quantize weights at load.")
    weight_packing: bool = _setting(True, "Do not pack bfloat16 weights into 12 bits.")
    backend: Literal["auto", "native", "torch"] = _setting("auto", "What runs the model.")
    device: str = _setting("cpu", "cpu, or a torch device such as cuda.")
    trust_remote_code: bool = _setting(False, "Let a checkpoint run its own Python code.")
    threads: int | None = _setting(None, "By default, one for each usable core.")
    max_model_len: int | None = _setting(
        None, "The context in tokens; by default the model's.", is_size=True
    )
    max_num_seqs: int = _setting(128, "The most sequences that run at once.")
    max_num_batched_tokens: int | None = _setting(None, "The most in one step.", is_size=True)
    max_queued_seqs: int = _setting(16384, "The most sequences admitted; more get a 429.")
    kv_cache_memory: int | None = _setting(
        None, "Bytes, or a size such as 4GiB; by default a share of what is free.", is_size=True
    )
    # Bounds the default cache, though never below the context.
    max_cache_tokens: int | None = _setting(None, None)
    speculation: bool = _setting(True, "Do not draft tokens.")  # the help of --no-speculation
    draft_model: str | None = _setting(None, "A small model that drafts tokens.")
    # cli/lora_flags.py has the flags of these three. An adapter is a name and a path.
    lora_modules: tuple[tuple[str, str], ...] = _setting((), None)
    max_lora_rank: int | None = _setting(None, None)
    lora_dtype: LoraDtype = _setting("auto", None)  # noqa: RUF009 (it is a Literal)

    @property
    def arithmetic(self) -> Arithmetic:
        if self.quantization:
            return "w8a8" if self.dtype == "int8" else "w8a16"
        return self.dtype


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
    max_reply_entries: int = 8_000_000  # tokens and their alternatives, as they are produced


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    served_model_names: tuple[str, ...] = ()  # empty: the model's own name
    chat_template: str | None = None  # Jinja source, in place of the checkpoint's
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template_date: date | None = None  # what a template prints as today
    tool_call_parser: str | None = None  # left out, the chat template decides
    reasoning_parser: str | None = None
    trust_special_tokens: bool = False
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] | None = None  # in place of the checkpoint's
    auto_truncate: bool = False  # cuts a text to embed or classify that is too long
    seed: int | None = None  # of the seeds that unseeded requests get
    limits: Limits = Limits()

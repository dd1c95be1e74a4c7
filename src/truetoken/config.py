"""What an operator decides. The command line and the library both fill these in."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal, NamedTuple

from truetoken.errors import LoadError
from truetoken.ollama_options import OWN_NAMES
from truetoken.settings import SIZE, Topic, flag, parse_duration, parse_json_setting, read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMPARE_WINDOW, MAX_DIFFERENCES = 2048, 1000  # the default window of `compare`, and its limit
# The share of its bias that a default prompt of `classify` loses. All of it would overshoot where
# one label, such as "neutral", truly fits an empty text.
DEFAULT_CALIBRATION = 0.5
DEFAULT_DISK_GIB = 20
MODEL_HELP = "A Hugging Face name, a folder, a GGUF file or REPO:Q4_K_M."
MODEL_FLAGS = ("--model", "-m")

LoraDtype = Literal["auto", "float32", "float16", "bfloat16"]

# How matmuls are done: in a dtype, or with weights quantised to 8 bits at load and inputs of 16
# bits or of 8.
Arithmetic = Literal["float32", "bfloat16", "int8", "w8a16", "w8a8"]

_STAYS_FLOAT32 = (
    "16-bit weights stay 16-bit, and the arithmetic is float32; --dtype bfloat16 is faster"
)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How a model is loaded and run. None leaves the choice to the loader."""

    model: str = flag(DEFAULT_MODEL, Topic.MODEL, MODEL_HELP, *MODEL_FLAGS, is_positional=True)
    revision: str | None = flag(None, Topic.MODEL, "A branch, tag or commit of the model.")
    tokenizer: str | None = flag(None, Topic.MODEL, "A model or folder whose tokenizer to use.")
    mmproj: str | None = flag(
        None, Topic.MODEL, "A GGUF model's vision tower, if it is not found.", metavar="FILE"
    )
    download_dir: str | None = flag(
        None, Topic.MODEL, "Keep downloads here, not in Hugging Face's cache.", metavar="DIR"
    )
    trust_remote_code: bool = flag(False, Topic.MODEL, "Let a checkpoint run its own Python code.")
    mm_processor_kwargs: Mapping[str, Any] = flag(
        dict,
        Topic.MODEL,
        'Settings for the image processor, such as {"do_image_splitting": false} or max_pixels.',
        parse=parse_json_setting,
        metavar="JSON",
    )
    dtype: Literal["float32", "bfloat16", "int8"] = flag(
        "float32",
        Topic.ENGINE,
        "The arithmetic; auto and half are float32.",
        synonyms=dict.fromkeys(("auto", "float", "half", "float16"), "float32"),
        remarks=dict.fromkeys(("half", "float16"), _STAYS_FLOAT32),
    )
    quantization: Literal["int8"] | None = flag(
        None, Topic.ENGINE, "Quantize weights at load.", "--quantization", "-q"
    )
    weight_packing: bool = flag(True, Topic.ENGINE, "Do not pack bfloat16 weights into 12 bits.")
    backend: Literal["auto", "native", "torch"] = flag("auto", Topic.ENGINE, "What runs the model.")
    device: str = flag(
        "cpu",
        Topic.ENGINE,
        "cpu, cuda, cuda:N or mps. A GPU runs on torch, unless --backend is native.",
    )
    enforce_eager: bool | None = flag(None, Topic.ENGINE, "Never capture a CUDA graph.")
    threads: int | None = flag(None, Topic.ENGINE, "By default, one for each usable core.", low=1)
    max_model_len: int | None = flag(
        None,
        Topic.ENGINE,
        "The context in tokens. By default auto: the model's, or as much of it as fits.",
        synonyms={"auto": None, "-1": None},
        **SIZE,
    )
    max_num_seqs: int = flag(128, Topic.ENGINE, "The most sequences that run at once.", low=1)
    max_num_batched_tokens: int | None = flag(
        None,
        Topic.ENGINE,
        "The most tokens in one step. Fewer make running replies smoother, and long "
        "prompts slower. By default 288 to 2048, by the number of threads, and 2048 on a GPU.",
        **SIZE,
    )
    max_queued_seqs: int = flag(
        16384, Topic.ENGINE, "The most sequences admitted; more get a 429.", low=1
    )
    kv_cache_memory: int | None = flag(
        None,
        Topic.ENGINE,
        "The cache of all the models, such as 4GiB; by default a share of what is free.",
        *("--kv-cache-memory", "--kv-cache-memory-bytes"),
        **SIZE,
    )
    kv_cache_dir: str | None = flag(
        None,
        Topic.ENGINE,
        "Also keep the prefix cache in this folder, so that it outlasts a restart.",
        metavar="DIR",
    )
    kv_cache_disk: int | None = flag(
        None, Topic.ENGINE, f"The most that folder holds; by default {DEFAULT_DISK_GIB}GiB.", **SIZE
    )
    max_cache_tokens: int | None = None  # bounds the default cache, though never below the context
    speculation: bool = flag(True, Topic.ENGINE, "Do not draft tokens.")
    draft_model: str | None = flag(
        None, Topic.ENGINE, "A small model that drafts tokens.", metavar="MODEL"
    )
    lora_modules: tuple[tuple[str, str], ...] = ()  # each adapter's name and path
    max_lora_rank: int | None = flag(None, Topic.ADAPTERS, "Refuse a higher rank.", low=1)
    lora_dtype: LoraDtype = flag(
        "auto",
        Topic.ADAPTERS,
        "float16 and bfloat16 round the weights of adapters beside the model, which "
        "changes their numbers; auto keeps them.",
    )

    @property
    def arithmetic(self) -> Arithmetic:
        if self.quantization:
            return "w8a8" if self.dtype == "int8" else "w8a16"
        return self.dtype


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Where the engines run. By default there is one, in this process."""

    replicas: int | None = flag(None, Topic.ENGINE, "Run this many engines on Ray.", low=1)
    ray_address: str | None = flag(None, Topic.ENGINE, "The Ray cluster for the replicas.")

    @property
    def has_replicas(self) -> bool:
        return (self.replicas, self.ray_address) != (None, None)


@dataclass(frozen=True, kw_only=True)
class OnDemandConfig:
    """Whether a server loads models as requests name them, and how many may stay."""

    on_demand: bool = flag(
        False, Topic.ON_DEMAND, "List every local model, and load each when a request names it."
    )
    models_dir: Path | None = flag(
        None, Topic.ON_DEMAND, "A folder of GGUF files and checkpoints to list too.", metavar="DIR"
    )
    max_loaded_models: int | None = flag(
        None, Topic.ON_DEMAND, "By default, as many as fit the budget.", low=1
    )
    memory_budget: int | None = flag(
        None,
        Topic.ON_DEMAND,
        "For all the weights and caches; by default 80% of what is free at the start.",
        **SIZE,
    )
    keep_alive: float | None = flag(
        None,
        Topic.ON_DEMAND,
        "How long an idle model stays, such as 90s; by default 5m. -1 is until room is needed.",
        parse=parse_duration,
        metavar="TIME",
    )
    allow_downloads: bool = flag(
        False, Topic.ON_DEMAND, "Let any client download a model from the Hub by naming it."
    )


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one call may bring or ask for."""

    max_body_bytes: int = flag(
        16 * 2**20, Topic.LIMITS, "The largest request body.", "--max-body-size", **SIZE
    )
    max_json_depth: int = 128
    max_json_containers: int = 200_000  # arrays and objects, each far larger parsed than written
    max_prompts: int = flag(2048, Topic.LIMITS, "The most prompts in a request.", low=1)
    max_prompt_chars: int = flag(
        2_000_000, Topic.LIMITS, "The most in a prompt or a chat, before any truncation.", **SIZE
    )
    max_images: int = flag(64, Topic.LIMITS, "The most images in a chat.", low=0)
    max_image_bytes: int = flag(32 * 2**20, Topic.LIMITS, "The largest image file.", **SIZE)
    max_image_pixels: int = flag(64 * 2**20, Topic.LIMITS, "The most in an image.", **SIZE)
    max_choices: int = flag(128, Topic.LIMITS, "The largest n or best_of.", low=1)
    max_sequences: int = flag(
        8192, Topic.LIMITS, "The most prompts times choices.", "--max-request-seqs", low=1
    )
    max_stop_strings: int = 256
    max_bad_words: int = 4096
    max_string_chars: int = 1024  # of a stop string, a bad word or a cache salt
    max_listed_token_ids: int = 1024  # in stop_token_ids or logprob_token_ids
    max_schema_chars: int = 2**20  # of a grammar, or of all the schemas of a call
    max_logprobs: int | None = flag(
        20,
        Topic.LIMITS,
        "The most alternatives for a token; -1 allows the whole vocabulary.",
        synonyms={"-1": None},
        low=0,
    )
    max_reply_entries: int = flag(
        8_000_000, Topic.LIMITS, "The most tokens and alternatives in a reply.", **SIZE
    )


def _read_template(value: str) -> str:
    return value if "{{" in value or "{%" in value else read_text(value)


def _read_generation_config(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    path = path / "generation_config.json" if path.is_dir() else path
    try:
        return parse_json_setting(read_text(path))
    except ValueError as error:
        raise LoadError(f"{path}: {error}") from None


def _parse_defaults(text: str) -> dict[str, Any]:
    """A Modelfile's names are taken too."""
    if "num_ctx" in (given := parse_json_setting(text)):
        raise ValueError("num_ctx is no default for requests; set max-model-len")
    names = OWN_NAMES | {"system": "system_prompt"}
    return {names.get(name, name): value for name, value in given.items()}


_JSON: dict[str, Any] = {"parse": parse_json_setting, "metavar": "JSON"}


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    """How one model's calls are read and answered."""

    served_model_names: tuple[str, ...] = flag(
        (),
        Topic.MODEL,
        "Names for the API, in place of the model's own; replies carry the first.",
        "--served-model-name",
        metavar="NAME",
        takes_many=True,
    )
    chat_template: str | None = flag(
        None, Topic.CHAT, "A Jinja file, or the template itself.", parse=_read_template
    )
    default_chat_template_kwargs: Mapping[str, Any] = flag(
        dict, Topic.CHAT, 'Variables for the template: {"enable_thinking": false}', **_JSON
    )
    chat_template_date: date | None = flag(
        None,
        Topic.CHAT,
        "The day that a template prints as today.",
        parse=date.fromisoformat,
        metavar="YYYY-MM-DD",
    )
    tool_call_parser: str | None = flag(
        None, Topic.CHAT, "The format of tool calls; by default the template's.", metavar="NAME"
    )
    reasoning_parser: str | None = flag(
        None, Topic.CHAT, "The format of reasoning; by default the template's.", metavar="NAME"
    )
    trust_special_tokens: bool = flag(False, Topic.CHAT, "Read control tokens in messages as such.")
    override_generation_config: Mapping[str, Any] = flag(
        dict,
        Topic.REQUESTS,
        'Sampling defaults: {"temperature": 0.2}',
        parse=_parse_defaults,
        metavar="JSON",
    )
    generation_config: Mapping[str, Any] | None = flag(
        None,
        Topic.REQUESTS,
        "Whose sampling defaults: auto (the model's), vllm (none) or a folder's.",
        parse=_read_generation_config,
        synonyms={"auto": None, "vllm": {}},
        metavar="SOURCE",
    )
    auto_truncate: bool = flag(
        False, Topic.REQUESTS, "Cut a text that is too long to embed, rerank or classify."
    )
    seed: int | None = flag(
        None, Topic.REQUESTS, "Draws the seeds of requests that bring none, so that runs repeat."
    )
    limits: Limits = Limits()

    def settings_over(self, checkpoints: Mapping[str, Any]) -> dict[str, Any]:
        """The generation settings that hold, given the checkpoint's."""
        shipped = checkpoints if self.generation_config is None else self.generation_config
        return {**shipped, **self.override_generation_config}


class ModelConfigs(NamedTuple):
    engine: EngineConfig
    service: ServiceConfig

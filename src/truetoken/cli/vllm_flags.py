"""Flags that people bring from `vllm serve`: a file of flags, and those with nothing to do here."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_NO_EFFECT = "vLLM's; it changes nothing here."
_ONLY_ONE: dict[str, Any] = {"help": "vLLM's; only 1 is accepted.", "min": 1}


def _read_config(context: Context, path: Path | None) -> None:
    """Makes the file's values the defaults, so that the command line overrides them."""
    if path is None:
        return
    import yaml

    try:
        settings = yaml.safe_load(path.expanduser().read_bytes()) or {}
    except OSError as error:
        raise LoadError(f"--config: cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise LoadError(f"--config: {path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise LoadError(f"--config: {path} must map flags to values, as in `port: 8001`")
    options = [option for option in context.command.params if option.name != "config_file"]
    by_flag = {flag: option for option in options for flag in option.opts + option.secondary_opts}
    context.default_map = defaults = {}
    for key, value in settings.items():
        flag = "--" + str(key).replace("_", "-").removeprefix("--")
        if (option := by_flag.get(flag)) is None:
            raise LoadError(f"--config: {path} has {key!r}, and there is no flag {flag}")
        if value is None:
            continue
        if option.multiple:
            value = list(map(_as_typed, value if isinstance(value, list) else [value]))
        else:
            value = not value if flag in option.secondary_opts else _as_typed(value)
        defaults[str(option.name)] = value


def _as_typed(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def vllm_flags(
    config_file: Annotated[
        Path | None,
        Option("--config", help="A YAML file of flags.", callback=_read_config, is_eager=True),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None, Option("--tensor-parallel-size", "-tp", **_ONLY_ONE)
    ] = None,
    pipeline_parallel_size: Annotated[
        int | None, Option("--pipeline-parallel-size", "-pp", **_ONLY_ONE)
    ] = None,
    data_parallel_size: Annotated[
        int | None, Option("--data-parallel-size", "-dp", **_ONLY_ONE)
    ] = None,
    gpu_memory_utilization: Annotated[float | None, Option(help=_NO_EFFECT, min=0, max=1)] = None,
    enable_prefix_caching: Annotated[bool | None, Option(help="vLLM's; it is always on.")] = None,
    enable_chunked_prefill: Annotated[bool | None, Option(help="vLLM's; it is always on.")] = None,
    enable_auto_tool_choice: Annotated[
        bool | None, Option("--enable-auto-tool-choice", help="vLLM's; it is always on.")
    ] = None,
    enforce_eager: Annotated[bool | None, Option(help=_NO_EFFECT)] = None,
) -> None:
    """Each is refused with what to do, or accepted with a line that says why it has no effect."""
    for kind, size in (
        ("tensor", tensor_parallel_size),
        ("pipeline", pipeline_parallel_size),
        ("data", data_parallel_size),
    ):
        if size is not None and size > 1:
            raise LoadError(
                f"--{kind}-parallel-size {size}: a model runs whole on one device here; "
                f"use --replicas {size} for that many copies, and --threads for a CPU's cores"
            )
        _note(f"--{kind}-parallel-size 1", size, "a model always runs on one device")
    if enable_prefix_caching is False:
        raise LoadError(
            "--no-enable-prefix-caching: the cache cannot be turned off; leave the flag out, "
            "and give requests that must not share a prefix different values of cache_salt"
        )
    if enable_chunked_prefill is False:
        raise LoadError(
            "--no-enable-chunked-prefill: prompts are always read in chunks; "
            "raise --max-num-batched-tokens for larger ones"
        )
    _note("--gpu-memory-utilization", gpu_memory_utilization, "--kv-cache-memory sizes the cache")
    _note("--enable-prefix-caching", enable_prefix_caching, "prefixes are always cached")
    _note("--enable-chunked-prefill", enable_chunked_prefill, "prompts are always read in chunks")
    _note("--enable-auto-tool-choice", enable_auto_tool_choice or None, "tools always work")
    _note("--enforce-eager", enforce_eager, "no CUDA graph is ever captured")


def _note(flag: str, value: object, reason: str) -> None:
    if value is not None:
        logger.info("%s changes nothing here: %s", flag, reason)

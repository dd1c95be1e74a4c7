"""Which models `truetoken serve` loads, and which of its flags hold for each."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from truetoken.cli.flags import flags_of, parse_size
from truetoken.config import DEFAULT_MODEL, EngineConfig, ServiceConfig, setting_type
from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_DTYPES = setting_type(EngineConfig.__dataclass_fields__["dtype"])
_SIZE: dict[str, Any] = {"parser": parse_size, "metavar": "SIZE"}
# `model_flags` has these in the wider forms that vLLM takes.
_WIDER = ("model", "dtype", "max_model_len", "kv_cache_memory")

other_engine_flags = flags_of(without=_WIDER)


@dataclass(frozen=True)
class ModelFlags:
    models: list[str]
    engine_settings: dict[str, Any]
    service_settings: dict[str, Any]

    def configs(
        self, engine: EngineConfig, service: ServiceConfig
    ) -> tuple[list[EngineConfig], list[ServiceConfig]]:
        """One of each for every model. What describes one checkpoint holds for the first alone."""
        first, *others = self.models
        engine = replace(engine, model=first, **self.engine_settings)
        service = replace(service, **self.service_settings)
        names = self._names(service.served_model_names)
        shared_engine = replace(engine, revision=None, tokenizer=None, draft_model=None)
        shared_service = ServiceConfig(
            trust_special_tokens=service.trust_special_tokens,
            seed=service.seed,
            limits=service.limits,
        )
        engines = [engine, *(replace(shared_engine, model=model) for model in others)]
        services = [service, *(shared_service for _ in others)]
        named = zip(services, names, strict=True)
        return engines, [replace(one, served_model_names=own) for one, own in named]

    def _names(self, given: tuple[str, ...]) -> list[tuple[str, ...]]:
        if len(self.models) == 1:
            return [given]
        if len(given) not in (0, 1, len(self.models)):
            raise LoadError(
                f"--served-model-name has {len(given)} different names for {len(self.models)} "
                "models; give one for each, in order, or one for the first alone"
            )
        return [given[position : position + 1] for position in range(len(self.models))]


def _parse_dtype(text: str) -> str:
    if text in ("half", "float16"):
        logger.info(
            "--dtype %s changes nothing here: 16-bit weights stay 16-bit, and the arithmetic is "
            "float32; --dtype bfloat16 is faster",
            text,
        )
    elif text not in ("auto", "float", *_DTYPES):
        raise BadParameter(f"{text!r} is not one of auto, {', '.join(_DTYPES)}")
    return text if text in _DTYPES else "float32"


def _parse_context(text: str) -> int | None:
    """Our default is vLLM's `auto`: the model's context, or as much of it as fits."""
    return None if text in ("auto", "-1") else parse_size(text)


def model_flags(
    models: Annotated[
        list[str] | None,
        Argument(help=f"Hub names, folders or GGUF files. By default {DEFAULT_MODEL}."),
    ] = None,
    model: Annotated[list[str] | None, Option(help="Another way to name a model.")] = None,
    dtype: Annotated[
        str,
        Option(
            help="The arithmetic; auto is float32.",
            parser=_parse_dtype,
            metavar=f"[auto|{'|'.join(_DTYPES)}]",
        ),
    ] = "auto",
    max_model_len: Annotated[
        int | None,
        Option(help="The longest context in tokens, or auto.", parser=_parse_context, metavar="N"),
    ] = None,
    kv_cache_memory: Annotated[
        int | None,
        Option(
            "--kv-cache-memory",
            "--kv-cache-memory-bytes",
            help="For all the models, such as 4GiB; by default a share of what is free.",
            **_SIZE,
        ),
    ] = None,
    generation_config: Annotated[
        str, Option(help="Whose sampling defaults: auto (the model's), vllm (none) or a folder's.")
    ] = "auto",
    seed: Annotated[int | None, Option(help="Seeds the requests that bring no seed.")] = None,
) -> ModelFlags:
    if models and model:
        logger.warning("--model %s is overridden by %s", " ".join(model), " ".join(models))
    chosen = models or model or [DEFAULT_MODEL]
    if repeated := [name for name in chosen if chosen.count(name) > 1]:
        raise LoadError(f"the model {repeated[0]} is named twice")
    return ModelFlags(
        chosen,
        {"dtype": dtype, "max_model_len": max_model_len, "kv_cache_memory": kv_cache_memory},
        {"generation_config": _read_generation_config(generation_config), "seed": seed},
    )


def _read_generation_config(source: str) -> dict[str, Any] | None:
    if source in ("auto", "vllm"):
        return None if source == "auto" else {}
    path = Path(source).expanduser()
    path = path / "generation_config.json" if path.is_dir() else path
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"--generation-config: cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise LoadError(f"--generation-config: {path} does not hold a JSON object")
    return settings

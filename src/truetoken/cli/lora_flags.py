"""vLLM's flags for LoRA adapters."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, get_args

from typer import BadParameter, Option

from truetoken.config import EngineConfig, LoraDtype, ServiceConfig
from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_NO_LIMIT: dict[str, Any] = {"help": "vLLM's; there is no such limit here.", "min": 1}


UpdatingOption = Annotated[
    bool,
    Option(
        "--allow-runtime-lora-updating",
        envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        help="Let any client load adapters from this machine or the Hub, and unload them.",
    ),
]


class _Module(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None


@dataclass(frozen=True)
class LoraFlags:
    enabled: bool
    modules: list[_Module]
    settings: dict[str, Any]

    def check_updating(self, is_asked: bool, *, has_replicas: bool) -> bool:
        """Whether clients may load adapters."""
        if is_asked and not self.enabled:
            logger.warning("--allow-runtime-lora-updating has no effect without --enable-lora")
        elif is_asked and has_replicas:
            raise LoadError(
                "--allow-runtime-lora-updating does not work with --replicas; "
                "name the adapters in --lora-modules"
            )
        return is_asked and self.enabled

    def added_to(
        self, engines: Sequence[EngineConfig], services: Sequence[ServiceConfig]
    ) -> list[EngineConfig]:
        """Each adapter goes to the model that its base_model_name names, or else to the first."""
        names = [(e.model, *s.served_model_names) for e, s in zip(engines, services, strict=True)]
        modules: list[list[tuple[str, str]]] = [[] for _ in engines]
        for name, path, base in self.modules:
            position = next((at for at, own in enumerate(names) if base in own), None)
            if position is None and base is not None:
                if len(engines) > 1:
                    raise LoadError(f"--lora-modules: no served model has the name {base!r}")
                logger.info("The adapter %s names %s, and runs on %s", name, base, names[0][0])
            modules[position or 0].append((name, path))
        return [
            replace(engine, lora_modules=tuple(own), **self.settings)
            for engine, own in zip(engines, modules, strict=True)
        ]


def lora_flags(
    enable_lora: Annotated[
        bool, Option("--enable-lora", help="Serve LoRA adapters beside the model.")
    ] = False,
    lora_modules: Annotated[
        list[str] | None,
        Option(help="One or more adapters; a request's model chooses one.", metavar="NAME=PATH"),
    ] = None,
    max_lora_rank: Annotated[
        int | None, Option(help="Refuse adapters of a higher rank.", min=1)
    ] = None,
    lora_dtype: Annotated[
        str, Option(help="float16 and bfloat16 round adapters' weights; auto keeps their values.")
    ] = "auto",
    max_loras: Annotated[int | None, Option(**_NO_LIMIT)] = None,
    max_cpu_loras: Annotated[int | None, Option(**_NO_LIMIT)] = None,
) -> LoraFlags:
    if lora_dtype not in get_args(LoraDtype):
        choices = ", ".join(get_args(LoraDtype))
        raise BadParameter(f"{lora_dtype!r} is not one of {choices}", param_hint="--lora-dtype")
    if max_loras is not None:
        logger.info("--max-loras changes nothing here: a batch may have any number of adapters")
    if max_cpu_loras is not None:
        logger.info("--max-cpu-loras changes nothing here: every adapter stays in memory")
    modules = list(map(_parse_module, lora_modules or ()))
    names = [module.name for module in modules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LoadError(f"--lora-modules has the name {repeated[0]!r} twice")
    settings = {"max_lora_rank": max_lora_rank, "lora_dtype": lora_dtype}
    return LoraFlags(enable_lora or bool(modules), modules, settings)


def _parse_module(text: str) -> _Module:
    try:
        is_json = text.lstrip().startswith("{")
        module = _Module(**json.loads(text)) if is_json else _Module(*text.split("=", 1))
        if module.name and module.path and all(isinstance(v, str | None) for v in module):
            return module
    except (TypeError, ValueError, RecursionError):
        pass
    raise LoadError(
        f"--lora-modules: {text!r:.200} is neither NAME=PATH nor a JSON object "
        'with "name", "path" and perhaps "base_model_name"'
    )

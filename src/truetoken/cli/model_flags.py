"""Which models and adapters `serve` and `run-batch` load, and which flags hold for each."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from truetoken.cli.flags import Only, changed_flag
from truetoken.cli.own_settings import OwnSettings, parse_own_settings
from truetoken.cli.vllm_flags import VllmFlags
from truetoken.config import (
    DEFAULT_MODEL,
    MODEL_FLAGS,
    MODEL_HELP,
    EngineConfig,
    ModelConfigs,
    ServiceConfig,
)
from truetoken.errors import LoadError
from truetoken.settings import Topic, flag

logger = logging.getLogger(__name__)

SharedEngineConfig = Annotated[EngineConfig, Only(without=["model"])]


class LoraModule(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None


def _parse_module(text: str) -> LoraModule:
    try:
        is_json = text.lstrip().startswith("{")
        module = LoraModule(**json.loads(text)) if is_json else LoraModule(*text.split("=", 1))
        if module.name and module.path and all(isinstance(v, str | None) for v in module):
            return module
    except (TypeError, ValueError, RecursionError):
        pass
    raise LoadError(
        f"{text!r:.200} is neither NAME=PATH nor a JSON object "
        'with "name", "path" and perhaps "base_model_name"'
    )


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: tuple[str, ...] = flag(
        (),
        Topic.MODEL,
        f"{MODEL_HELP} [default: {DEFAULT_MODEL}]",
        *MODEL_FLAGS,
        is_positional=True,
    )
    models: tuple[OwnSettings, ...] = flag(
        (),
        Topic.MODEL,
        "More models by name, each with flags of its own. Easiest in a --config file.",
        parse=parse_own_settings,
        metavar="JSON",
    )
    enable_lora: bool = flag(False, Topic.ADAPTERS, "Serve LoRA adapters beside the model.")
    lora_modules: tuple[LoraModule, ...] = flag(
        (),
        Topic.ADAPTERS,
        "Adapters, of which a request's model chooses one. An item may also be JSON "
        "with name, path and base_model_name.",
        parse=_parse_module,
        metavar="NAME=PATH",
        takes_many=True,
    )
    vllm: VllmFlags = field(default_factory=VllmFlags)

    def configs(
        self, engine: EngineConfig, service: ServiceConfig, *, may_be_empty: bool = False
    ) -> list[ModelConfigs]:
        """Each model's configs. Settings that describe one checkpoint go to the first alone."""
        self.vllm.check()
        paths = self.model or (() if self.models or may_be_empty else (DEFAULT_MODEL,))
        if repeated := _repeated(paths):
            raise LoadError(f"the model {repeated} is named twice")
        shared = shared_configs(engine, service)
        if not paths and (stray := _differing(ModelConfigs(engine, service), shared)):
            raise LoadError(
                f"{stray} is for the first model on the command line, and there is none; give it "
                "to a model under `models` in the configuration file"
            )
        names = self._names(paths, tuple(dict.fromkeys(service.served_model_names)))
        configs = [
            ModelConfigs(
                replace(shared.engine if at else engine, model=path),
                replace(shared.service if at else service, served_model_names=own_names),
            )
            for at, (path, own_names) in enumerate(zip(paths, names, strict=True))
        ]
        configs += [own.over(shared) for own in self.models]
        served = [c.service.served_model_names or (c.engine.model,) for c in configs]
        if repeated := _repeated([name for own in served for name in own]):
            raise LoadError(f"two models have the name {repeated!r}; see --served-model-name")
        return [
            ModelConfigs(replace(own.engine, lora_modules=adapters), own.service)
            for own, adapters in zip(configs, self._adapters(configs), strict=True)
        ]

    def _names(self, paths: Sequence[str], given: tuple[str, ...]) -> list[tuple[str, ...]]:
        if len(paths) == 1:
            return [given]
        if len(given) not in (0, 1, len(paths)):
            raise LoadError(
                f"--served-model-name has {len(given)} different names for {len(paths)} "
                "models; give one for each, in order, or one for the first alone"
            )
        return [given[position : position + 1] for position in range(len(paths))]

    def _adapters(self, configs: list[ModelConfigs]) -> list[tuple[tuple[str, str], ...]]:
        """Each model's adapters: those whose base_model_name names it. The first gets the rest."""
        if repeated := _repeated([module.name for module in self.lora_modules]):
            raise LoadError(f"--lora-modules has the name {repeated!r} twice")
        names = [(engine.model, *service.served_model_names) for engine, service in configs]
        adapters: list[list[tuple[str, str]]] = [[] for _ in names]
        for name, path, base in self.lora_modules:
            position = next((at for at, own in enumerate(names) if base in own), None)
            if position is None and base is not None:
                if len(names) > 1:
                    raise LoadError(f"--lora-modules: no served model has the name {base!r}")
                logger.info("The adapter %s names %s, and runs on %s", name, base, names[0][0])
            adapters[position or 0].append((name, path))
        return list(map(tuple, adapters))


def shared_configs(engine: EngineConfig, service: ServiceConfig) -> ModelConfigs:
    """The settings that hold for every model, without those that describe one checkpoint."""
    return ModelConfigs(
        replace(engine, revision=None, tokenizer=None, mmproj=None, draft_model=None),
        ServiceConfig(
            chat_template_date=service.chat_template_date,
            trust_special_tokens=service.trust_special_tokens,
            auto_truncate=service.auto_truncate,
            seed=service.seed,
            limits=service.limits,
        ),
    )


def _differing(first: ModelConfigs, second: ModelConfigs) -> str | None:
    pairs = zip(first, second, strict=True)
    return next(filter(None, (changed_flag(one, other) for one, other in pairs)), None)


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)

"""Which models and adapters `serve` and `run-batch` load, and which flags hold for each."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from truetoken.cli.flags import Only
from truetoken.cli.vllm_flags import VllmFlags
from truetoken.config import DEFAULT_MODEL, MODEL_FLAGS, MODEL_HELP, EngineConfig, ServiceConfig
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
        (DEFAULT_MODEL,),
        Topic.MODEL,
        f"{MODEL_HELP} [default: {DEFAULT_MODEL}]",
        *MODEL_FLAGS,
        is_positional=True,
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
        self, engine: EngineConfig, service: ServiceConfig
    ) -> tuple[list[EngineConfig], list[ServiceConfig]]:
        """Each model's two configs. Settings that describe one checkpoint go to the first alone."""
        self.vllm.check()
        if repeated := _repeated(self.model):
            raise LoadError(f"the model {repeated} is named twice")
        names = self._names(tuple(dict.fromkeys(service.served_model_names)))
        shared_engine = replace(engine, revision=None, tokenizer=None, draft_model=None)
        shared_service = ServiceConfig(
            chat_template_date=service.chat_template_date,
            trust_special_tokens=service.trust_special_tokens,
            auto_truncate=service.auto_truncate,
            seed=service.seed,
            limits=service.limits,
        )
        engines, services = list[EngineConfig](), list[ServiceConfig]()
        for model, own_names, adapters in zip(
            self.model, names, self._adapters(names), strict=True
        ):
            is_first = not engines
            engines.append(
                replace(engine if is_first else shared_engine, model=model, lora_modules=adapters)
            )
            services.append(
                replace(service if is_first else shared_service, served_model_names=own_names)
            )
        return engines, services

    def _names(self, given: tuple[str, ...]) -> list[tuple[str, ...]]:
        if len(self.model) == 1:
            return [given]
        if len(given) not in (0, 1, len(self.model)):
            raise LoadError(
                f"--served-model-name has {len(given)} different names for {len(self.model)} "
                "models; give one for each, in order, or one for the first alone"
            )
        return [given[position : position + 1] for position in range(len(self.model))]

    def _adapters(self, served_names: list[tuple[str, ...]]) -> list[tuple[tuple[str, str], ...]]:
        """Each model's adapters: those whose base_model_name names it. The first gets the rest."""
        if repeated := _repeated([module.name for module in self.lora_modules]):
            raise LoadError(f"--lora-modules has the name {repeated!r} twice")
        names = [(model, *own) for model, own in zip(self.model, served_names, strict=True)]
        adapters: list[list[tuple[str, str]]] = [[] for _ in names]
        for name, path, base in self.lora_modules:
            position = next((at for at, own in enumerate(names) if base in own), None)
            if position is None and base is not None:
                if len(names) > 1:
                    raise LoadError(f"--lora-modules: no served model has the name {base!r}")
                logger.info("The adapter %s names %s, and runs on %s", name, base, self.model[0])
            adapters[position or 0].append((name, path))
        return list(map(tuple, adapters))


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)

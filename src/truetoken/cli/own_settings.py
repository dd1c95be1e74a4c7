"""Reads `--models`, which gives each model a name and settings of its own."""

import json
from dataclasses import fields, replace
from typing import Any, NamedTuple

from truetoken.cli.config_file import texts_by_setting
from truetoken.cli.flags import Only, settings_in
from truetoken.config import EngineConfig, ModelConfigs, ServiceConfig
from truetoken.errors import TruetokenError
from truetoken.settings import Topic, parse_json_setting

# The others are for the threads, the memory and the limits, which all models share.
_OWN = Only(
    *(Topic.MODEL, Topic.CHAT, Topic.REQUESTS),
    *("dtype", "quantization", "weight_packing", "backend", "max_model_len", "max_num_seqs"),
    *("max_num_batched_tokens", "speculation", "draft_model"),
    without=["download_dir"],
)
_NOT_OWN = "no setting that one model can have (sampling goes under override-generation-config)"


class OwnSettings(NamedTuple):
    name: str
    values: dict[str, Any]  # by the field's name

    def over(self, shared: ModelConfigs) -> ModelConfigs:
        """Without a `model`, the name is the model. Further names are aliases."""
        names = tuple(dict.fromkeys((self.name, *self.values.get("served_model_names", ()))))
        values = {"model": self.name} | self.values | {"served_model_names": names}

        def changed(config: Any) -> Any:
            return replace(
                config, **{f.name: values[f.name] for f in fields(config) if f.name in values}
            )

        return ModelConfigs(*map(changed, shared))


def parse_own_settings(text: str) -> list[OwnSettings]:
    """Raises ValueError."""
    return [OwnSettings(name, _values(name, own)) for name, own in parse_json_setting(text).items()]


def _values(name: str, given: object) -> dict[str, Any]:
    given = {"model": given} if isinstance(given, str) else given or {}
    if not isinstance(given, dict):
        raise ValueError(f"{name} must map flags to values, as in `dtype: int8`")
    entries = []
    for key, value in given.items():
        items = [
            item for item in (value if isinstance(value, list) else [value]) if item is not None
        ]
        texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
        entries.append((key, texts, isinstance(value, list)))
    settings = [s for config in (EngineConfig, ServiceConfig) for s in settings_in(config, _OWN)]
    try:
        found = texts_by_setting(entries, settings, _NOT_OWN)
        return {setting.field.name: setting.value(texts) for setting, texts in found.items()}
    except (TruetokenError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None

"""Each family's vision tower, from its config. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from typing import Any

from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.models.settings import Settings
from truetoken.models.towers import gemma4, qwen, siglip
from truetoken.models.towers.processor_settings import ProcessorSettings
from truetoken.models.towers.tower import Tower

# By config.json's model_type.
TOWERS: dict[str, Callable[[Settings, ProcessorSettings], Tower]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "idefics3": siglip.idefics3,
    "lfm2_vl": siglip.lfm2_vl,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "smolvlm": siglip.idefics3,
}


def describe_tower(files: VisionFiles, overrides: Mapping[str, Any]) -> Tower:
    """`overrides` are the operator's settings for the processor. Raises LoadError."""
    config = Settings(files.config)
    if (model_type := config.text("model_type")) not in TOWERS:
        raise UnsupportedModelError(f"truetoken does not run the tower of {model_type!r:.80}")
    if files.processor is None:
        raise LoadError("it has no preprocessor_config.json")
    return TOWERS[model_type](config, ProcessorSettings(files.processor, overrides))

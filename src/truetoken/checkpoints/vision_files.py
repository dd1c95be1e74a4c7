"""What a checkpoint has for reading images, in transformers' terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetoken.checkpoints.files import is_file, read_json
from truetoken.checkpoints.tensors import Tensor

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True, kw_only=True)
class VisionFiles:
    config: Mapping[str, Any]  # the whole model's, with its `model_type` and `vision_config`
    processor: Mapping[str, Any] | None  # the settings of its processor and its image processor
    tensors: Callable[[], Mapping[str, Tensor]]  # may fetch the weights
    identity: Callable[[], str] = str  # of what the checkpoint's own identity leaves out


def read_processor(folder: Path) -> dict[str, Any] | None:
    """Newer checkpoints nest the image processor's settings in the processor's."""
    older, whole = (read_json(f) if is_file(f := folder / name) else {} for name in PROCESSOR_FILES)
    nested = whole.get("image_processor")
    own = nested if isinstance(nested, dict) else older
    return {k: v for k, v in whole.items() if not isinstance(v, dict)} | own if own else None

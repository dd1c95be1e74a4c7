"""Checkpoints as other tools save them: where the model lies, and what its tensors are called."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from truetoken.checkpoints.files import is_file, read_json, read_json_list, reading, stays_inside
from truetoken.errors import LoadError

# What torch.compile, DistributedDataParallel, FSDP, Lightning and PEFT add to a tensor's name.
WRAPPERS = (
    r"_orig_mod\.",
    r"_(?:forward|checkpoint_wrapped|fsdp_wrapped)_module\.",
    r"^module\.",
    r"^base_model\.model\.",
)

# What a folder holds in place of a file that we need, and what to do about it.
_ADVICE = {
    "checkpoint-*/config.json": "it holds a trainer's checkpoints, so name one, such as {folder}",
    "*/config.json": "name the subfolder that has one, such as {folder}",
    "params.json": "{file} is Meta's or Mistral's own format, so use the transformers version",
    "zero_to_fp32.py": "its weights are DeepSpeed's shards, so run {file} to join them",
    "*/*.distcp": "its weights are FSDP's shards, so join them with `accelerate merge-weights`",
    "*-of-*.safetensors": "{file} is a shard, and model.safetensors.index.json must list it",
    "*.safetensors": "if {file} holds them, give it that name",
    "*.ckpt": "{file} is a training state, so export it with save_pretrained",
    "*.pt": "{file} is a training state, so export it with save_pretrained",
    "*.onnx": "{file} is for ONNX, which truetoken does not read",
}
# In the name of the class that config.json lists, if the model was saved to generate.
GENERATOR_CLASS = re.compile("CausalLM|LMHead|ConditionalGeneration")


def find_model(name: str, folder: Path) -> tuple[str, Path]:
    """The model's name, and the folder that should hold its config.json."""
    if is_file(folder / "config.yml") and (artifacts := _caikit_artifacts(folder)):
        return Path(os.path.normpath(folder.absolute())).name, artifacts
    if is_file(folder / "modules.json") and not is_file(folder / "config.json"):
        match read_json_list(folder / "modules.json"):  # sentence-transformers
            case [{"path": str(path)}, *_] if stays_inside(path):
                return name, folder / path
    return name, folder


def weight_files(folder: Path) -> dict[str, int]:
    """The sizes of the files in `folder` that may hold weights. GGUF files may be in subfolders."""
    patterns = ("*.gguf", "*/*.gguf", "*.safetensors", "*.bin")
    with reading(folder):
        paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LoadError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not stays_inside(name):
            raise LoadError(f"{index} names a shard outside its folder: {name!r:.80}")
    return sorted(set(weight_map.values()))


def has_whole_weights(folder: Path) -> bool:
    """Whether the folder holds all of a model's or an adapter's weights, other than as GGUF."""
    for name in ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"):
        index = folder / f"{name}.index.json"
        files = shard_names(index) if is_file(index) and not is_file(folder / name) else [name]
        if all(is_file(folder / file) for file in files):
            return True
    return False


def advice(folder: Path, missing: str) -> str:
    """The end of a message that config.json or the weights are missing. It may be empty."""
    for pattern, text in _ADVICE.items():
        if pattern.endswith(".json") != (missing == "config.json") and pattern != "params.json":
            continue
        if found := max(folder.glob(pattern), default=None):
            return "; " + text.format(file=found.name, folder=found.parent)
    return ""


def plain_names(model: str, names: Collection[str]) -> dict[str, str]:
    """Each tensor's name as save_pretrained would have written it."""
    if unmerged := next((name for name in names if re.search(r"\.lora_[AB]\.", name)), None):
        raise LoadError(
            f"{model} holds a LoRA adapter among its weights ({unmerged}); "
            "save the adapter alone, or call merge_and_unload before saving"
        )
    wrapper = re.compile("|".join(WRAPPERS))
    plain = {}
    for name in names:
        plain[name] = name
        while (shorter := wrapper.sub("", plain[name])) != plain[name]:
            plain[name] = shorter
    # A training class that keeps the whole model in `self.model`.
    if all(name.startswith("model.") for name in plain.values()) and any(
        name.startswith(("model.model.", "model.transformer.")) for name in plain.values()
    ):
        return {saved: name.removeprefix("model.") for saved, name in plain.items()}
    return plain


def _caikit_artifacts(folder: Path) -> Path | None:
    """Where caikit put the checkpoint. None if the folder's config.yml is some other tool's."""
    import yaml

    path = folder / "config.yml"
    with reading(path):
        text = path.read_bytes()
    try:
        module = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        module = None
    name = module.get("artifact_path") if isinstance(module, dict) else None
    if name is None and (folder / "config.json").is_file():
        return None
    if not isinstance(module, dict):
        raise LoadError(f"{path} is not a valid YAML mapping")
    if name is not None and not stays_inside(name):
        raise LoadError(f"{path}: artifact_path must name a folder inside {folder}")
    return folder / str(name or "artifacts")

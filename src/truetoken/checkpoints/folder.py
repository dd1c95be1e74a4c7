"""A checkpoint as transformers saves it: config.json, weights and tokenizer in one folder."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from truetoken.checkpoints import hub
from truetoken.checkpoints.files import content_digest, is_file, read_json, reading, stays_inside
from truetoken.checkpoints.safetensors import Tensor, list_tensors
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.text.tokenizer import Tokenizer

# The file that holds the weights or names their shards, in transformers' order of preference.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")

# What an older checkpoint may say about generation in its config.json.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "encoder_repetition_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    "penalty_alpha",
)


class FolderCheckpoint:
    def __init__(self, name: str, folder: Path, snapshot: hub.Snapshot | None = None) -> None:
        self.name = name
        self.folder = folder
        self._snapshot = snapshot
        self._takes_pickles = False
        if not self._on_disk("config.json"):
            raise LoadError(f"{name} is not a transformers checkpoint: it has no config.json")
        self.config = read_json(folder / "config.json")
        if self._on_disk("generation_config.json"):
            self.generation_config = read_json(folder / "generation_config.json")
        else:
            self.generation_config = _generation_keys(self.config)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files:
            tensors |= list_tensors(path)
        return tensors

    @cached_property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._weight_files)

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in self._weight_files:
            digest.update(content_digest(path).encode())
        return digest.hexdigest()[:12]

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(self.folder, self.config)

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None:
        """Fetches the model's own code if that is trusted, and admits pickled weights from now on.

        They are used only where there are no safetensors.
        """
        self._takes_pickles = True
        if self._snapshot and trust_remote_code:
            self._snapshot.fetch_if_listed(["*.py"])

    def fetch_weights(self) -> None:
        """Puts the weights in `folder`, and checks that no safetensors file is cut short."""
        for path in self._weight_files:
            if path.suffix == ".safetensors":
                list_tensors(path)

    @cached_property
    def _weight_files(self) -> list[Path]:
        entry = self._find_weights()
        files = [entry]
        if entry.endswith(".index.json"):
            self._fetch(files)
            files = _shard_names(self.folder / entry)
        self._fetch(files)
        return [self.folder / file for file in files]

    def _find_weights(self) -> str:
        """Prefers what is on disk, so that a downloaded model needs no network."""
        usable = _SAFETENSORS + _PICKLES if self._takes_pickles else _SAFETENSORS
        found = [file for file in usable if self._on_disk(file)]
        if not found and self._snapshot:
            try:
                found = list(self._snapshot.matching(_SAFETENSORS + _PICKLES))
            except LoadError:
                if not any(map(self._on_disk, _PICKLES)):
                    raise
        for file in usable:
            if file in found:
                return file
        if found or any(map(self._on_disk, _PICKLES)):
            raise UnsupportedModelError(
                f"{self.name} has only pickled weights, and the native backend reads safetensors"
            )
        raise LoadError(f"{self.name} has no weights: model.safetensors is missing")

    def _fetch(self, files: list[str]) -> None:
        if self._snapshot:
            self._snapshot.fetch(files)
        for file in files:
            if not self._on_disk(file):
                raise LoadError(f"{self.name} is incomplete: {file} is missing")

    def _on_disk(self, file: str) -> bool:
        return is_file(self.folder / file)


def open_folder(name: str, folder: Path) -> FolderCheckpoint:
    if is_file(folder / "config.yml") and (artifacts := _caikit_artifacts(folder)):
        return FolderCheckpoint(Path(os.path.normpath(folder.absolute())).name, artifacts)
    return FolderCheckpoint(name, folder)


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


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LoadError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not stays_inside(name):
            raise LoadError(f"{index} names a shard outside its folder: {name!r:.80}")
    return sorted(set(weight_map.values()))


def _generation_keys(config: dict[str, Any]) -> dict[str, Any]:
    nested = [config.get(key) for key in ("text_config", "generator", "decoder")]
    return {
        key: source[key]
        for source in (*nested, config)  # the outer config has the last word
        if isinstance(source, dict)
        for key in _GENERATION_KEYS
        if source.get(key) is not None
    }

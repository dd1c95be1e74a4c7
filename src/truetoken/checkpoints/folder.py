"""A checkpoint as transformers saves it: config.json, weights and tokenizer in one folder."""

from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from truetoken.checkpoints import hub, layouts, quantized
from truetoken.checkpoints.derived import derived_folder
from truetoken.checkpoints.files import (
    content_digest,
    is_file,
    read_json,
    short_digest,
)
from truetoken.checkpoints.safetensors import list_tensors
from truetoken.checkpoints.sentence_transformers import Pipeline, read_pipeline
from truetoken.checkpoints.tensors import StoredTensor, Tensor
from truetoken.checkpoints.vision_files import PROCESSOR_FILES, VisionFiles, read_processor
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.text.files import read_config
from truetoken.text.tokenizer import Tokenizer

# The file that holds the weights or names their shards, in transformers' order of preference.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class FolderCheckpoint:
    config_source = "config.json"

    def __init__(
        self,
        name: str,
        folder: Path,
        snapshot: hub.Snapshot | None = None,
        default_config: dict[str, Any] | None = None,
    ) -> None:
        """`default_config` is for a folder that is opened for its tokenizer alone."""
        self.name = name
        self.folder = self.source = folder
        self._snapshot = snapshot
        self._takes_pickles = False
        if self._on_disk("config.json"):
            self.config = read_json(folder / "config.json")
        elif default_config is not None:
            self.config = default_config
        else:
            raise LoadError(
                f"{name} is not a transformers checkpoint: it has no config.json"
                + layouts.advice(folder, "config.json")
            )
        self._scheme, self.config = quantized.read_scheme(self.config)
        if self._on_disk("generation_config.json"):
            self.generation_config = read_json(folder / "generation_config.json")
        else:
            self.generation_config = _flattened(self.config)

    @cached_property
    def stored_tensors(self) -> Collection[StoredTensor]:
        return [tensor for path in self._weight_files for tensor in list_tensors(path).values()]

    @cached_property
    def pipeline(self) -> Pipeline:
        return read_pipeline(self.folder)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        stored = {tensor.name: tensor for tensor in self.stored_tensors}
        tensors = quantized.join_scales(self._scheme, stored) if self._scheme else stored
        names = layouts.plain_names(self.name, tensors)
        return {names[name]: tensor for name, tensor in tensors.items()}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._weight_files)

    @cached_property
    def identity(self) -> str:
        weights = [content_digest(path) for path in self._weight_files]
        parts = self.config, repr(self._scheme), self.generation_config, weights
        # Applying this key changed the numbers that the same files give.
        return short_digest(*parts, *["attn_factor"] * _has_attn_factor(self.config))

    def vision_files(self) -> VisionFiles | None:
        if not self.config.get("vision_config"):
            return None
        if self._snapshot:
            self._snapshot.fetch_if_listed(PROCESSOR_FILES)
        processor = read_processor(self.folder)
        return VisionFiles(config=self.config, processor=processor, tensors=lambda: self.tensors)

    def read_tokenizer(self) -> Tokenizer:
        if self._snapshot and "added_tokens_decoder" not in read_config(self.folder):
            self._snapshot.fetch_if_known(["added_tokens.json"])
        return Tokenizer.from_folder(self.folder, self.config)

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None:
        """Fetches the model's own code if that is trusted, and allows pickled weights from now on.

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

    def pickles(self) -> list[Path]:
        """Fetches the pickled weights, if the model has no others."""
        entry = self._find_weights()
        return self._files_of(entry) if entry in _PICKLES else []

    def converted(self, pickle: Path) -> Path:
        """Where `truetoken pull` puts a pickle's weights as safetensors."""
        return derived_folder(self.source) / f"{content_digest(pickle)}.safetensors"

    @cached_property
    def _weight_files(self) -> list[Path]:
        entry = self._find_weights()
        if entry in _SAFETENSORS or self._takes_pickles:
            return self._files_of(entry)
        if layouts.has_whole_weights(self.folder):
            converted = list(map(self.converted, self._files_of(entry)))
            if all(map(is_file, converted)):
                return converted
        raise UnsupportedModelError(
            f"{self.name} has only pickled weights, and the native backend reads safetensors, "
            f"to which `truetoken pull {self.name}` converts them"
        )

    def _files_of(self, entry: str) -> list[Path]:
        files = [entry]
        if entry.endswith(".index.json"):
            self._fetch(files)
            files = layouts.shard_names(self.folder / entry)
        self._fetch(files)
        return [self.folder / file for file in files]

    def _find_weights(self) -> str:
        """The name of the weights' file or index. One on disk is preferred, to need no network."""
        usable = _SAFETENSORS + _PICKLES
        found = [file for file in usable if self._on_disk(file)]
        # The Hub may have safetensors beside the pickles that some other tool downloaded.
        is_settled = found and (found[0] in _SAFETENSORS or self._takes_pickles)
        if self._snapshot and not is_settled:
            try:
                found = list(self._snapshot.matching(usable))
            except LoadError:
                if not found:
                    raise
        for file in usable:
            if file in found:
                return file
        raise LoadError(
            f"{self.name} has no weights: model.safetensors is missing"
            + layouts.advice(self.folder, "model.safetensors")
        )

    def _fetch(self, files: list[str]) -> None:
        if self._snapshot:
            self._snapshot.fetch(files)
        for file in files:
            if not self._on_disk(file):
                raise LoadError(f"{self.name} is incomplete: {file} is missing")

    def _on_disk(self, file: str) -> bool:
        return is_file(self.folder / file)


def _has_attn_factor(config: object) -> bool:
    return isinstance(config, dict) and (
        config.get("attn_factor") not in (None, 1) or any(map(_has_attn_factor, config.values()))
    )


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """The config with its nested sections merged in, where older generation settings may lie."""
    nested = [config.get(key) for key in ("text_config", "generator", "decoder")]
    return {"model_type": ""} | {
        key: value
        for source in (*nested, config)  # the outer config has the last word
        if isinstance(source, dict)
        for key, value in source.items()
        if value is not None
    }

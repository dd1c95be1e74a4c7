"""A model in a GGUF file, or in several parts of one."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from truetoken.checkpoints.files import content_digest, is_file, short_digest
from truetoken.checkpoints.gguf.architectures import ARCHITECTURES
from truetoken.checkpoints.gguf.header import Header, read_header
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.mmproj.beside import mmproj_beside
from truetoken.checkpoints.gguf.mmproj.names import NAME_THE_FILE
from truetoken.checkpoints.gguf.mmproj.projectors import translate_mmproj, was_made_with_tower
from truetoken.checkpoints.gguf.mmproj.translation import FindMmproj, TextModel
from truetoken.checkpoints.gguf.ollama import holds_tower, in_standard_layout
from truetoken.checkpoints.gguf.pipeline import translate_pipeline
from truetoken.checkpoints.gguf.tensor_types import GgufTensor, check_readable
from truetoken.checkpoints.gguf.translation import Translation
from truetoken.checkpoints.gguf.vocabulary import Vocabulary
from truetoken.checkpoints.sentence_transformers import Pipeline
from truetoken.checkpoints.tensors import StoredTensor, Tensor
from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# A key that its architecture did not read is refused, unless its value changes nothing. That
# value is 0 for a key that is not listed.
_NEUTRAL = {
    "attention.causal": (True,),
    "embedding_scale": (1,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (1,),
    "logit_scale": (1,),
    "residual_scale": (1,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "ssm.v_head_reordered": (True,),
}
_HARMLESS = {"vocab_size", "rope.scaling.finetuned", "tensor_data_layout"}


class GgufCheckpoint:
    def __init__(
        self,
        name: str,
        parts: Sequence[Path],
        default_config: dict[str, Any] | None = None,
        read: Callable[[Path], Header] | None = None,
        find_mmproj: FindMmproj | None = None,
    ) -> None:
        """With `default_config`, only the tokenizer is wanted. `read` gives a part's header."""
        self.name = name
        self.folder, self.source = parts[0].parent, parts[0]
        self.config_source = f"{parts[0]}, whose metadata is given here by transformers' names"
        self._parts = parts
        if read is None and (missing := [part for part in parts if not is_file(part)]):
            raise LoadError(f"{name} is incomplete: {missing[0].name} is missing")
        headers = list(map(read or read_header, parts))
        self._repairs: list[str] = []  # fixes to metadata that is known to be wrong or missing
        header = in_standard_layout(replace(headers[0], tensors=_join(headers)), self._repairs)
        self._header, self._stored = header, header.tensors
        self._find_mmproj = find_mmproj or mmproj_beside
        self._holds_tower = any(map(holds_tower, headers))
        self._vocabulary = Vocabulary(header)
        self._tensors: Mapping[str, Tensor] = {}
        self.config, self.pipeline = default_config or {}, Pipeline()
        if default_config is None:
            self.config, self.pipeline, self._tensors = _translate(header, self._repairs)
        of_replies = [] if self._vocabulary.is_encoder else self._repairs
        token_ids = self._vocabulary.special.generation_config(of_replies)
        self.generation_config = token_ids | _sampling(header)
        if "decoder_start_token_id" in self.config:
            self.generation_config["decoder_start_token_id"] = self.config["decoder_start_token_id"]

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        if self._repairs:
            logger.info("Corrected in the metadata of %s: %s", self.name, "; ".join(self._repairs))
        if widened := [tensor for tensor in self._stored.values() if tensor.is_widened]:
            logger.warning(
                "%d tensors of type %s have no kernel and are widened to float32, without loss: "
                "they take %s MiB in place of %s MiB, and a token takes that much longer to read",
                len(widened),
                ", ".join(sorted({tensor.encoding for tensor in widened})),
                f"{sum(tensor.loaded_bytes for tensor in widened) / 2**20:,.1f}",
                f"{sum(tensor.num_bytes for tensor in widened) / 2**20:,.1f}",
            )
        return self._tensors

    @property
    def stored_tensors(self) -> Collection[StoredTensor]:
        return self._stored.values()

    @cached_property
    def weight_bytes(self) -> int:
        return sum(tensor.loaded_bytes for tensor in self._stored.values())

    @cached_property
    def identity(self) -> str:
        """A hash of the files and of our repairs, which change the numbers that the files give."""
        if self._repairs:
            return short_digest(self._file_identity, self._repairs)
        return self._file_identity

    @cached_property
    def _file_identity(self) -> str:
        return short_digest([content_digest(part) for part in self._parts])

    def vision_files(self) -> VisionFiles | None:
        text = TextModel(self._header, self.config)
        try:
            if header := self._find_mmproj(text):
                return translate_mmproj(header, text)
        except LoadError as error:
            if not self.folder.is_absolute():
                raise
            # Clients are told the reason, and the server's folders are not their business.
            raise type(error)(error.marked.replace(f"{self.folder}/", "")) from None
        if self._holds_tower:
            raise UnsupportedModelError(
                "its tower is inside the model's file, in a layout of Ollama's that truetoken "
                "does not read; take the model and its mmproj file from the Hugging Face Hub"
            )
        if was_made_with_tower(text):
            raise LoadError(
                "its tower is in an mmproj file, and none was found when it was loaded; "
                f"put that beside it, or {NAME_THE_FILE}"
            )
        return None

    def read_tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer(self._file_identity)

    def fetch_weights(self) -> None:
        """Does nothing: the weights are in the same file as the configuration."""

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None:
        raise UnsupportedModelError(
            f"{self.name} is a GGUF file, which only the native backend runs; "
            "for torch, use the checkpoint that it was made from"
        )


def _join(headers: Sequence[Header]) -> dict[str, GgufTensor]:
    tensors: dict[str, GgufTensor] = {}
    for index, header in enumerate(headers):
        split = Metadata(header.path, header.metadata, "split.")
        number, count = split.count("no", 0), split.count("count", 0) or 1
        if (number, count) != (index, len(headers)):
            raise LoadError(
                f"{header.path} is part {number + 1} of {count}, and its name does not say so: "
                f"the name must end in -{number + 1:05}-of-{count:05}.gguf, beside the other parts"
            )
        if twice := tensors.keys() & header.tensors.keys():
            raise LoadError(
                f"{header.path} is damaged: an earlier part has tensor {min(twice)} too"
            )
        tensors |= header.tensors
    first = Metadata(headers[0].path, headers[0].metadata, "split.")
    if first.count("tensors.count", len(tensors)) != len(tensors):
        first.invalid("tensors.count", f"the number of tensors in all the parts, {len(tensors)}")
    return tensors


def _translate(
    header: Header, repairs: list[str]
) -> tuple[dict[str, Any], Pipeline, dict[str, Tensor]]:
    path, everything = header.path, Metadata(header.path, header.metadata, "")
    architecture, kind = (
        everything.text("general.architecture"),
        everything.text("general.type", ""),
    )
    if kind in ("adapter", "mmproj", "imatrix") or architecture == "clip":
        what = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
        raise UnsupportedModelError(f"{path} is {what.get(kind, 'a vision tower')}, not a model")
    if architecture not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{path} has the architecture {everything.show('general.architecture')}, "
            f"and truetoken reads GGUF files of {', '.join(ARCHITECTURES)}"
        )
    if rotated := [key for key in header.metadata if ".hadamard." in key]:
        everything.unsupported(rotated[0])
    check_readable(header.tensors.values())
    try:
        translation = Translation(header, architecture, repairs)
        config = ARCHITECTURES[architecture](translation)
        pipeline = translate_pipeline(translation, config)
        _check_all_is_read(translation, architecture)
    except LoadError as error:
        if not header.is_ollamas:
            raise
        raise type(error)(
            f"{error.marked}; the file looks like one of Ollama's, whose layouts differ from "
            "llama.cpp's, so take this model's GGUF file from the Hugging Face Hub"
        ) from None
    return config, pipeline, translation.tensors


def _check_all_is_read(translation: Translation, architecture: str) -> None:
    keys = translation.keys
    for key in sorted(keys.unread - _HARMLESS):
        if not any(keys.equals(key, value) for value in _NEUTRAL.get(key, (0,))):
            keys.unsupported(key)
    if translation.unused:
        raise UnsupportedModelError(
            f"{keys.path} has the tensor {min(translation.unused)}, "
            f"which truetoken does not apply in a {architecture} model"
        )


def _sampling(header: Header) -> dict[str, Any]:
    """What the converter kept of generation_config.json. The service checks the values."""
    keys = Metadata(header.path, header.metadata, "general.sampling.")
    return {
        _SAMPLING_NAMES.get(key, key): value if isinstance(value, int | float) else keys.show(key)
        for key, value in keys.values.items()
    }

"""What the rest of truetoken needs from a model's files, whatever their format."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from truetoken.checkpoints.sentence_transformers import Pipeline
from truetoken.checkpoints.tensors import StoredTensor, Tensor
from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.text.tokenizer import Tokenizer


class Checkpoint(Protocol):
    """A model in transformers' terms, whatever its format. Weights are fetched on first use."""

    name: str
    folder: Path
    source: Path  # the file or folder that stands for it, and for no other model
    config: dict[str, Any]
    config_source: str  # where `config` comes from, for a message
    generation_config: dict[str, Any]

    @property
    def tensors(self) -> Mapping[str, Tensor]: ...

    @property
    def stored_tensors(self) -> Collection[StoredTensor]:
        """The tensors as the files hold them."""

    @property
    def pipeline(self) -> Pipeline: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def identity(self) -> str:
        """A short hash of the settings and the weights, wherever they are kept."""

    def vision_files(self) -> VisionFiles | None:
        """None for a model of text alone. Raises LoadError, which says why it reads no images."""

    def read_tokenizer(self) -> Tokenizer: ...

    def fetch_weights(self) -> None: ...

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None: ...


def eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> set[int]:
    """The ids that end a reply: those of the generation settings, and the tokenizer's EOS."""
    named = checkpoint.generation_config.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_id]
    return {token_id for token_id in ids if type(token_id) is int}

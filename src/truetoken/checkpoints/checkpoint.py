"""What the rest of truetoken needs from a model's files, and how a name leads to them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.files import expand_user, reading
from truetoken.checkpoints.folder import FolderCheckpoint
from truetoken.checkpoints.tensors import Tensor
from truetoken.errors import LoadError, setting
from truetoken.text.tokenizer import Tokenizer


class Checkpoint(Protocol):
    """A model in transformers' terms, whatever its format. Weights are fetched on first use."""

    name: str
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @property
    def tensors(self) -> Mapping[str, Tensor]: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def identity(self) -> str:
        """A short hash of the settings and the weights, wherever they are kept."""

    def read_tokenizer(self) -> Tokenizer: ...

    def fetch_weights(self) -> None: ...

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None: ...


def open_checkpoint(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    *,
    default_config: dict[str, Any] | None = None,
) -> Checkpoint:
    """`model` is a path if one of that name exists, and otherwise a name on the Hub.

    With `default_config`, only the tokenizer is wanted, and config.json may be missing.
    """
    path = expand_user(model)
    with reading(path):
        is_folder, is_file = bool(model) and path.is_dir(), path.is_file()
    if (is_folder or is_file) and revision is not None:
        raise LoadError(f"{setting('revision')} is for models on the Hub, and {model} is a path")
    if is_file and default_config is not None and path.name == "tokenizer.json":
        return FolderCheckpoint(model, path.parent, None, default_config)
    if is_folder:
        return FolderCheckpoint(*layouts.find_model(model, path), None, default_config)
    if is_file:
        raise LoadError(f"{model} is a file: give the folder that holds config.json")
    if not hub.is_hub_name(model):
        raise LoadError(f"{model!r} is neither a folder nor a Hugging Face model name")
    snapshot = hub.Snapshot(model, revision, download_dir)
    snapshot.fetch_small_files()
    return FolderCheckpoint(model, snapshot.folder, snapshot, default_config)

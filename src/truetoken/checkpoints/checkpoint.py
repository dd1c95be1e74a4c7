"""What the rest of truetoken needs from a model's files, and how a name leads to them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.files import expand_user, is_file, reading
from truetoken.checkpoints.folder import FolderCheckpoint
from truetoken.checkpoints.gguf import choice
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
    """`model` is a path or a name on the Hub, with a tag such as `:Q4_K_M` to choose a GGUF file.

    With `default_config`, only the tokenizer is wanted, and config.json may be missing.
    """
    source, tag = locate(model, revision, download_dir)
    if isinstance(source, hub.Snapshot):
        if parts := source.choose_gguf(tag):
            source.fetch(parts)
            return _open_gguf(model, [source.folder / part for part in parts], default_config)
        source.fetch_small_files()
        return FolderCheckpoint(model, source.folder, source, default_config)
    if is_file(source):
        if default_config is not None and source.name == "tokenizer.json":
            return FolderCheckpoint(model, source.parent, None, default_config)
        if source.suffix.lower() != ".gguf" and not _starts_with(source, b"GGUF"):
            raise LoadError(f"{model} is a file: give the folder that holds config.json")
        parts = choice.parts_of(source.name)
        return _open_gguf(model, [source.parent / part for part in parts], default_config)
    sizes = layouts.weight_files(source)
    has_tokenizer = default_config is not None and is_file(source / "tokenizer.json")
    if tag is not None or (choice.is_gguf_only(sizes) and not has_tokenizer):
        parts = choice.choose(str(source), sizes, tag)
        return _open_gguf(model, [source / part for part in parts], default_config)
    return FolderCheckpoint(*layouts.find_model(model, source), None, default_config)


def locate(
    model: str, revision: str | None, download_dir: str | None
) -> tuple[Path | hub.Snapshot, str | None]:
    """What `model` names, and its tag. A path that exists wins over the Hub."""
    untagged, _, tag = model.rpartition(":")
    for name in (model, untagged):
        with reading(path := expand_user(name)):
            if name and (path.is_dir() or (name == model and path.is_file())):
                if revision is not None:
                    option = setting("revision")
                    raise LoadError(f"{option} is for models on the Hub, and {name} is a path")
                return path, None if name == model else tag
    if hub.is_hub_name(untagged) and tag:
        return hub.Snapshot(untagged, revision, download_dir), tag
    # A repository's own name seldom ends so.
    if model.endswith(".gguf"):
        raise LoadError(f"{model} does not exist; name a file on the Hub as REPO:FILE.gguf")
    if not hub.is_hub_name(model):
        raise LoadError(f"{model!r} is neither a folder nor a Hugging Face model name")
    return hub.Snapshot(model, revision, download_dir), None


def _open_gguf(name: str, parts: list[Path], default_config: dict[str, Any] | None) -> Checkpoint:
    from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, parts, default_config)


def _starts_with(path: Path, magic: bytes) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(len(magic)) == magic

"""Opens the checkpoint or adapter that a path or a name on the Hub refers to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetoken.checkpoints import adapter, hub, layouts
from truetoken.checkpoints.adapter import PeftAdapter
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import is_file, reading
from truetoken.checkpoints.folder import FolderCheckpoint
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.hub_names import parse_hub_name
from truetoken.checkpoints.local_models import local_models
from truetoken.checkpoints.ollama_store import OllamaModel, find_in_ollama, hub_advice
from truetoken.errors import LoadError, UnknownModelError, did_you_mean, setting
from truetoken.paths import expand_user

if TYPE_CHECKING:
    from truetoken.checkpoints.gguf.mmproj.translation import FindMmproj

_OLLAMA_NAME = re.compile(r"[a-z][a-z\d.-]{1,63}(:[\w.-]{1,64})?")  # such as llama3.2:1b


def open_checkpoint(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    *,
    default_config: dict[str, Any] | None = None,
    mmproj: str | None = None,
) -> Checkpoint:
    """Opens a path or a name on the Hub. A tag such as `:Q4_K_M` chooses a GGUF file.

    With `default_config`, only the tokenizer is wanted, and config.json may be missing. `mmproj` is
    a GGUF model's tower, in place of the one that would be found.
    """
    with suggesting_names(model, download_dir):
        found = _open(model, revision, download_dir, default_config, mmproj)
    base = _open_base(found, download_dir, mmproj) if isinstance(found, PeftAdapter) else found
    if mmproj is not None:
        _check_mmproj(base)
    return AdapterCheckpoint(found, base) if isinstance(found, PeftAdapter) else base


@contextmanager
def suggesting_names(model: str, download_dir: str | None) -> Iterator[None]:
    """Adds what may have been meant to the refusal of an unknown name."""
    try:
        yield
    except UnknownModelError as error:
        names, message = [local.name for local in local_models(download_dir)], error.marked
        if _OLLAMA_NAME.fullmatch(model):
            message += f". For a model of Ollama's library, {hub_advice(model)}"
        raise LoadError(message + did_you_mean(model, names)) from error.__cause__


def open_adapter(name: str, download_dir: str | None = None) -> PeftAdapter:
    """Opens a PEFT adapter, from a folder or a name on the Hub."""
    source, tag = locate(name, None, download_dir)
    is_one_file = isinstance(source, Path) and is_file(source)
    if tag is not None or is_one_file or isinstance(source, OllamaModel):
        raise LoadError(f"{name} is no PEFT adapter: give the folder that holds {adapter.CONFIG}")
    if isinstance(source, hub.Snapshot):
        source.update_unless_downloaded()
        source.fetch_small_files()
    return PeftAdapter(name, source)


def _check_mmproj(base: Checkpoint) -> None:
    """Refuses an mmproj file that was asked for and would not be used."""
    try:
        if isinstance(base, FolderCheckpoint):
            raise LoadError(f"it is for GGUF models, and {base.name} is not one")
        base.vision_files()
    except LoadError as error:
        raise type(error)(f"{setting('mmproj')}: {error.marked}") from None


def _open_base(lora: PeftAdapter, download_dir: str | None, mmproj: str | None) -> Checkpoint:
    """Opens the adapter's base. As in transformers, a model in its own folder comes first."""
    weights = (*lora.folder.glob("model*.safetensors*"), *lora.folder.glob("pytorch_model*.bin*"))
    if lora.is_local and weights and is_file(lora.folder / "config.json"):
        return FolderCheckpoint(lora.name, lora.folder)
    name, revision = lora.base_name()
    try:
        base = _open(name, revision, download_dir, None, mmproj)
    except LoadError as error:
        lora.fail(f"its base cannot be opened ({error.marked}); {adapter.NAME_THE_BASE}")
    if isinstance(base, PeftAdapter):
        lora.fail(f"its base, {name}, is an adapter too")
    return base


def _open(
    model: str,
    revision: str | None,
    download_dir: str | None,
    default_config: dict[str, Any] | None,
    mmproj: str | None,
) -> Checkpoint | PeftAdapter:
    source, tag = locate(model, revision, download_dir)
    if isinstance(source, OllamaModel):
        from truetoken.checkpoints.ollama_checkpoint import OllamaCheckpoint

        return OllamaCheckpoint(source, default_config, _named(mmproj))
    takes_adapter = default_config is None and tag is None
    if isinstance(source, hub.Snapshot):
        is_tokenizer_here = default_config is not None and source.has("tokenizer.json")
        if not (is_tokenizer_here and tag is None) and (parts := source.find_model(tag)):
            return _open_hub_gguf(model, source, parts, default_config, mmproj)
        source.fetch_small_files()
        if takes_adapter and source.has(adapter.CONFIG):
            return PeftAdapter(model, source)
        if default_config is None:
            source.check_job_is_known()
        return FolderCheckpoint(model, source.folder, source, default_config)
    if is_file(source):
        if default_config is not None and source.name == "tokenizer.json":
            return FolderCheckpoint(model, source.parent, None, default_config)
        if source.suffix.lower() != ".gguf" and not _starts_with(source, b"GGUF"):
            raise LoadError(f"{model} is a file: give the folder that holds config.json")
        parts = choice.parts_of(source.name)
        return _open_gguf(
            model, [source.parent / part for part in parts], default_config, _named(mmproj)
        )
    sizes = layouts.weight_files(source)
    has_tokenizer = default_config is not None and is_file(source / "tokenizer.json")
    if tag is not None or (choice.is_gguf_only(sizes) and not has_tokenizer):
        parts = choice.choose_gguf(str(source), sizes, tag)
        return _open_gguf(model, [source / part for part in parts], default_config, _named(mmproj))
    name, folder = layouts.find_model(model, source)
    if takes_adapter and is_file(folder / adapter.CONFIG):
        return PeftAdapter(name, folder)
    return FolderCheckpoint(name, folder, None, default_config)


def locate(
    model: str, revision: str | None, download_dir: str | None
) -> tuple[Path | hub.Snapshot | OllamaModel, str | None]:
    """What `model` names, and its tag: a path, the Hub's cache, Ollama's store, or else the Hub."""
    untagged, _, tag = model.rpartition(":")
    for name in (model, untagged):
        with reading(path := expand_user(name)):
            if name and (path.is_dir() or (name == model and path.is_file())):
                if revision is not None:
                    option = setting("revision")
                    raise LoadError(f"{option} is for models on the Hub, and {name} is a path")
                return path, None if name == model else tag
    found = parse_hub_name(model, revision)
    # A repository's own name seldom ends so.
    if model.endswith(".gguf") and not (found and (found.tag or "://" in model)):
        raise LoadError(f"{model} does not exist; name a file on the Hub as REPO:FILE.gguf")
    snapshot = found and hub.Snapshot(found.repository, found.revision, download_dir)
    is_cached = snapshot and snapshot.is_cached and not (found and found.tag)
    if revision is None and not is_cached and (stored := find_in_ollama(model)):
        return stored, None
    if not (found and snapshot):
        raise UnknownModelError(f"{model!r} is neither a folder nor a Hugging Face model name")
    return snapshot, found.tag


def _open_gguf(
    name: str,
    parts: list[Path],
    default_config: dict[str, Any] | None,
    find_mmproj: "FindMmproj | None",
) -> Checkpoint:
    from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, parts, default_config, None, find_mmproj)


def _open_hub_gguf(
    name: str,
    snapshot: hub.Snapshot,
    parts: list[str],
    default_config: dict[str, Any] | None,
    mmproj: str | None,
) -> Checkpoint:
    from truetoken.checkpoints.hub_mmproj import HubMmproj

    is_new, own = not all(map(snapshot.has, parts)), HubMmproj(snapshot, name, parts[0])
    snapshot.fetch(parts)
    paths = [snapshot.folder / part for part in parts]
    checkpoint = _open_gguf(name, paths, default_config, _named(mmproj) or own.header)
    if is_new and mmproj is None:
        own.fetch_or_warn(checkpoint.config.get("model_type"))
    return checkpoint


def _named(mmproj: str | None) -> "FindMmproj | None":
    if mmproj is None:
        return None
    from truetoken.checkpoints.gguf.mmproj.beside import read_mmproj

    return lambda text: read_mmproj(expand_user(mmproj))


def _starts_with(path: Path, magic: bytes) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(len(magic)) == magic

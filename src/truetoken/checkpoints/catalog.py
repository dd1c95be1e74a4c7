"""Describes a model before its weights are downloaded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import Stamp, is_file
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.checkpoints.gguf.header import Header, header_from
from truetoken.checkpoints.gguf.mmproj.translation import TextModel
from truetoken.checkpoints.hub_mmproj import HubMmproj
from truetoken.checkpoints.opening import locate, open_checkpoint
from truetoken.errors import UnsupportedModelError


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    checkpoint: Checkpoint  # whose weights must not be asked for while any are missing
    weight_bytes: int
    missing_bytes: int  # still to download
    is_pickled: bool = False
    optional_bytes: int = 0  # of a missing mmproj file, where the model itself is downloaded
    mmproj: HubMmproj | None = None

    @property
    def download_bytes(self) -> int:
        """What `truetoken pull` would fetch."""
        return self.missing_bytes + self.optional_bytes


def look_up(
    model: str, revision: str | None, download_dir: str | None, mmproj: str | None = None
) -> CatalogEntry:
    """Describes a model without downloading weights. Of a GGUF file, only the header is read."""
    source, tag = locate(model, revision, download_dir)
    own = None
    if isinstance(source, hub.Snapshot) and (parts := source.find_model(tag)):
        own = HubMmproj(source, model, parts[0]) if mmproj is None else None
        if not all(map(source.has, parts)):
            return _remote_gguf(model, source, parts, own)
    checkpoint = open_checkpoint(model, revision, download_dir, mmproj=mmproj)
    if isinstance(checkpoint, AdapterCheckpoint) and not checkpoint.holds_base:
        base = look_up(*checkpoint.adapter.base_name(), download_dir, mmproj)
        return replace(base, checkpoint=checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        return CatalogEntry(
            checkpoint=checkpoint,
            weight_bytes=checkpoint.weight_bytes,
            missing_bytes=0,
            optional_bytes=own.missing_bytes(checkpoint.config["model_type"]) if own else 0,
            mmproj=own,
        )
    sizes = layouts.weight_files(checkpoint.folder)
    if isinstance(source, hub.Snapshot):
        sizes = source.listed_or(sizes)
    weights = _first_of(sizes, "model.safetensors", "*.safetensors", "pytorch_model*.bin")
    missing = sum(size for file, size in weights.items() if not is_file(checkpoint.folder / file))
    is_pickled = not any(file.endswith(".safetensors") for file in sizes)
    if is_pickled and not missing:
        with suppress(UnsupportedModelError):
            checkpoint.fetch_weights()
            is_pickled = False  # they have been converted
    if is_pickled and not missing:  # the checkpoint knows its own shards, and says what it lacks
        checkpoint.fetch_for_transformers(trust_remote_code=False)
    return CatalogEntry(
        checkpoint=checkpoint,
        weight_bytes=sum(weights.values()) if missing else checkpoint.weight_bytes,
        missing_bytes=missing,
        is_pickled=is_pickled,
    )


def check_files(checkpoint: Checkpoint) -> None:
    """Raises LoadError if the weights' headers or the tokenizer are damaged."""
    checkpoint.tensors  # noqa: B018
    if is_file(checkpoint.folder / "tokenizer.json"):  # without one, --tokenizer may name another
        checkpoint.read_tokenizer()


def _first_of(sizes: Mapping[str, int], *patterns: str) -> dict[str, int]:
    """The top-level files that match the first pattern that any does."""
    own = {f: n for f, n in sizes.items() if "/" not in f and not f.startswith("consolidated")}
    found = ({f: n for f, n in own.items() if fnmatchcase(f, pattern)} for pattern in patterns)
    return next(filter(None, found), {})


def _remote_gguf(
    model: str, snapshot: hub.Snapshot, parts: list[str], mmproj: HubMmproj | None
) -> CatalogEntry:
    read = partial(_remote_header, snapshot)

    def find_mmproj(text: TextModel) -> Header | None:
        return read(Path(file)) if mmproj and (file := mmproj.file(text.model_type)) else None

    remote = GgufCheckpoint(model, [Path(part) for part in parts], None, read, find_mmproj)
    missing = sum(snapshot.matching(["*"])[part] for part in parts if not snapshot.has(part))
    missing += mmproj.missing_bytes(remote.config["model_type"]) if mmproj else 0
    return CatalogEntry(
        checkpoint=remote, weight_bytes=remote.weight_bytes, missing_bytes=missing, mmproj=mmproj
    )


def _remote_header(snapshot: hub.Snapshot, path: Path) -> Header:
    file = path.as_posix()
    stamp = Stamp(snapshot.matching(["*"])[file], modified_ns=0)
    return header_from(partial(snapshot.read_start, file), path, stamp)

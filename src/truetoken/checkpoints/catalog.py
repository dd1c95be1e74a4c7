"""Lists the downloaded models, and describes a model before its weights are downloaded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import Stamp, is_file
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.checkpoints.gguf.header import Header, header_from
from truetoken.checkpoints.opening import locate, open_checkpoint


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    checkpoint: Checkpoint  # whose weights must not be asked for while any are missing
    weight_bytes: int
    missing_bytes: int  # still to download
    is_pickled: bool = False


@dataclass(frozen=True)
class Download:
    name: str  # as `serve` takes it
    path: Path  # opens the same model with no network
    num_bytes: int


def downloads(download_dir: str | None) -> Iterator[Download]:
    """Each model in the cache that has weights there. A repository's GGUF models count apart."""
    from huggingface_hub import scan_cache_dir

    cache = hub.cache_folder(download_dir)
    repositories = scan_cache_dir(cache).repos if cache.is_dir() else frozenset()
    for repository in sorted(repositories, key=lambda repository: repository.repo_id.lower()):
        if repository.repo_type != "model" or not repository.revisions:
            continue
        name, seen = repository.repo_id, set()
        revisions = sorted(repository.revisions, key=lambda r: ("main" in r.refs, r.last_modified))
        # A repository's GGUF files may have been downloaded at different commits.
        for folder in (revision.snapshot_path for revision in reversed(revisions)):
            sizes = layouts.weight_files(folder)
            for tag, parts in choice.models_among(sizes).items():
                if tag not in seen:
                    seen.add(tag)
                    num_bytes = sum(sizes.get(part, 0) for part in parts)
                    yield Download(f"{name}:{tag}", folder / parts[0], num_bytes)
        sizes = layouts.weight_files(folder := revisions[-1].snapshot_path)
        if saved := [size for file, size in sizes.items() if not file.endswith(".gguf")]:
            yield Download(name, folder, sum(saved))


def look_up(model: str, revision: str | None, download_dir: str | None) -> CatalogEntry:
    """Describes a model without downloading weights. Of a GGUF file, only the header is read."""
    source, tag = locate(model, revision, download_dir)
    if isinstance(source, hub.Snapshot):
        parts = source.find_model(tag)
        if absent := [part for part in parts if not source.has(part)]:
            read = partial(_remote_header, source)
            remote = GgufCheckpoint(model, [Path(part) for part in parts], None, read)
            missing = sum(source.matching(["*"])[part] for part in absent)
            return CatalogEntry(
                checkpoint=remote, weight_bytes=remote.weight_bytes, missing_bytes=missing
            )
    checkpoint = open_checkpoint(model, revision, download_dir)
    if isinstance(checkpoint, AdapterCheckpoint) and not checkpoint.holds_base:
        base = look_up(*checkpoint.adapter.base_name(), download_dir)
        return replace(base, checkpoint=checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        return CatalogEntry(
            checkpoint=checkpoint, weight_bytes=checkpoint.weight_bytes, missing_bytes=0
        )
    sizes = layouts.weight_files(checkpoint.folder)
    if isinstance(source, hub.Snapshot):
        sizes = source.listed_or(sizes)
    weights = _first_of(sizes, "model.safetensors", "*.safetensors", "pytorch_model*.bin")
    missing = sum(size for file, size in weights.items() if not is_file(checkpoint.folder / file))
    if not missing:  # the checkpoint knows its own shards, and says what it lacks
        checkpoint.fetch_for_transformers(trust_remote_code=False)
    return CatalogEntry(
        checkpoint=checkpoint,
        weight_bytes=sum(weights.values()) if missing else checkpoint.weight_bytes,
        missing_bytes=missing,
        is_pickled=not any(file.endswith(".safetensors") for file in sizes),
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


def _remote_header(snapshot: hub.Snapshot, path: Path) -> Header:
    file = path.as_posix()
    stamp = Stamp(snapshot.matching(["*"])[file], modified_ns=0)
    return header_from(partial(snapshot.read_start, file), path, stamp)

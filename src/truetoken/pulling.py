"""Downloads a model and prepares its weights, and removes both."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from truetoken.backends.prepared.finding import PreparedWeights
from truetoken.backends.selection import needing_torch, open_tokenizer
from truetoken.cards import PullProgress
from truetoken.checkpoints import hub
from truetoken.checkpoints.catalog import look_up
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.derived import remove_derived
from truetoken.checkpoints.folder import FolderCheckpoint
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.hub_errors import offline
from truetoken.checkpoints.local_models import LocalModel, cached_models, local_models
from truetoken.checkpoints.ollama_store import OllamaModel
from truetoken.checkpoints.opening import locate, open_checkpoint, suggesting_names
from truetoken.config import EngineConfig
from truetoken.errors import LoadError, UnsupportedModelError, did_you_mean
from truetoken.loading import kernels_of
from truetoken.models.jobs import check_job, native_only_job
from truetoken.models.native import check_supported


@dataclass
class Pull:
    """One model's download and preparation. Any thread may ask for its progress."""

    config: EngineConfig
    _progress: PullProgress = field(default=PullProgress("looking it up"), init=False)
    _blobs: Path | None = field(default=None, init=False)  # where a running download goes

    def progress(self) -> PullProgress:
        stage, done, total = self._progress
        if blobs := self._blobs:
            done += _bytes_in(blobs)
        return PullProgress(stage, max(0, min(done, total)), total)

    def download(self) -> Checkpoint:
        """Puts all of the model on the disk, unless no backend could run it. Raises LoadError."""
        config = self.config
        where = config.model, config.revision, config.download_dir
        with suggesting_names(config.model, config.download_dir):
            source, entry = locate(*where)[0], look_up(*where, config.mmproj)
        check_job(entry.checkpoint)
        if entry.download_bytes and isinstance(source, hub.Snapshot):
            blobs = source.repository_folder / "blobs"
            self._progress = PullProgress("downloading", -_bytes_in(blobs), entry.download_bytes)
            self._blobs = blobs
        try:
            if entry.mmproj:
                # A model that is here can still be prepared with no network.
                fetch = entry.mmproj.fetch if entry.missing_bytes else entry.mmproj.fetch_or_warn
                fetch(entry.checkpoint.config["model_type"])
            checkpoint = open_checkpoint(*where, mmproj=config.mmproj)
            if _why_not_native(checkpoint):
                checkpoint.fetch_for_transformers(trust_remote_code=config.trust_remote_code)
            elif entry.is_pickled and isinstance(checkpoint, FolderCheckpoint):
                _convert(checkpoint)
            checkpoint.fetch_weights()
            open_tokenizer(checkpoint, config)
        finally:
            self._blobs, self._progress = None, PullProgress("checking")
        return checkpoint

    def prepare(self, checkpoint: Checkpoint) -> Path:
        """Returns the prepared file. Raises UnsupportedModelError if the model needs torch."""
        if reason := _why_not_native(checkpoint):
            raise UnsupportedModelError(reason)
        config, written = self.config, 0

        def note(num_bytes: int) -> None:
            nonlocal written
            written += num_bytes
            self._progress = PullProgress("preparing", written, checkpoint.weight_bytes)

        remove_derived()
        return PreparedWeights(checkpoint, kernels_of(config), config.arithmetic).write(note).path


class Removal(NamedTuple):
    downloaded_bytes: int | None  # None if the model's own files are not ours to remove
    prepared_bytes: int


def remove(model: str, download_dir: str | None) -> Removal:
    """Removes what was prepared of a model and, if it is in the Hub's cache, the model too."""
    source, tag = locate(model, None, download_dir)
    if isinstance(source, OllamaModel):
        return Removal(None, remove_derived(source.manifest))
    if isinstance(source, Path):
        with offline():
            return Removal(None, remove_derived(open_checkpoint(model).source))
    own = [m for m in cached_models(download_dir) if m.name.partition(":")[0] == source.name]
    chosen = _meant(own, source.name, tag)
    if len(chosen) > 1:
        raise LoadError(f"name one of {', '.join(each.name for each in chosen)}")
    if not chosen and (tag or not source.repository_folder.is_dir()):
        names = [local.name for local in local_models(download_dir)]
        raise LoadError(f"{model} is not downloaded{did_you_mean(model, names)}")
    if len(own) == len(chosen):
        return Removal(source.delete(), remove_derived())
    (going,) = chosen
    is_shared = any(other.mmproj == going.mmproj for other in own if other is not going)
    files = (*going.files, going.mmproj) if going.mmproj and not is_shared else going.files
    return Removal(source.delete(files), remove_derived(going.path))


def _meant(models: list[LocalModel], repository: str, tag: str | None) -> list[LocalModel]:
    """Those of a repository's models that a tag, or the lack of one, may mean."""
    if tag is None:
        return [model for model in models if model.name == repository] or models
    return [
        model
        for model in models
        if model.name.lower() == f"{repository}:{tag}".lower()
        or choice.named_exactly([file.name for file in model.files], tag)
    ]


def _why_not_native(checkpoint: Checkpoint) -> str | None:
    """Why the model needs torch, if it does. Raises LoadError if torch would not help."""
    try:
        check_supported(checkpoint)
    except UnsupportedModelError as error:
        if native_only_job(checkpoint) or not isinstance(checkpoint, FolderCheckpoint):
            raise
        return error.marked
    return None


def _convert(checkpoint: FolderCheckpoint) -> None:
    with needing_torch(f"{checkpoint.name} has only pickled weights, which torch must convert"):
        from truetoken.backends.torch.pickles import convert_pickles
    convert_pickles(checkpoint)


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(OSError):  # a finished download is renamed
            total += path.stat().st_size
    return total

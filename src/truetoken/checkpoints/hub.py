"""Models by Hugging Face name. The cache is read directly, so a start needs no network."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from truetoken.checkpoints.files import read_json
from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    *_USUAL_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# What a tokenizer is built from where there is no tokenizer.json.
_TOKENIZER_SOURCES = ("vocab.*", "merges.txt", "added_tokens.json", "*.model", "*.spm", "*tiktoken")


def is_hub_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None


class Snapshot:
    """One commit of a repository in the cache. A file appears there only once it is whole."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self._listing = self._cached_listing()

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The repository's files that match, on disk or not. May ask the Hub."""
        if self._listing is None:
            with _explaining_failure(self.name, self.folder.name):
                from huggingface_hub import list_repo_files

                self._listing = list_repo_files(self.name, revision=self.folder.name)
        return [file for file in self._listing if any(fnmatchcase(file, p) for p in patterns)]

    def fetch(self, files: Sequence[str]) -> None:
        if missing := [glob.escape(file) for file in files if not (self.folder / file).is_file()]:
            _download(self.name, self.folder.name, missing)

    def fetch_if_listed(self, patterns: Sequence[str]) -> None:
        files = []
        with suppress(LoadError):  # with no list and no network, what is on disk may be enough
            files = self.matching(patterns)
        self.fetch(files)

    def lacks_small_files(self) -> bool | None:
        """None where the cache cannot tell."""
        if self._listing is not None:
            return not all((self.folder / file).is_file() for file in self.matching(_SMALL_FILES))
        # Weights are fetched last, so with them here no download of the rest was cut short.
        has_weights = any(self.folder.glob("*.safetensors")) or any(self.folder.glob("*.bin"))
        if has_weights and all((self.folder / file).is_file() for file in _USUAL_FILES):
            return False
        return None

    def _cached_listing(self) -> list[str] | None:
        """Recent versions of huggingface_hub keep the names of a commit's files."""
        try:
            tree = read_json(self.folder.parents[1] / "trees" / f"{self.folder.name}.json")
        except LoadError:
            return None
        return list(tree["files"]) if isinstance(tree.get("files"), dict) else None


def open_snapshot(name: str, revision: str | None) -> Snapshot:
    """Fetches the configuration and the tokenizer, unless they are here already."""
    snapshot = _with_small_files(name, revision)
    if not (snapshot.folder / "tokenizer.json").is_file():
        snapshot.fetch_if_listed(_TOKENIZER_SOURCES)
    return snapshot


def _with_small_files(name: str, revision: str | None) -> Snapshot:
    cached = _cached_snapshot(name, revision or "main")
    lacks_files = cached.lacks_small_files() if cached else True
    if cached and lacks_files is False:
        return cached
    try:
        return Snapshot(name, _download(name, revision, _SMALL_FILES))
    except LoadError:
        if cached and lacks_files is None and (cached.folder / "config.json").is_file():
            return cached
        raise


def _cached_snapshot(name: str, revision: str) -> Snapshot | None:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        if not _COMMIT.fullmatch(revision):
            revision = (repository / "refs" / revision).read_text().strip()
        folder = repository / "snapshots" / revision
        return Snapshot(name, folder) if _COMMIT.fullmatch(revision) and folder.is_dir() else None
    except (OSError, ValueError):
        return None


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    with _explaining_failure(name, revision):
        from huggingface_hub import snapshot_download

        logger.info("Downloading from %s", name)
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


@contextmanager
def _explaining_failure(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transports share no root class
        raise LoadError(_explain(error, name, revision)) from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}"
    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a model that the Hugging Face Hub lets you read; "
            "check the name, and for a private model run `hf auth login` or set HF_TOKEN"
        )
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not fully downloaded, and HF_HUB_OFFLINE is set"
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return f"cannot download {name}: {reason}"

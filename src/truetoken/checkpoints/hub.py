"""Models by Hugging Face name. The cache is read directly, so a start needs no network."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from truetoken.checkpoints import sentence_transformers
from truetoken.checkpoints.files import expand_user, is_file, read_json, remembered
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.layouts import weight_files
from truetoken.errors import LoadError
from truetoken.text.files import FILES, OLDER_FILES

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration|SequenceClassification")
_USUAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *FILES,
    *sentence_transformers.FILES,
)


def is_hub_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None


class Snapshot:
    """One commit of a repository: the cached one, if any. A file appears only once it is whole."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name = name
        self._cache = cache_folder(download_dir)
        self._revision = revision or "main"
        self._folder = _cached_folder(self._cache, name, self._revision)
        self._sizes = self._cached_sizes()

    @property
    def folder(self) -> Path:
        if self._folder is None:
            raise LoadError(f"{self.name} is not a transformers checkpoint: it has no config.json")
        return self._folder

    def matching(self, patterns: Sequence[str]) -> dict[str, int]:
        """The sizes of the repository's files that match, on disk or not. May ask the Hub."""
        if self._sizes is None:
            with _explaining_failure(self.name, self._revision):
                from huggingface_hub import RepoFile, list_repo_tree

                tree = list_repo_tree(self.name, revision=self._commit, recursive=True)
                self._sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        return {f: n for f, n in self._sizes.items() if any(fnmatchcase(f, p) for p in patterns)}

    def listed_or(self, sizes: dict[str, int]) -> dict[str, int]:
        """All the repository's files if they are known without asking the Hub, or else `sizes`."""
        return sizes if self._sizes is None else self._sizes

    def read_start(self, file: str, num_bytes: int) -> bytes:
        """At most so many bytes of a file on the Hub. Nothing is kept."""
        with _explaining_failure(self.name, self._revision):
            from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
            from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

            url = hf_hub_url(self.name, file, revision=self._commit)
            headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
            with get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
                hf_raise_for_status(reply)
                return next(reply.iter_bytes(num_bytes), b"")

    def fetch(self, files: Iterable[str]) -> None:
        if missing := [glob.escape(file) for file in files if not self.has(file)]:
            with _explaining_failure(self.name, self._revision):
                from huggingface_hub import snapshot_download

                logger.info("Downloading from %s", self.name)
                self._folder = Path(
                    snapshot_download(
                        self.name,
                        revision=self._commit,
                        allow_patterns=missing,
                        cache_dir=self._cache,
                    )
                )

    def fetch_if_listed(self, patterns: Sequence[str]) -> None:
        files: Iterable[str] = ()
        with suppress(LoadError):  # with no list and no network, what is on disk may be enough
            files = self.matching(patterns)
        self.fetch(files)

    def fetch_if_known(self, patterns: Sequence[str]) -> None:
        """Never asks the Hub for its list of files."""
        if self._sizes is not None:
            self.fetch(self.matching(patterns))

    def choose_gguf(self, tag: str | None) -> list[str]:
        """The parts of the GGUF model that is meant; none in a repository of another kind."""
        if self._sizes is None and self._folder is not None:  # what is on disk may be enough
            on_disk = weight_files(self._folder)
            if tag is None and not choice.is_gguf_only(on_disk) and self.has("config.json"):
                return []
            with suppress(LoadError):
                return choice.choose(self.name, on_disk, tag)
        sizes = self.matching(["*"])
        if tag is None and not choice.is_gguf_only(sizes):
            return []
        return choice.choose(self.name, sizes, tag)

    def fetch_small_files(self) -> None:
        """Fetches the configuration and the tokenizer, unless they are here already."""
        if self._sizes is not None or not self.has("config.json"):
            self.fetch(self.matching(_SMALL_FILES))
        elif not self._looks_whole():
            self.fetch_if_listed(_SMALL_FILES)
        if not self.has("tokenizer.json"):
            self.fetch_if_listed(OLDER_FILES)

    @property
    def _commit(self) -> str:
        return self._folder.name if self._folder else self._revision

    def has(self, file: str) -> bool:
        return self._folder is not None and is_file(self._folder / file)

    def _looks_whole(self) -> bool:
        """Weights are fetched last, so with them here no download of the rest was cut short.

        But transformers never fetches modules.json, which says how a model with no head is pooled.
        """
        has_weights = any(self.folder.glob("*.safetensors")) or any(self.folder.glob("*.bin"))
        if not (has_weights and all(map(self.has, _USUAL_FILES))):
            return False
        classes = read_json(self.folder / "config.json").get("architectures")
        return self.has("modules.json") or _HEAD.search(str(classes)) is not None

    def _cached_sizes(self) -> dict[str, int] | None:
        """None if a tool filled the cache that keeps no list of the commit's files."""

        def read() -> dict[str, int]:
            from huggingface_hub import errors, get_cached_repo_tree

            try:
                tree = get_cached_repo_tree(self.name, revision=self._commit, cache_dir=self._cache)
            except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
                raise LookupError from None
            return {file.path: file.size for file in tree}

        # A commit never changes, and importing the Hub's client would slow every start.
        with suppress(LookupError):
            return remembered(("files", self.name, self._commit), read) if self._folder else None
        return None


def cache_folder(download_dir: str | None) -> Path:
    from huggingface_hub import constants

    return expand_user(download_dir or constants.HF_HUB_CACHE)


def _cached_folder(cache: Path, name: str, revision: str) -> Path | None:
    repository = cache / f"models--{name.replace('/', '--')}"
    try:
        if not _COMMIT.fullmatch(revision):
            revision = (repository / "refs" / revision).read_text().strip()
        folder = repository / "snapshots" / revision
        return folder if _COMMIT.fullmatch(revision) and folder.is_dir() else None
    except (OSError, ValueError):
        return None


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

"""Models by Hugging Face name. The cache is read directly, so a start needs no network."""

import glob
import logging
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from truetoken.checkpoints import sentence_transformers
from truetoken.checkpoints.files import is_file, read_json, recall, remember
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.hub_errors import explaining_failure
from truetoken.checkpoints.layouts import GENERATOR_CLASS, has_whole_weights, weight_files
from truetoken.checkpoints.vision_files import PROCESSOR_FILES
from truetoken.errors import LoadError, UnknownModelError
from truetoken.paths import expand_user
from truetoken.text.files import OLDER_FILES, TEKKEN_FILE, TOKENIZER_FILES

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10  # for the first request, where the files on disk may be enough without it
_SMALL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    *sentence_transformers.PIPELINE_FILES,
)


class _Downloaded(NamedTuple):
    """A GGUF model that is on disk."""

    folder: Path
    parts: list[str]
    is_certain: bool  # no file on the Hub can answer the name better


class Snapshot:
    """One commit of a repository: the cached one, if any. A file appears only once it is whole."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name = name
        self._cache = cache_folder(download_dir)
        self._revision = revision or "main"
        self._folder = _cached_folder(self._cache, name, self._revision)
        self._sizes = self._cached_sizes(self._folder)
        self._earlier_commits_key = "earlier", str(self._cache), name, self._revision

    @property
    def folder(self) -> Path:
        if self._folder is None:
            raise LoadError(f"{self.name} is not a transformers checkpoint: it has no config.json")
        return self._folder

    def matching(self, patterns: Sequence[str]) -> dict[str, int]:
        """The sizes of the repository's files that match, on disk or not. May ask the Hub."""
        if self._sizes is None:
            self._sizes = self._ask_for_sizes(self._commit)
        return {f: n for f, n in self._sizes.items() if any(fnmatchcase(f, p) for p in patterns)}

    def listed_or(self, sizes: dict[str, int]) -> dict[str, int]:
        """All the repository's files if they are known without asking the Hub, or else `sizes`."""
        return sizes if self._sizes is None else self._sizes

    def read_start(self, file: str, num_bytes: int) -> bytes:
        """At most so many bytes of a file on the Hub. Nothing is kept."""
        with explaining_failure(self.name, self._revision):
            from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
            from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

            url = hf_hub_url(self.name, file, revision=self._commit)
            headers = build_hf_headers() | {"Range": f"bytes=0-{num_bytes - 1}"}
            with get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
                hf_raise_for_status(reply)
                return next(reply.iter_bytes(num_bytes), b"")

    def fetch(self, files: Iterable[str]) -> None:
        if missing := [glob.escape(file) for file in files if not self.has(file)]:
            with explaining_failure(self.name, self._revision):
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
        """Downloads the matching files. Does nothing if the Hub's list of files cannot be had."""
        with suppress(LoadError):
            self._learn_sizes()
        self.fetch_if_known(patterns)

    def fetch_if_known(self, patterns: Sequence[str]) -> None:
        """Downloads the matching files, but only if the list of files is known already."""
        if self._sizes is not None:
            self.fetch(self.matching(patterns))

    def find_model(self, tag: str | None) -> list[str]:
        """Settles the commit, and gives the parts of the GGUF model that is meant, if one is.

        A model that is here keeps its commit. Any other is looked up afresh: files get added, and
        a squashed repository loses its commits.
        """
        if tag is None and self._folder and has_whole_weights(self._folder):
            return []
        downloaded = self._downloaded_gguf(tag)
        if downloaded and downloaded.is_certain:
            return self._settle_on(downloaded)
        try:
            commit = self._latest_commit()
            is_cached = self._sizes is not None and commit == self._commit
            sizes = self.matching(["*"]) if is_cached else self._ask_for_sizes(commit)
        except LoadError:
            if downloaded:
                return self._settle_on(downloaded)
            if tag is None and self.has("config.json"):
                return []
            raise
        is_gguf = tag is not None or choice.is_gguf_only(sizes)
        parts = choice.choose_gguf(self.name, sizes, tag) if is_gguf else []
        if downloaded and parts == downloaded.parts:
            return self._settle_on(downloaded)
        self._move_to(commit)
        self._sizes = sizes
        return parts

    def update_unless_downloaded(self) -> None:
        if self._folder and not has_whole_weights(self._folder):
            self._move_to(self._latest_commit())

    def fetch_small_files(self) -> None:
        """Fetches the configuration and the tokenizer, unless they are here already."""
        if self._folder is None:
            self.matching(["*"])
        self.fetch_if_listed(_SMALL_FILES)
        if not self.has("tokenizer.json"):
            self.fetch_if_known([*OLDER_FILES, TEKKEN_FILE])

    def check_job_is_known(self) -> None:
        """Refuses to guess from a cache that may lack modules.json, which says how a model embeds.

        transformers never fetches that file, and it fetches generation_config.json only for a
        model that it loads to generate.
        """
        if self._sizes is not None or not self.has("config.json"):
            return
        classes = str(read_json(self.folder / "config.json").get("architectures"))
        if (
            self._was_asked_for("modules.json")
            or self.has(".gitattributes")  # only a download of everything brings it
            or "ForSequenceClassification" in classes
            or (GENERATOR_CLASS.search(classes) and self._was_asked_for("generation_config.json"))
        ):
            return
        try:
            self._move_to(self._latest_commit())
            self.matching(["*"])
        except LoadError as error:
            raise LoadError(
                f"the cache may lack the modules.json of {self.name}, which says whether and how "
                f"it embeds ({error}); start it once with a network, or name {self.folder}"
            ) from None
        self.fetch_small_files()

    def delete(self, files: Collection[Path] | None = None) -> int:
        """Deletes these files from the cache, or else the repository. Returns the bytes freed."""
        from huggingface_hub import scan_cache_dir

        cache, folder = scan_cache_dir(self._cache), self.repository_folder.resolve()
        revisions = [r for repo in cache.repos if repo.repo_path == folder for r in repo.revisions]
        # Through the client, since repositories may share a blob.
        names = {path.parent.resolve() / path.name for path in files or ()}
        chosen = [f for r in revisions for f in r.files if files is None or f.file_path in names]
        plan = cache.delete_files(*chosen)
        try:
            plan.execute()
            if files is None:
                shutil.rmtree(folder)
            elif any(path.exists() for path in files):
                raise PermissionError("it is read-only")
        except OSError as error:
            raise LoadError(f"cannot remove {self.name} from {self._cache}: {error}") from None
        return plan.expected_freed_size

    @property
    def repository_folder(self) -> Path:
        return _repository_folder(self._cache, self.name)

    @property
    def is_cached(self) -> bool:
        return self._folder is not None

    def has(self, file: str) -> bool:
        return self._folder is not None and is_file(self._folder / file)

    @property
    def _commit(self) -> str:
        return self._folder.name if self._folder else self._revision

    def _was_asked_for(self, file: str) -> bool:
        """Whether the file is here, or the Hub's client has noted that the commit lacks it."""
        return self.has(file) or is_file(self.folder.parents[1] / ".no_exist" / self._commit / file)

    def _downloaded_gguf(self, tag: str | None) -> _Downloaded | None:
        """The best answer to `tag` among the files of this commit, and of those before it."""
        earlier = recall(self._earlier_commits_key) or []
        folders = [self._folder, *(_cached_folder(self._cache, self.name, c) for c in earlier)]
        found = []
        for folder in filter(None, folders):
            on_disk, listed = weight_files(folder), self._cached_sizes(folder)
            files = listed or on_disk
            exact = None if tag is None else choice.named_exactly(files, tag)
            # Without the list, a near match on disk may stand in for a file that was asked for.
            may_choose = choice.is_gguf_only(files) if tag is None else exact or listed
            models = list(choice.matching(files, tag).values()) if may_choose else []
            if len(models) == 1 and on_disk.keys() >= {*models[0]}:
                is_certain = bool(listed if tag is None else exact)
                found.append(_Downloaded(folder, models[0], is_certain))
        return max(found, key=lambda downloaded: downloaded.is_certain, default=None)

    def _settle_on(self, downloaded: _Downloaded) -> list[str]:
        self._folder, self._sizes = downloaded.folder, self._cached_sizes(downloaded.folder)
        return downloaded.parts

    def _move_to(self, commit: str) -> None:
        """Leaves the cached commit for another. The next download then moves the cache's ref."""
        if self._folder and commit != self._commit:
            earlier = recall(self._earlier_commits_key) or []
            remember(self._earlier_commits_key, list(dict.fromkeys([self._commit, *earlier])))
            self._folder = self._sizes = None

    def _latest_commit(self) -> str:
        if _COMMIT.fullmatch(self._revision) and self._sizes is not None:
            return self._revision
        with explaining_failure(self.name, self._revision, UnknownModelError):
            from huggingface_hub import model_info

            info = model_info(self.name, revision=self._revision, timeout=_TIMEOUT_SECONDS)
            return str(info.sha)

    def _learn_sizes(self) -> None:
        if self._sizes is None:
            self._latest_commit()  # listing has no timeout, so this shows that the Hub answers
            self.matching(["*"])

    def _ask_for_sizes(self, commit: str) -> dict[str, int]:
        with explaining_failure(self.name, self._revision):
            from huggingface_hub import RepoFile, list_repo_tree

            tree = list_repo_tree(self.name, revision=commit, recursive=True)
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        if _COMMIT.fullmatch(commit):
            remember(("files", self.name, commit), sizes)
        return sizes

    def _cached_sizes(self, folder: Path | None) -> dict[str, int] | None:
        """The commit's file sizes from the cache. None if the tool that filled it kept no list."""
        if folder is None:
            return None
        # A commit never changes, and importing the Hub's client would slow every start.
        sizes: dict[str, int] | None = recall(key := ("files", self.name, folder.name))
        if sizes is None:
            from huggingface_hub import errors, get_cached_repo_tree

            with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
                tree = get_cached_repo_tree(self.name, revision=folder.name, cache_dir=self._cache)
                remember(key, sizes := {file.path: file.size for file in tree})
        return sizes


def cache_folder(download_dir: str | None) -> Path:
    from huggingface_hub import constants

    return expand_user(download_dir or constants.HF_HUB_CACHE)


def _repository_folder(cache: Path, name: str) -> Path:
    return cache / f"models--{name.replace('/', '--')}"


def _cached_folder(cache: Path, name: str, revision: str) -> Path | None:
    repository = _repository_folder(cache, name)
    try:
        if not _COMMIT.fullmatch(revision):
            revision = (repository / "refs" / revision).read_text().strip()
        folder = repository / "snapshots" / revision
        return folder if _COMMIT.fullmatch(revision) and folder.is_dir() else None
    except (OSError, ValueError):
        return None

"""Lists the models on this machine: in a folder, the Hugging Face cache and Ollama's store."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.files import reading
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.gguf.mmproj.names import in_repository
from truetoken.checkpoints.ollama_store import ollama_models
from truetoken.errors import LoadError


@dataclass(frozen=True)
class LocalModel:
    name: str
    place: Literal["folder", "cache", "ollama"]
    files: tuple[Path, ...]  # its weights, and any manifest
    path: Path | None = None  # opens the same model with no network, unless its name does
    mmproj: Path | None = None  # a downloaded one, which other models may share

    @property
    def model(self) -> str:
        """What to open it by."""
        return str(self.path) if self.place == "folder" else self.name

    @property
    def num_bytes(self) -> int:
        files = filter(None, (*self.files, self.mmproj))
        return sum(file.stat().st_size for file in files if file.is_file())


def local_models(download_dir: str | None, models_dir: Path | None = None) -> list[LocalModel]:
    """Of several models with one name, the first is kept. Raises LoadError for `models_dir`."""
    by_name: dict[str, LocalModel] = {}
    in_folder = _in_folder(models_dir) if models_dir else ()
    for model in (*in_folder, *cached_models(download_dir), *_in_ollama()):
        by_name.setdefault(model.name, model)
    return list(by_name.values())


def cached_models(download_dir: str | None) -> Iterator[LocalModel]:
    """Each model in the cache that has weights there. A repository's GGUF models count apart."""
    for repository in sorted(hub.cache_folder(download_dir).glob("models--*"), key=_by_name):
        with suppress(OSError, LoadError):  # it is being deleted, or is not ours to read
            yield from _in_repository(repository)


def _in_repository(repository: Path) -> Iterator[LocalModel]:
    name, seen = repository.name.removeprefix("models--").replace("--", "/"), set()
    main = repository / "refs" / "main"
    commit = main.read_text(errors="replace").strip() if main.is_file() else None
    snapshots = [path for path in repository.glob("snapshots/*") if path.is_dir()]
    snapshots.sort(key=lambda path: (path.name == commit, path.stat().st_mtime), reverse=True)
    # A repository's GGUF files may have been downloaded at different commits.
    for folder in snapshots:
        on_disk = layouts.weight_files(folder)
        for tag, parts in choice.models_among(on_disk).items():
            if tag not in seen:
                seen.add(tag)
                files, mmproj = tuple(folder / part for part in parts), None
                with suppress(LoadError):
                    mmproj = next((folder / f for f in in_repository(parts[0], on_disk)), None)
                yield LocalModel(f"{name}:{tag}", "cache", files, files[0], mmproj)
    if snapshots and (files := _saved_weights(snapshots[0])):
        yield LocalModel(name, "cache", files, snapshots[0])


def _in_folder(folder: Path) -> Iterator[LocalModel]:
    """GGUF files by their names without the extension, and checkpoints by their folders' paths."""
    with reading(folder):
        paths = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_by_name)
    for path in paths:
        with suppress(OSError, LoadError):
            if path.is_dir():
                yield from _in_subfolder(path, path.name)
    yield from _gguf_files(paths)


def _in_subfolder(folder: Path, name: str) -> Iterator[LocalModel]:
    """LM Studio and `hf download --local-dir` keep a model as far down as OWNER/REPO/."""
    paths = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_by_name)
    yield from _gguf_files(paths)
    if files := _saved_weights(folder):
        yield LocalModel(name, "folder", files, folder)
    elif "/" not in name:
        for path in filter(Path.is_dir, paths):
            yield from _in_subfolder(path, f"{name}/{path.name}")


def _gguf_files(paths: list[Path]) -> Iterator[LocalModel]:
    for path in paths:
        for parts in choice.models_among([path.name]).values():
            if parts[0] == path.name and path.is_file():
                files = tuple(path.with_name(part) for part in parts)
                yield LocalModel(choice.stem_of(path.name), "folder", files, path)


def _saved_weights(folder: Path) -> tuple[Path, ...]:
    names = layouts.weight_files(folder)
    return tuple(folder / name for name in sorted(names) if not name.endswith(".gguf"))


def _in_ollama() -> Iterator[LocalModel]:
    for model in ollama_models():
        files, mmproj = [model.manifest], None
        with suppress(LoadError):
            files.append(model.weights())
            mmproj = model.projector()
        yield LocalModel(model.name, "ollama", tuple(files), mmproj=mmproj)


def _by_name(path: Path) -> str:
    return path.name.lower()

"""Finds a model's mmproj file in its folder, which may hold other models and their towers too."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.gguf.header import Header, read_header
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.mmproj import names
from truetoken.checkpoints.gguf.mmproj.projectors import translate_mmproj
from truetoken.checkpoints.gguf.mmproj.translation import TextModel, architecture_keys
from truetoken.errors import LoadError

_USUAL_HEADER_BYTES = 256 << 10  # an mmproj file has no vocabulary


@dataclass(frozen=True)
class _Candidate:
    path: Path
    file_name: str  # of the model, as the file's name gives it; it may be empty
    given_name: str  # as its metadata does
    fits: bool

    @property
    def names(self) -> set[str]:
        return {self.file_name, self.given_name} - {""}


def read_mmproj(path: Path) -> Header:
    return read_header(path, _USUAL_HEADER_BYTES)


def mmproj_beside(text: TextModel) -> Header | None:
    """Raises LoadError if a file may be the model's, and nothing shows that it is."""
    model = text.header.path
    folder, files = model.parent, _gguf_files(model.parent)
    # The parts of a large model are published in a folder that is named after their type.
    if not names.mmprojs_among(files) and _is_named_after_type(folder):
        folder, files = folder.parent, _gguf_files(folder.parent)
    candidates = [_examine(folder / file, text) for file in names.mmprojs_among(files)]
    if not candidates:
        return None
    others = [folder / file for file in names.other_models(model.name, files)]
    own = _own(text, candidates, others)
    own = [each for each in own if each.fits] or own[:1]  # whose fault is then reported
    if len({e.file_name for e in own} - {""}) > 1 or len({e.given_name for e in own} - {""}) > 1:
        raise names.in_doubt(each.path.name for each in own)
    return read_mmproj(own[0].path) if own else None


def _own(text: TextModel, candidates: list[_Candidate], others: Sequence[Path]) -> list[_Candidate]:
    """Those that the best evidence gives to the model: a file's name, metadata, or its sizes."""
    file_name, given_name = names.model_named_by(text.header.path.name), _given_name(text.header)
    if named := [each for each in candidates if each.file_name == file_name != ""]:
        return named
    taken = {names.model_named_by(path.name) for path in others} - {""}
    free = [each for each in candidates if each.file_name not in taken]
    if named := [each for each in free if each.names & {file_name, given_name}]:
        return named
    free = [each for each in free if not each.names & taken]
    unnamed = [each for each in free if not each.names]
    if not (fitting := [each for each in free if each.fits]):
        return [] if others else unnamed
    # Sizes alone do not tell a model from another that was trained from the same start.
    if any(each.names for each in fitting) or any(_is_alike(path, text) for path in others):
        raise names.in_doubt(each.path.name for each in fitting)
    return fitting


def _examine(path: Path, text: TextModel) -> _Candidate:
    given_name, fits = "", False
    with suppress(LoadError):
        given_name = _given_name(header := read_mmproj(path))
        fits = bool(translate_mmproj(header, text))
    return _Candidate(path, names.model_named_by(path.name), given_name, fits)


def _given_name(header: Header) -> str:
    keys = Metadata(header.path, header.metadata, "general.")
    in_parts = " ".join(keys.text(key, "") for key in ("basename", "finetune"))
    return names.plain_name(keys.text("name", "") or in_parts)


def _is_alike(model: Path, text: TextModel) -> bool:
    """Whether a tower that fits `text` may fit `model` too."""
    try:
        keys = architecture_keys(read_header(model))
        width = keys.count("embedding_length", 0)
    except LoadError:
        return True
    return (keys.prefix, width) == (text.keys.prefix, text.config["hidden_size"])


def _is_named_after_type(folder: Path) -> bool:
    return choice.quantization_in(folder.name) == folder.name.upper() != ""


def _gguf_files(folder: Path) -> list[str]:
    try:
        paths = [path for path in folder.iterdir() if path.suffix.lower() == ".gguf"]
    except OSError:  # a file can be readable in a folder that cannot be listed
        return []
    return [path.name for path in paths if not path.name.startswith(".")]

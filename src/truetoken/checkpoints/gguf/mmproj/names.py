"""What the names of files say of which mmproj file is a model's."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from truetoken.checkpoints.gguf import choice
from truetoken.errors import LoadError, setting

NAME_THE_FILE = f"give the file with {setting('mmproj')}"
# Published towers are bfloat16, so that type loses nothing, and is half the size of float32.
_BEST_TYPES = ("BF16", "F16", "FP16", "F32", "FP32", "", "Q8_0")
# Converters name a model after its folder, which may be called anything. `i1` marks a method of
# quantising.
_NO_NAMES = {"mmproj", "model", "models", "gguf", "ggml", "hf", "merged", "output", "i1"}


def mmprojs_among(files: Iterable[str]) -> list[str]:
    """The mmproj files, with the best types first."""

    def rank(file: str) -> tuple[int, str]:
        kind = choice.quantization_in(PurePosixPath(file).name)
        return _BEST_TYPES.index(kind) if kind in _BEST_TYPES else len(_BEST_TYPES), file

    return sorted((f for f in files if re.search(r"mmproj[^/]*\.gguf$", f, re.I)), key=rank)


def plain_name(text: str) -> str:
    """A model's name without its type, case or punctuation. It is empty if it names no model."""
    words = re.findall(r"[^\W_]+", choice.without_quantization(text).lower())
    return "".join(word for word in words if word not in _NO_NAMES)


def model_named_by(file: str) -> str:
    return plain_name(choice.stem_of(file))


def other_models(model: str, files: Iterable[str]) -> list[str]:
    """The first parts of the models among `files`, but for `model` in any of its types."""
    firsts = (parts[0] for parts in choice.models_among(files).values())
    return [file for file in firsts if model_named_by(file) != model_named_by(model)]


def in_repository(model: str, files: Collection[str]) -> list[str]:
    """The model's mmproj in each of its types, the best first. Raises LoadError if in doubt.

    A repository's owner has put its files together, so the tower of its only model is that one's.
    """
    everywhere, folder = mmprojs_among(files), PurePosixPath(model).parent
    others = other_models(model, files)
    if own := [file for file in everywhere if model_named_by(file) == model_named_by(model) != ""]:
        return [file for file in own if PurePosixPath(file).parent == folder] or own
    taken = set(map(model_named_by, others)) - {""}
    free = [file for file in everywhere if model_named_by(file) not in taken]
    if beside := [file for file in free if PurePosixPath(file).parent == folder]:
        free, others = beside, [file for file in others if PurePosixPath(file).parent == folder]
    if free and (others or len(set(map(model_named_by, free))) > 1):
        raise in_doubt(free)
    return free


def in_doubt(candidates: Iterable[str]) -> LoadError:
    return LoadError(
        f"nothing shows which mmproj file is its own, if any: {', '.join(sorted(candidates))}; "
        + NAME_THE_FILE
    )

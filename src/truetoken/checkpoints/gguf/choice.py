"""Which of the GGUF files in a folder or a repository are the model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from truetoken.errors import LoadError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE | re.ASCII)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?(?:16|32)|[MN][XV]FP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
# Vision towers, draft heads and importance matrices lie beside the models.
_COMPANION = re.compile(
    r"mmproj|^(mtp|eagle3?|dflash|dspark)[-_.]|imatrix\w*\.gguf$", re.IGNORECASE
)
# Beside other models, these are drafts. Alone, they are models that include their draft heads.
_MAY_BE_DRAFT = re.compile(r"(^|[-_./])(mtp|eagle3|dflash|dspark)[-_./]", re.IGNORECASE)


def parts_of(file: str) -> list[str]:
    """The names of all the parts that `file` is one of."""
    part = _PART.search(file)
    if part is None:
        return [file]
    before, after = file[: part.start(1)], file[part.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, max(1, int(part[2])) + 1)]


def stem_of(file: str) -> str:
    """A file's name without its extension, and without its number if it is a part."""
    return PurePosixPath(_PART.sub("", file)).stem


def quantization_in(file: str) -> str:
    """The type that a file's name gives, such as `Q4_K_M`. It may be empty."""
    found = _QUANTIZATION.findall(_PART.sub("", file))
    return found[-1].upper() if found else ""


def without_quantization(name: str) -> str:
    return _QUANTIZATION.sub("", name)


def models_among(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each model, by its shortest unambiguous tag: `Q4_K_M`, or else its name."""
    firsts = {
        _PART.sub(r"-00001-of-\2", file)
        for file in files
        if file.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(file).name)
    }
    firsts = {file for file in firsts if not _MAY_BE_DRAFT.search(file)} or firsts
    by_type = defaultdict(list)
    for first in sorted(firsts):
        by_type[quantization_in(first)].append(first)
    return {
        tag if tag and len(group) == 1 else _PART.sub("", first): parts_of(first)
        for tag, group in by_type.items()
        for first in group
    }


def is_gguf_only(files: Collection[str]) -> bool:
    """Whether these hold a GGUF model, and no weights for transformers that would come first."""
    saved = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
    return bool(models_among(files)) and not any(map(saved.fullmatch, files))


def named_exactly(files: Collection[str], tag: str) -> list[str] | None:
    """The parts of the model whose type or file's name is `tag`, whatever other files there are."""
    wanted = tag.lower()
    for file in files:
        if wanted in (file.lower(), _PART.sub("", file).lower()) and wanted.endswith(".gguf"):
            return parts_of(file)
    certain = [file for file in files if not _MAY_BE_DRAFT.search(file)]
    return models_among(certain).get(tag.upper())


def matching(files: Collection[str], tag: str | None) -> dict[str, list[str]]:
    """The models that `tag` may mean. It is a type, a file's name, or whole words of one."""
    models = models_among(files)
    if tag is None:
        return models
    if parts := named_exactly(files, tag) or models.get(tag.upper()):
        return {tag: parts}
    words = re.compile(rf"(^|[-./]){re.escape(tag.lower())}($|[-./])")
    return {n: p for n, p in models.items() if words.search(_PART.sub("", p[0]).lower())}


def choose_gguf(source: str, sizes: Mapping[str, int], tag: str | None) -> list[str]:
    """The parts of the one model meant, among files of these sizes. Raises LoadError."""
    found = matching(sizes, tag)
    if len(found) == 1:
        (parts,) = found.values()
        if missing := [part for part in parts if part not in sizes]:
            raise LoadError(f"{source} is incomplete: {missing[0]} is missing")
        return parts
    offered = found or models_among(sizes)
    if not offered:
        raise LoadError(f"{source} has no GGUF model" + (f" to choose :{tag} from" if tag else ""))
    totals = {name: sum(sizes.get(part, 0) for part in parts) for name, parts in offered.items()}
    listing = ", ".join(
        f"{name} ({totals[name] / 2**20:,.0f} MiB)"
        for name in sorted(totals, key=totals.__getitem__)
    )
    example = "Q4_K_M" if "Q4_K_M" in offered else next(iter(offered))
    problem = "has several GGUF files" if found else f"has no GGUF file for {tag!r:.80}"
    raise LoadError(f"{source} {problem}; choose one, as in {source}:{example}, from {listing}")

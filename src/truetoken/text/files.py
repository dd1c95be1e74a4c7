"""Reads the tokenizer's files in a checkpoint folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import tokenizers
import xxhash

from truetoken.errors import LoadError, UnsupportedModelError, setting
from truetoken.text import tekken
from truetoken.text.tokenizer_settings import add_listed_tokens, with_prefix_space

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# What a tokenizer is built from where there is no tokenizer.json.
OLDER_FILES = ("vocab.*", "merges.txt", "*.model", "*.spm", "*tiktoken")
TEKKEN_FILE = "tekken.json"


def read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what only the older special_tokens_map.json names."""
    older = _read_json(folder / "special_tokens_map.json")
    config = _read_json(folder / "tokenizer_config.json")
    if _has_only_tekken(folder):
        older = tekken.TEKKEN_SPECIAL_TOKENS | older
    return config | {name: token for name, token in older.items() if config.get(name) is None}


def read_backend(
    folder: Path, config: Mapping[str, Any], model_type: object
) -> tokenizers.Tokenizer:
    """Builds the `tokenizers.Tokenizer` from the folder's files.

    Raises UnsupportedModelError for an older format that only transformers can convert.
    """
    file, build = _choose_reader(folder, config, model_type)
    try:
        backend = build(folder, config)
    except Exception as error:  # tokenizers raises nothing narrower
        raise _unreadable(folder / file, error) from None
    with _reading_settings(folder):
        backend = with_prefix_space(backend, config, model_type)
    add_tokens_of(folder, config, backend)
    return set_to_encode_whole(backend)


def add_tokens_of(folder: Path, config: Mapping[str, Any], backend: tokenizers.Tokenizer) -> None:
    """Adds the tokens that the folder's settings list and the vocabulary lacks."""
    with _reading_settings(folder):
        add_listed_tokens(backend, config, _read_json(folder / "added_tokens.json"))


@contextmanager
def _reading_settings(folder: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"its added or special tokens are not valid ({error!r})"
        raise _unreadable(folder / "tokenizer_config.json", reason) from None


def set_to_encode_whole(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Turns off what would cut, pad or vary a text's tokens."""
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if (processor := backend.post_processor) is not None:
        _keep_spaces_in_offsets(processor)
        backend.post_processor = processor
    return backend


def digest(folder: Path, *settings: object) -> str:
    """A hash of the vocabulary's files, and of `settings`, which were read from the others.

    A file that is not used must not count: any program may add one to the Hub's cache.
    """
    hashed = xxhash.xxh3_64(json.dumps(settings, sort_keys=True).encode())
    whole = folder / (TEKKEN_FILE if _has_only_tekken(folder) else "tokenizer.json")
    older = [folder / name for name in ("vocab.json", "merges.txt", "vocab.txt")]
    for path in [whole] if whole.is_file() else filter(Path.is_file, older):
        try:
            hashed.update(xxhash.xxh3_64_digest(path.read_bytes()))
        except OSError as error:
            raise _unreadable(path, error) from None
    return hashed.hexdigest()


def name_special_tokens(
    config: Mapping[str, Any],
    model_config: Mapping[str, Any],
    piece_of: Callable[[int], str | None],
) -> dict[str, str]:
    """Special tokens by role. The model's ids fill roles that the config omits, not null ones."""
    extra = config.get("extra_special_tokens")
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, Mapping) else {}
    for name in ("bos_token", "eos_token", "pad_token"):
        token_id = model_config.get(f"{name}_id")
        if token_id is None:
            token_id = (model_config.get("text_config") or {}).get(f"{name}_id")
        if isinstance(token_id, list):
            token_id = next(iter(token_id), None)
        if name not in named and isinstance(token_id, int) and token_id >= 0:
            named[name] = piece_of(token_id)
    return {name: text for name, token in named.items() if (text := _token_text(token))}


def read_chat_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Templates by name; an unnamed one is "default". Files of their own win over the config."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    stored = config.get("chat_template")
    stored = stored or _read_json(folder / "chat_template.json").get("chat_template") or {}
    try:
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        templates = {"default": stored} if isinstance(stored, str) else dict(stored)
    except (KeyError, TypeError, ValueError):
        raise LoadError(f"The chat_template in {folder} is no text or named list.") from None
    return templates | {name: _read_text(path) for name, path in paths.items()}


def _keep_spaces_in_offsets(processor: Any) -> None:
    """Turns off `trim_offsets`, since a token's leading space is part of its text."""
    if isinstance(processor, tokenizers.processors.Sequence):
        for step in cast("Iterable[Any]", processor):
            _keep_spaces_in_offsets(step)
    elif hasattr(processor, "trim_offsets"):
        processor.trim_offsets = False


def _choose_reader(
    folder: Path, config: Mapping[str, Any], model_type: object
) -> tuple[str, Callable[[Path, Mapping[str, Any]], tokenizers.Tokenizer]]:
    """The vocabulary file to read, and its reader.

    The older files omit the rules for splitting and special tokens, so their family must be known.
    """
    if (folder / "tokenizer.json").is_file():
        return "tokenizer.json", _read_whole
    if _has_only_tekken(folder):
        return TEKKEN_FILE, _read_tekken
    family = str(config.get("tokenizer_class") or model_type or "gpt2")
    family = family.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if family == "gpt2" and all((folder / f).is_file() for f in ("vocab.json", "merges.txt")):
        return "vocab.json", _join_bpe
    if family in ("bert", "distilbert") and (folder / "vocab.txt").is_file():
        return "vocab.txt", _read_wordpiece
    if "auto_map" in config or any(any(folder.glob(pattern)) for pattern in OLDER_FILES):
        raise UnsupportedModelError(
            f"{folder} has no tokenizer.json; load the tokenizer with transformers and call "
            f"save_pretrained to write one, or name another with {setting('tokenizer')}"
        )
    raise LoadError(
        f"{folder} has no tokenizer.json and no other tokenizer files; "
        f"name the model that it was trained from with {setting('tokenizer')}"
    )


def _has_only_tekken(folder: Path) -> bool:
    others = (path for pattern in ("tokenizer.json", *OLDER_FILES) for path in folder.glob(pattern))
    return (folder / TEKKEN_FILE).is_file() and not any(others)


def _read_tekken(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    return tekken.build_tekken(json.loads((folder / TEKKEN_FILE).read_bytes()))


def _read_whole(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return backend


def _join_bpe(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id(end := "<|endoftext|>") is not None:
        backend.add_special_tokens([end])
    if config.get("add_bos_token"):
        add_listed_tokens(backend, config, _read_json(folder / "added_tokens.json"))
        bos = _token_text(config.get("bos_token")) or end
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return backend


def _read_wordpiece(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    roles = {
        role: _token_text(config.get(f"{role}_token")) or f"[{role.upper()}]"
        for role in ("unk", "sep", "pad", "cls", "mask")
    }
    model = tokenizers.models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=roles["unk"])
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens(list(roles.values()))
    ends: Any = [(roles[role], backend.token_to_id(roles[role])) for role in ("sep", "cls")]
    backend.post_processor = tokenizers.processors.BertProcessing(*ends)
    return backend


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, Mapping) else token
    return text if isinstance(text, str) else None


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(_read_text(path))
    except ValueError as error:
        raise _unreadable(path, error) from None
    if not isinstance(content, dict):
        raise _unreadable(path, "it holds no JSON object")
    return content


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, reason: object) -> LoadError:
    return LoadError(f"Cannot read {path}: {' '.join(str(reason).split())}")

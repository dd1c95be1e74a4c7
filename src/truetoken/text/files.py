"""Reads the tokenizer's files in a checkpoint folder."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import tokenizers

from truetoken.errors import LoadError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what only the older special_tokens_map.json names."""
    older = _read_json(folder / "special_tokens_map.json")
    config = _read_json(folder / "tokenizer_config.json")
    return config | {name: token for name, token in older.items() if config.get(name) is None}


def read_backend(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """The tokenizer itself, set to encode a text whole and always alike."""
    path = folder / "tokenizer.json"
    is_split = not path.is_file()
    if is_split and not ((folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()):
        raise LoadError(
            f"{folder} has no tokenizer.json; load the tokenizer with transformers "
            "and call save_pretrained to write one."
        )
    try:
        backend = (
            _join_bpe(folder, config) if is_split else tokenizers.Tokenizer.from_file(str(path))
        )
    except Exception as error:  # tokenizers raises nothing narrower
        raise _unreadable(folder / "vocab.json" if is_split else path, error) from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if (processor := backend.post_processor) is not None:
        _keep_spaces_in_offsets(processor)
        backend.post_processor = processor
    return backend


def describe_steps(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The steps round the model as tokenizer.json has them, without writing out the vocabulary."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(empty, step, getattr(backend, step))
    steps: dict[str, Any] = json.loads(empty.to_str())
    return steps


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
    """Trimmed offsets leave out a token's leading space, which is part of its text."""
    if isinstance(processor, tokenizers.processors.Sequence):
        for step in cast("Iterable[Any]", processor):
            _keep_spaces_in_offsets(step)
    elif hasattr(processor, "trim_offsets"):
        processor.trim_offsets = False


def _join_bpe(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """GPT-2's older pair of files. They omit the splitting rule, so other families are refused."""
    family = str(config.get("tokenizer_class") or "GPT2Tokenizer")
    if not family.startswith("GPT2Tokenizer"):
        raise ValueError(f"a {family} needs its tokenizer.json")
    model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend = tokenizers.Tokenizer(model)
    prefix_space = bool(config.get("add_prefix_space"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    added = config.get("added_tokens_decoder") or {}
    for token_id in sorted(added, key=int):
        flags = {flag: added[token_id][flag] for flag in _TOKEN_FLAGS if flag in added[token_id]}
        backend.add_tokens([tokenizers.AddedToken(added[token_id]["content"], **flags)])
    older = _read_json(folder / "added_tokens.json")
    backend.add_tokens([t for t in sorted(older, key=older.__getitem__) if not added])
    named = {"eos_token": "<|endoftext|>", **config}
    specials = name_special_tokens(named, {}, backend.id_to_token)
    backend.add_special_tokens([t for t in specials.values() if backend.token_to_id(t) is not None])
    if config.get("add_bos_token"):
        bos = specials.get("bos_token", "<|endoftext|>")
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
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

"""What a checkpoint's other tokenizer files add to tokenizer.json, as transformers reads them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from truetoken.text.pieces import describe_steps, steps_of

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that gives new ids

# For these, transformers takes the spaces of tokenizer.json as they are.
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_PLAIN_MODEL_TYPES = ("mistral", "ministral", "ministral3", "phi3", "phimoe", "llava", "jamba")


def add_listed_tokens(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], older: Mapping[str, int]
) -> None:
    """Adds the tokens that `config`, or else added_tokens.json, lists, at the next ids."""
    known = backend.get_added_tokens_decoder()
    named = {token.content: token for token in _named_tokens(config)}
    if "added_tokens_decoder" in config:
        listed = {int(i): _token(token) for i, token in config["added_tokens_decoder"].items()}
    else:
        listed = {i: named.get(text) or AddedToken(text) for text, i in older.items()} | known
    new = [token for i, token in sorted(listed.items()) if repr(token) != repr(known.get(i))]
    texts = {token.content for token in (*known.values(), *new)}
    new += [token for text, token in named.items() if text not in texts]
    for token in new:
        token.special = token.special or token.content in named
    if new:
        backend.add_tokens(new)


def with_prefix_space(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], model_type: object
) -> tokenizers.Tokenizer:
    """Applies `add_prefix_space` and `legacy`, which say where a text gains a leading space."""
    family = str(config.get("tokenizer_class") or "")
    if family.startswith(_PLAIN_CLASSES) or model_type in _PLAIN_MODEL_TYPES:
        return backend
    wanted, legacy = config.get("add_prefix_space"), config.get("legacy")
    steps = describe_steps(backend)
    splitting = {step["type"]: step for step in steps_of(steps["pre_tokenizer"])}
    if "ByteLevel" in splitting:
        if not family.startswith("Llama") and wanted == (
            not splitting["ByteLevel"]["add_prefix_space"]
        ):
            _set_byte_level_space(backend, bool(wanted))
        return backend
    prepends = any(step["type"] == "Prepend" for step in steps_of(steps["normalizer"]))
    is_llama = family.startswith(("Llama", "CodeLlama")) or (prepends and not family)
    if not is_llama or not getattr(backend.model, "byte_fallback", False):
        return backend
    current = "always" if prepends else splitting.get("Metaspace", {}).get("prepend_scheme")
    if wanted is False:
        scheme: Any = "never"
    elif legacy is not None:
        scheme = "always" if legacy else "first"
    else:
        scheme = "first" if wanted and current == "never" else current
    return backend if scheme == current else _with_metaspace(backend, scheme)


def _set_byte_level_space(backend: tokenizers.Tokenizer, wanted: bool) -> None:
    splitter: Any = backend.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = wanted
    elif wanted:  # ByteLevel's own flag would put a space before each piece of an earlier split
        space = pre_tokenizers.Metaspace(" ", prepend_scheme="always", split=False)
        splitter = pre_tokenizers.Sequence([space, *splitter])
    else:
        for step in splitter:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = False
    backend.pre_tokenizer = splitter


def _with_metaspace(backend: tokenizers.Tokenizer, scheme: str) -> tokenizers.Tokenizer:
    """A copy with a Metaspace pre-tokenizer in place of the normalizer.

    The tokenizer is rebuilt whole, because added tokens are matched in their normalized form.
    """
    spec = json.loads(backend.to_str())
    spec["normalizer"] = None
    spec["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": scheme,
        "split": False,
    }
    rebuilt: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    rebuilt.decoder = sentencepiece_decoder(dummy_space=scheme != "never")
    return rebuilt


def sentencepiece_decoder(*, dummy_space: bool) -> Any:
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if dummy_space else steps)


def _named_tokens(config: Mapping[str, Any]) -> Iterator[AddedToken]:
    roles = [f"{role}_token" for role in _ROLES]
    roles += [key for key in config if key.endswith("_token") and key not in roles]
    extra = config.get("extra_special_tokens")
    by_role = list(extra.values()) if isinstance(extra, Mapping) else []
    unnamed = (
        extra if extra and isinstance(extra, list) else config.get("additional_special_tokens")
    )
    for token in (*map(config.get, roles), *by_role, *(unnamed or ())):
        if token and isinstance(token, str):
            yield AddedToken(token, special=True)
        elif isinstance(token, Mapping) and token.get("content"):
            yield _token({**token, "special": True})


def _token(entry: Mapping[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{f: entry[f] for f in _TOKEN_FLAGS if f in entry})

"""How byte-level BPE splits a text, by the name in `tokenizer.ggml.pre`.

A file gives only the name. Each entry is what the tokenizer.json behind that name does.
"""

from dataclasses import dataclass, replace
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    nfc: bool = False
    whole_words: bool = False  # a piece that is in the vocabulary is not built up from merges
    adds_bos: bool = False  # where the file does not say

    def pre_tokenizer(self) -> Any:
        splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"


def _words(digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS) -> tuple[str]:
    """GPT-4's pattern, and its relatives."""
    return (f"{_SUFFIX}|{_LEAD}{letters}|{digits}|{symbols}|{_SPACES}",)


def _cased_words(digits: str, suffix: str = "") -> tuple[str]:
    """GPT-4o's pattern, in which a capital starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_LLAMA3 = Splitting(_words(_THREE_DIGITS), whole_words=True)
_TEKKEN = Splitting(_cased_words(_DIGIT), whole_words=True, adds_bos=True)
_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling jais": Splitting(
        (_GPT2,)
    ),
    "roberta-bpe": Splitting((_GPT2,), adds_bos=True),
    "mpt olmo modern-bert": Splitting((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "command-r": Splitting((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": replace(_LLAMA3, adds_bos=True),
    "smaug-bpe glm4 glm5": _LLAMA3,
    "dbrx chatglm-bpe": replace(_LLAMA3, whole_words=False),
    "minicpm5": Splitting((_THREE_DIGITS, *_words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez": Splitting(_words(_DIGIT), nfc=True),
    "stablelm2 kormo hunyuan solar-open grok-2": Splitting(_words(_DIGIT)),
    "qwen35": Splitting(
        _words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), nfc=True
    ),
    "seed-coder": Splitting(_words(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+"), nfc=True),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(
        _TEKKEN, patterns=_cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")
    ),
    "gpt-4o llama4 kanana2": Splitting(
        _cased_words(_THREE_DIGITS, f"{_SUFFIX}?"), whole_words=True
    ),
    "deepseek-coder": Splitting(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
    "deepseek-v3 hunyuan-dense": Splitting(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
}
SPLITTINGS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}

"""From a vocabulary's pieces to their bytes, by the decoder that tokenizer.json describes."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import tokenizers

from truetoken.errors import LoadError

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@cache
def byte_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level piece stands for.

    A printable byte is shown as itself, and the others are numbered from U+0100.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {chr(b): b for b in printable} | {chr(0x100 + n): b for n, b in enumerate(others)}


@dataclass(frozen=True, kw_only=True)
class PieceDecoder:
    """The rules that turn one piece into its bytes, whatever its neighbours are."""

    byte_level: bool = False
    byte_fallback: bool = False  # `<0xNN>` is that byte
    replacements: tuple[tuple[str, str], ...] = ()
    continuation: str | None = None  # WordPiece: a piece without this prefix follows a space
    dummy_space: bool = False  # a text's first piece has a space that the text itself lacks

    @classmethod
    def from_decoder(cls, decoder: Mapping[str, Any]) -> "PieceDecoder":
        rules: dict[str, Any] = {}
        replacements = []
        for step in steps_of(decoder):
            match step:
                case {"type": "ByteLevel"}:
                    rules["byte_level"] = True
                case {"type": "ByteFallback"}:
                    rules["byte_fallback"] = True
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    replacements.append((old, new))
                case {"type": "Metaspace", "replacement": mark}:
                    replacements.append((mark, " "))
                    rules["dummy_space"] = step.get("prepend_scheme") != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                    rules["dummy_space"] = bool(count)
                case {"type": "WordPiece", "prefix": prefix}:
                    rules.update(continuation=prefix, dummy_space=True)
                case {"type": "BPEDecoder", "suffix": suffix}:
                    replacements.append((suffix, " "))
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise LoadError(f"The tokenizer's decoder step {step} is not supported.")
        return cls(replacements=tuple(replacements), **rules)

    def piece_bytes(self, piece: str) -> bytes:
        """The bytes of a piece of the model's own vocabulary."""
        if self.byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self.byte_level:
            alphabet = byte_alphabet()
            if all(char in alphabet for char in piece):
                return bytes(alphabet[char] for char in piece)
        return self.text_bytes(piece)

    def text_bytes(self, piece: str) -> bytes:
        """The bytes of a piece that is written as text, as added tokens are."""
        for old, new in self.replacements:
            piece = piece.replace(old, new)
        if self.continuation is not None:
            continues = piece.startswith(self.continuation) and piece != self.continuation
            piece = piece.removeprefix(self.continuation) if continues else " " + piece
        return piece.encode()


def describe_steps(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The steps round the model as tokenizer.json has them, without writing out the vocabulary."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(empty, step, getattr(backend, step))
    steps: dict[str, Any] = json.loads(empty.to_str())
    return steps


def steps_of(component: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of a normalizer, a pre-tokenizer or a decoder, with sequences flattened."""
    if component is not None and component["type"] != "Sequence":
        yield component
    elif component is not None:
        for key in ("normalizers", "pretokenizers", "decoders"):
            for step in component.get(key, ()):
                yield from steps_of(step)

"""BERT's WordPiece tokenizer, from the form in which llama.cpp's converter stores it."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.special_tokens import Kind

_WORD_START = "▁"


def wordpiece_spellings(stored: Sequence[str], kinds: Sequence[int]) -> list[str]:
    """The vocabulary's own pieces. The file marks those that start a word, and BERT the others."""

    def spelling(piece: str, kind: int) -> str:
        # Older converters left every token in brackets as it was.
        if kind in (Kind.CONTROL, Kind.UNKNOWN) or (piece[:1], piece[-1:]) == ("[", "]"):
            return piece
        return piece[1:] if piece.startswith(_WORD_START) and piece != _WORD_START else f"##{piece}"

    return list(map(spelling, stored, kinds))


def build_wordpiece(ids: dict[str, int], unknown: str, keys: Metadata) -> tokenizers.Tokenizer:
    """`keys` are those under tokenizer.ggml."""
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    # Older files do not say whether the model is cased, but its vocabulary does.
    lowercase = keys.flag("normalizer.lowercase", "A" not in ids)
    strip_accents = keys.flag("normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend

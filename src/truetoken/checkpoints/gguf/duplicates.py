"""Tells apart the ids of a GGUF vocabulary that share a piece, which a tokenizer cannot hold."""

from collections import Counter
from collections.abc import Sequence

from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.special_tokens import Kind

_BYTE_ORDER_MARK = "\ufeff"


def rename_duplicates(pieces: list[str], kinds: Sequence[int], keys: Metadata) -> dict[int, int]:
    """Leaves each piece to one id, and returns the other ids, each with the id whose text it has.

    A converter that strips byte order marks makes such pairs. Where the merges still join the mark
    to the piece, the other id gets its mark back, and is no alias.
    """
    counts, is_byte_level = Counter(pieces), keys.text("model") == "gpt2"
    merges = set(keys.texts("merges")) if "merges" in keys else set()
    groups: dict[str, list[int]] = {}
    for token_id, piece in enumerate(pieces):
        if counts[piece] > 1:
            groups.setdefault(piece, []).append(token_id)
    aliases = {}
    for piece, ids in groups.items():
        # The earlier of two merged pieces is the more frequent. SentencePiece numbers single
        # characters after all merged pieces.
        if len(piece) == 1 and not is_byte_level:
            ids.reverse()
        kept, *others = sorted(
            ids, key=lambda i: (kinds[i] != Kind.CONTROL, kinds[i] == Kind.UNUSED)
        )
        for token_id in others:
            name = _BYTE_ORDER_MARK + piece
            if name in counts or f"{_BYTE_ORDER_MARK} {piece}" not in merges:
                name, aliases[token_id] = f"{_BYTE_ORDER_MARK}{token_id}{name}", kept
            pieces[token_id], counts[name] = name, 1
    return aliases

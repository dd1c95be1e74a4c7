"""Measures a long text in pieces, since tokenising takes hundreds of bytes for each character."""

import math
from collections.abc import Iterator

from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer

# A text this short is tokenised even if it cannot fit, so that the refusal gives its true length.
ALWAYS_COUNTED_CHARS = 100_000
_PIECE_CHARS = 32_768
_TOKENS_PER_SEAM = 16  # more than cutting a text in two adds to its tokens


def fewest_tokens(tokenizer: Tokenizer, text: str, most: float = math.inf) -> int:
    """How many tokens the text has at least. Counting ends once they pass `most`."""
    count = 0
    for _, count in _running_counts(tokenizer, text, from_end=False):
        if count > most:
            break
    return count


def span_for_tokens(
    tokenizer: Tokenizer, text: str, count: int, *, at_end: bool
) -> tuple[int, int]:
    """The part of the text that holds its first `count` tokens, or its last.

    It has one piece to spare, so that the cut is too far from those tokens to change them.
    """
    counts = _running_counts(tokenizer, text, from_end=at_end)
    size = next((size + _PIECE_CHARS for size, found in counts if found > count), len(text))
    return (max(len(text) - size, 0), len(text)) if at_end else (0, size)


def _running_counts(
    tokenizer: Tokenizer, text: str, *, from_end: bool
) -> Iterator[tuple[int, int]]:
    """After each piece: the characters so far, and the fewest tokens that they have."""
    count = _TOKENS_PER_SEAM
    for done in range(0, len(text), _PIECE_CHARS):
        stop_if_abandoned()
        size = done + _PIECE_CHARS
        piece = text[-size : len(text) - done] if from_end else text[done:size]
        count += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_SEAM
        yield size, count

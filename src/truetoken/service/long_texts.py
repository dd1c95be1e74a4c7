"""Measures a long text in pieces, since tokenising takes hundreds of bytes for each character."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer

# A text this short is tokenised even if it cannot fit, so that the refusal gives its true length.
ALWAYS_COUNTED_CHARS = 100_000
_PIECE_CHARS = 32_768
_TOKENS_PER_SEAM = 16  # more than cutting a text in two adds to its tokens

Encode = Callable[[str], list[int]]  # adds no special tokens


def plain_encoder(tokenizer: Tokenizer) -> Encode:
    return partial(tokenizer.encode, add_special_tokens=False)


def fewest_tokens(tokenizer: Tokenizer, text: str, most: float = math.inf) -> int:
    """How many tokens the text has at least. Counting ends once they pass `most`."""
    count = 0
    for _, count in _running_counts(plain_encoder(tokenizer), text, from_end=False):
        if count > most:
            break
    return count


def span_for_tokens(encode: Encode, text: str, count: int, *, at_end: bool) -> tuple[int, int]:
    """The part of the text that holds its first `count` tokens, or its last.

    It has one piece to spare, so that the cut is too far from those tokens to change them.
    """
    counts = _running_counts(encode, text, from_end=at_end)
    size = next((size + _PIECE_CHARS for size, found in counts if found > count), len(text))
    return (max(len(text) - size, 0), len(text)) if at_end else (0, size)


def _running_counts(encode: Encode, text: str, *, from_end: bool) -> Iterator[tuple[int, int]]:
    """After each piece: the characters so far, and the fewest tokens that they have."""
    count = _TOKENS_PER_SEAM
    for done in range(0, len(text), _PIECE_CHARS):
        stop_if_abandoned()
        size = done + _PIECE_CHARS
        piece = text[-size : len(text) - done] if from_end else text[done:size]
        count += len(encode(piece)) - _TOKENS_PER_SEAM
        yield size, count

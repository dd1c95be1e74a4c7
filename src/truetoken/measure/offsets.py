"""Where each of a text's tokens stands in the text."""

from collections.abc import Sequence

from truetoken.text.tokenizer import Tokenizer

CharRange = tuple[int, int]  # from a character, up to and without another

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, all but a character's first


def token_ranges(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[CharRange]:
    """The characters of each token. The pieces of one character all have that character.

    `ids` end where the text does. They may begin later, or earlier, as after a context's space.
    """
    pieces, own = list(map(tokenizer.token_bytes, ids)), text.encode()
    spelled = b"".join(pieces)
    if not (own.endswith(spelled) or spelled.endswith(own)):
        return _by_encoding(tokenizer, text, len(ids))
    ranges, end = [], len(text) - _count_chars(spelled)
    for piece in pieces:
        start, end = end - (not _count_chars(piece[:1])), end + _count_chars(piece)
        ranges.append((max(min(start, end), 0), max(end, 0)))
    return ranges


def _count_chars(data: bytes) -> int:
    """The characters that begin in these bytes."""
    return len(data.translate(None, _CONTINUATION_BYTES))


def _by_encoding(tokenizer: Tokenizer, text: str, count: int) -> list[CharRange]:
    """For a tokenizer that changes the text, as by lowercasing it.

    After a context, only the text's first tokens can differ from those that it has alone.
    """
    starts = tokenizer.encode_with_offsets(text, add_special_tokens=False)[1]
    starts = [0] * (count - len(starts)) + starts[max(len(starts) - count, 0) :]
    ranges = []
    for start, following in zip(starts, [*starts[1:], len(text)], strict=False):
        length = len(text[start:following].rstrip()) or max(following - start, 1)
        ranges.append((start, min(start + length, len(text))))
    return ranges

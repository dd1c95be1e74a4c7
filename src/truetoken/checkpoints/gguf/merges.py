"""SentencePiece's BPE merges, which a GGUF file holds only as its pieces' scores."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from truetoken.checkpoints.gguf.special_tokens import Kind

_SPACE = "▁"


def merges_by_score(
    ids: Mapping[str, int], scores: Sequence[float], kinds: Sequence[int]
) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third, best first, as transformers ranks them."""
    normal = [kind == Kind.NORMAL for kind in kinds]
    if len({score for score, is_normal in zip(scores, normal, strict=True) if is_normal}) < 2:
        # Made from tokenizer.json, which has no scores. SentencePiece numbers pieces best
        # first, but for runs of spaces, which come last.
        scores = [-i if piece.strip(_SPACE) else -1e9 for piece, i in ids.items()]
    joinable = []
    for piece, i in ids.items():
        if normal[i]:
            joinable.append((piece, scores[i]))
        elif kinds[i] == Kind.USER_DEFINED and not piece.strip(_SPACE):
            joinable.append((piece, 0))  # the score that the converter overwrote
    merges: list[tuple[str, str]] = []
    joinable.sort(key=itemgetter(1), reverse=True)
    for _, equals in groupby(joinable, itemgetter(1)):
        cuts = [
            (left, right)
            for piece, _ in equals
            for cut in range(len(piece) - 1, 0, -1)
            if (right := piece[cut:]) in ids and (left := piece[:cut]) in ids
        ]
        merges += sorted(cuts, key=_longest_first) if len(cuts) > 1 else cuts
    return merges


def _longest_first(merge: tuple[str, str]) -> tuple[int, int]:
    return -len(merge[0]), -len(merge[1])

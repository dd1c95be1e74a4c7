"""The special tokens that a GGUF file's tokenizer puts round a text, and round a pair of texts."""

from collections.abc import Sequence
from typing import Literal

from tokenizers.processors import TemplateProcessing

# What follows the first text and its EOS, in the families that read pairs.
_SECOND_TEXT = {
    "bert": ["$B:1", "eos:1"],
    "modernbert": ["$B", "eos"],
    "roberta": ["eos", "$B", "eos"],
}
PairStyle = Literal["bert", "modernbert", "roberta"]


def frame(
    pieces: Sequence[str], bos: int | None, eos: int | None, style: PairStyle | None
) -> TemplateProcessing | None:
    """Puts `bos` before a text and `eos` after it. With no `style`, so too for each of a pair."""
    ends = {name: i for name, i in (("bos", bos), ("eos", eos)) if i is not None}
    if not ends:
        return None
    first, second = (
        [n for n in ("bos", text, "eos") if n in (*ends, text)] for text in ("$A", "$B")
    )
    return TemplateProcessing(
        single=first,
        pair=first + (_SECOND_TEXT[style] if style and "eos" in ends else second),
        special_tokens=[
            {"id": name, "ids": [i], "tokens": [pieces[i]]} for name, i in ends.items()
        ],
    )

"""Cuts a prompt as its tokenizer would: the special tokens that were added round it stay."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from truetoken.text.tokenizer import Tokenizer

T = TypeVar("T")


def framing_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    probe = tokenizer.backend.encode("a")
    num_before = [*probe.special_tokens_mask, 0].index(0)
    num_after = sum(probe.special_tokens_mask) - num_before
    return probe.ids[:num_before], probe.ids[len(probe.ids) - num_after :]


class AddedSpecialTokens(NamedTuple):
    """How many of a prompt's first and last tokens the tokenizer added."""

    before: int = 0
    after: int = 0

    @classmethod
    def of(cls, ids: Sequence[int], tokenizer: Tokenizer) -> "AddedSpecialTokens":
        """Counts them in `ids`, which were encoded with special tokens."""
        before, after = framing_ids(tokenizer)
        return cls(
            len(before) if list(ids[: len(before)]) == before else 0,
            len(after) if list(ids[len(ids) - len(after) :]) == after else 0,
        )

    def cut(self, items: Sequence[T], most: int, side: str | None = None) -> tuple[T, ...]:
        """At most `most` of a prompt's ids, or of their offsets. `side` loses the rest."""
        if len(items) <= most:
            return tuple(items)
        count, end = max(most - self.before - self.after, 0), len(items) - self.after
        start = self.before if side == "right" else end - count
        return (*items[: self.before], *items[start : start + count], *items[end:])[:most]


NO_ADDED_TOKENS = AddedSpecialTokens()

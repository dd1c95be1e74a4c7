"""The sequences in which a text's tokens are scored: one if it fits, or else rolling windows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError
from truetoken.service import checks
from truetoken.types import PlacedView, Request

Ids = tuple[int, ...]


class Window(NamedTuple):
    """One sequence that the model reads. Its `ids` are scored, after a context of one or more."""

    context: Ids
    ids: Ids
    views: tuple[PlacedView, ...] = ()  # of the context

    @property
    def num_tokens(self) -> int:
        return len(self.context) + len(self.ids)

    @property
    def context_lengths(self) -> range:
        """For each scored token, how many tokens the model had before it."""
        return range(len(self.context), self.num_tokens)

    def request(self, options: Request, card: ModelCard) -> Request:
        """A request with these options, whose last prompt scores are those of `ids`."""
        if card.is_encoder_decoder:
            return replace(options, prompt_ids=self.context, target_ids=self.ids)
        logprobs = replace(options.logprobs, prompt_start=len(self.context))
        return replace(
            options, prompt_ids=self.context + self.ids, views=self.views, logprobs=logprobs
        )


@dataclass(frozen=True)
class RollingWindows:
    """Windows of `size` tokens. Each after the first scores `stride` new ones."""

    size: int
    stride: int

    @classmethod
    def of(
        cls, card: ModelCard, window: int | None, stride: int | None, *, overlaps: bool = False
    ) -> "RollingWindows":
        """By default a window is the whole context, and shares one token with the next.

        With `overlaps` it shares half, so that each token has at least half a window before it.
        """
        if card.is_encoder_decoder or not card.generates:
            name = "window" if stride is None else "stride"
            raise InvalidRequestError(f"{name} needs a decoder-only model", name)
        size = card.context_len
        size = size if window is None else checks.integer("window", window, 2, size)
        most = max(size - 1, 1)
        if stride is None:
            return cls(size, max(size // 2, 1) if overlaps else most)
        return cls(size, checks.integer("stride", stride, 1, most))

    def over(self, context: Ids, ids: Ids) -> Iterator[Window]:
        """Each of `ids` once, after as many earlier tokens as fit."""
        start = 0
        while scored := ids[start : start + max(self.size - len(context), self.stride)]:
            context = context[min(len(scored) - self.size, -1) :]
            yield Window(context, scored)
            context, start = context + scored, start + len(scored)

    def count(self, num_context: int, num_ids: int) -> int:
        """How many windows `over` gives."""
        num_later = max(num_ids - max(self.size - num_context, self.stride), 0)
        return min(num_ids, 1) - (-num_later // self.stride)

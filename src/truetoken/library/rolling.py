"""Scores texts of any length, in rolling windows."""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError
from truetoken.service import (
    Likelihood,
    Options,
    Scoring,
    Service,
    TokenizedContinuations,
    arrays,
    checks,
)
from truetoken.service.continuations import Ids, rolling_windows
from truetoken.types import TokenScore

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LOGPROBS_PER_BLOCK = 2**23  # 32 MiB
_WINDOWS_IN_FLIGHT = 4
_NO_OPTIONS = Options()


@dataclass(frozen=True)
class Rolling:
    size: int
    stride: int

    @classmethod
    def of(cls, card: ModelCard, window: int | None, stride: int | None) -> "Rolling":
        """By default a window is the whole context, and shares one token with the next."""
        if card.is_encoder_decoder and (window, stride) != (None, None):
            name = "window" if stride is None else "stride"
            raise InvalidRequestError(f"{name} needs a decoder-only model", name)
        size = card.context_len
        size = size if window is None else checks.integer("window", window, 2, size)
        most = max(size - 1, 1)
        return cls(size, most if stride is None else checks.integer("stride", stride, 1, most))

    def windows(self, context: Ids, ids: Iterable[int]) -> Iterator[TokenizedContinuations]:
        return rolling_windows(context, ids, self.size, self.stride)

    async def score(
        self, service: Service, context: Ids, ids: Ids, call_id: str, options: Options = _NO_OPTIONS
    ) -> Likelihood:
        running: deque[Scoring] = deque()
        scores: list[TokenScore] = []
        try:
            for window in self.windows(context, ids):
                running.append(await service.score(window, options, call_id=call_id))
                if len(running) == _WINDOWS_IN_FLIGHT:
                    scores += (await running.popleft().whole())[0].scores
            while running:
                scores += (await running.popleft().whole())[0].scores
        finally:
            for scoring in running:
                scoring.call.cancel()
        return Likelihood(ids, tuple(scores))


async def distribution_blocks(
    service: Service,
    window: TokenizedContinuations,
    temperature: float | None = None,
    with_next: bool = False,
    step: int | None = None,
) -> AsyncIterator["NDArray[np.float32]"]:
    """The distribution behind each token that the window scores, a few rows at a time.

    `with_next` adds that of the token after the last. The prefix cache joins the blocks up.
    """
    ids, step = window.context + window.continuations[0], step or rows_per_block(service.card)
    last = len(ids) if with_next else len(ids) - 1
    for start in range(len(window.context) - 1, last, step):
        yield await arrays.distributions(
            service, ids[: min(start + step, last)], start, temperature
        )


def rows_per_block(card: ModelCard) -> int:
    return min(max(_LOGPROBS_PER_BLOCK // card.vocab_size, 16), 256)

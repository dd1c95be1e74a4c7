"""Gives the probability of the space before a word to the word that this space ends.

The method is that of Oh and Schuler (2024), and of Pimentel and Meister (2024).
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from truetoken.errors import InvalidRequestError
from truetoken.measure.arrays import ArrayReader, rows_per_block, weight_of_floats
from truetoken.measure.continuations import PlannedText, Scorer
from truetoken.measure.windows import Window
from truetoken.service import Service
from truetoken.service.workers import LARGE_SIZE

Shifts = Callable[[range], float]
"""From a word's tokens to what its logprob gains."""

_BOUNDARY, _NO_SPACE = 0, 1  # the two events: whitespace or EOS comes next; no whitespace does
_EVENTS = WeakKeyDictionary[Service, NDArray[np.float64]]()


class SpaceCorrection:
    """Measures how likely a word boundary is before each token of a Scorer's texts."""

    def __init__(self, scorer: Scorer) -> None:
        if scorer.rolling is None:
            name = "correct_spaces"
            raise InvalidRequestError(f"{name} needs a decoder-only model", name)
        self._service, options = scorer.service, scorer.options
        self._reader = ArrayReader(scorer.service, "", options.temperature, options.cache_salt)
        card = scorer.service.card
        self.weight = weight_of_floats(rows_per_block(card) * card.vocab_size) // 2

    async def shifts(self, text: PlannedText) -> Shifts:
        masses = await self._masses(text)

        def starts_word(index: int) -> bool:
            return self._service.tokenizer.token_bytes(text.ids[index])[:1].isspace()

        def shift(tokens: range) -> float:
            first, end = tokens.start, tokens.stop
            gain = masses[end, _BOUNDARY] if end == len(text.ids) or starts_word(end) else 0.0
            if starts_word(first):
                gain -= masses[first, _BOUNDARY]
            elif first == 0:
                gain -= masses[0, _NO_SPACE]
            return float(gain)

        return shift

    async def _masses(self, text: PlannedText) -> NDArray[np.float64]:
        """[tokens + 1, 2]: the logprobs of the two events before each token, and after the last."""
        masses = []
        for number, window in enumerate(text.sequences(), 1):
            assert isinstance(window, Window)
            ids = window.context + window.ids
            ids = ids if number == text.num_sequences else ids[:-1]
            reader = self._reader.with_views(window.views)
            async for rows in reader.distribution_blocks(ids, len(window.context) - 1):
                masses += await self._service.workers.run(LARGE_SIZE, partial(self._sums, rows))
        return np.log(np.maximum(masses, np.finfo(np.float64).tiny))

    def _sums(self, rows: NDArray[np.float32]) -> list[NDArray[np.float64]]:
        service = self._service
        if (events := _EVENTS.get(service)) is None:
            texts = map(service.tokenizer.token_bytes, range(service.card.vocab_size))
            has_space = np.array([text[:1].isspace() for text in texts])
            events = np.array([has_space, ~has_space], np.float64)  # [2, vocabulary]
            events[:, list(service.card.eos_ids)] = 1
            _EVENTS[service] = events
        # No matrix product: its rounding would depend on the block's other rows.
        return [(events * np.exp(row, dtype=np.float64)).sum(1) for row in rows]

"""Guesses from a small model with the same tokenizer, which has a cache of its own."""

import contextlib
import math
from collections.abc import Iterator
from itertools import takewhile

from truetoken.batch import Backend, Batch, Readout, Span
from truetoken.engine.blocks import BlockPool
from truetoken.engine.chain import Chain
from truetoken.engine.sequence import Sequence


class DraftModel:
    def __init__(
        self,
        backend: Backend,
        *,
        num_blocks: int,
        max_rows: int,
        cost: float,
        served_vocab_size: int,
    ) -> None:
        self._served_vocab_size = served_vocab_size
        self.cost = cost  # of one of its steps, in steps of the served model
        self._backend = backend
        self._pool = BlockPool(num_blocks)
        self._max_rows = max_rows
        self._chains: dict[Sequence, Chain] = {}

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it must read, at the most, before it can guess."""
        chain = self._chains.get(sequence)
        return len(sequence.tokens) - (chain.num_computed if chain else 0)

    def guesses(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """Yields the tokens that it would draw, each with its probability, one step for each."""
        # Two models may pad one vocabulary to different widths. The kernels refuse an id past the
        # draft model's before they change anything.
        with contextlib.suppress(ValueError):
            yield from takewhile(
                lambda guess: guess[0] < self._served_vocab_size, self._draw(sequence)
            )

    def _draw(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        chain = self._catch_up(sequence)
        position, output = len(sequence.tokens) - 1, sequence.output
        while chain is not None and position < self._backend.shape.max_context:
            if not chain.reserve(position + 1):
                return
            # Guesses are written past the committed rows, and are written over the next time.
            guessing = position >= len(sequence.tokens)
            start = position if guessing else chain.num_computed
            span = Span(
                sequence.number,
                output[-1:] if guessing else sequence.tokens[start:],
                start,
                chain.ids,
            )
            readout = Readout(chain.slot(position), sequence.draws.likeliest_after(output), 0)
            (reading,) = self._backend.run(Batch(spans=[span], readouts=[readout]))
            chain.commit(sequence.tokens, len(sequence.tokens))
            if reading.score is None:
                return
            yield reading.token_id, math.exp(reading.score.logprob)
            output.append(reading.token_id)
            position += 1

    def forget(self, sequence: Sequence) -> None:
        if chain := self._chains.pop(sequence, None):
            chain.release()

    def _catch_up(self, sequence: Sequence) -> Chain | None:
        """Reads the sequence until one batch of it is left. None if there is no room for it."""
        tokens, chain = sequence.tokens, self._chains.get(sequence)
        if len(tokens) > self._backend.shape.max_context:
            return None
        if chain is None:
            chain = Chain(self._pool, sequence.cache_key, tokens[:-1], shared=True)
            if (copies := chain.make_writable()) is None:
                chain.release()
                return None
            self._backend.run(Batch(copies=copies))
            self._chains[sequence] = chain
        if not chain.reserve(len(tokens)):
            return None
        while (end := chain.num_computed + self._max_rows) < len(tokens):
            span = Span(
                sequence.number, tokens[chain.num_computed : end], chain.num_computed, chain.ids
            )
            self._backend.run(Batch(spans=[span]))
            chain.commit(tokens, end)
        return chain

"""Guesses from a small model with the same tokenizer, which has a cache of its own."""

import contextlib
import math
from collections.abc import Iterator
from itertools import takewhile

from truetoken.batch import Backend, Batch, LogitsQuery, Span
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import BlockPool
from truetoken.engine.sequence import SequenceState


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
        self._tables: dict[SequenceState, BlockTable] = {}

    def backlog(self, sequence: SequenceState) -> int:
        """The tokens that it must read, at the most, before it can guess."""
        block_table = self._tables.get(sequence)
        return len(sequence.tokens) - (block_table.num_computed if block_table else 0)

    def guesses(self, sequence: SequenceState) -> Iterator[tuple[int, float]]:
        """Yields the tokens that it would draw, each with its probability, one step for each."""
        # Two models may pad one vocabulary to different widths. The kernels refuse an id past the
        # draft model's before they change anything.
        with contextlib.suppress(ValueError):
            yield from takewhile(
                lambda guess: guess[0] < self._served_vocab_size, self._draw(sequence)
            )

    def _draw(self, sequence: SequenceState) -> Iterator[tuple[int, float]]:
        block_table = self._catch_up(sequence)
        position, output = len(sequence.tokens) - 1, sequence.output
        while block_table is not None and position < self._backend.shape.max_context:
            if not block_table.reserve(position + 1):
                return
            # Guesses are written past the committed rows, and are written over the next time.
            guessing = position >= len(sequence.tokens)
            start = position if guessing else block_table.num_computed
            span = Span(
                sequence.number,
                output[-1:] if guessing else sequence.tokens[start:],
                start,
                block_table.ids,
            )
            query = LogitsQuery(
                block_table.slot(position), sequence.sampling_state.likeliest_after(output), 0
            )
            (result,) = self._backend.run(Batch(spans=[span], queries=[query]))
            block_table.commit(sequence.tokens, len(sequence.tokens))
            if result.score is None:
                return
            yield result.token_id, math.exp(result.score.logprob)
            output.append(result.token_id)
            position += 1

    def forget(self, sequence: SequenceState) -> None:
        if block_table := self._tables.pop(sequence, None):
            block_table.release()

    def _catch_up(self, sequence: SequenceState) -> BlockTable | None:
        """Reads the sequence until one batch of it is left. None if there is no room for it."""
        tokens, block_table = sequence.tokens, self._tables.get(sequence)
        if len(tokens) > self._backend.shape.max_context:
            return None
        if block_table is None:
            block_table = BlockTable(self._pool, sequence.cache_key, tokens[:-1], shared=True)
            if (copies := block_table.make_writable()) is None:
                block_table.release()
                return None
            self._backend.run(Batch(copies=copies))
            self._tables[sequence] = block_table
        if not block_table.reserve(len(tokens)):
            return None
        while (end := block_table.num_computed + self._max_rows) < len(tokens):
            span = Span(
                sequence.number,
                tokens[block_table.num_computed : end],
                block_table.num_computed,
                block_table.ids,
            )
            self._backend.run(Batch(spans=[span]))
            block_table.commit(tokens, end)
        return block_table

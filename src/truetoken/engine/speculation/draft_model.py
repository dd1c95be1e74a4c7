"""Draft tokens from a small model with the same tokenizer, which has a cache of its own."""

import math
from collections.abc import Iterator

from truetoken.batch import Batch, LogitsQuery
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import PrefixTree
from truetoken.engine.cache.pages import PagePool
from truetoken.engine.sequence import SequenceState


class DraftModel:
    def __init__(self, pool: PagePool, *, max_rows: int, cost: float, vocab_size: int) -> None:
        self.cost = cost  # one draft step's time, in steps of the served model
        self._backend = pool.backend
        self._tree = PrefixTree(pool)
        self._max_rows = max_rows
        # Two models may pad one vocabulary to different widths.
        self._vocab_size = min(vocab_size, pool.backend.shape.vocab_size)
        self._tables: dict[SequenceState, BlockTable] = {}

    def backlog(self, sequence: SequenceState) -> int:
        """The most tokens that the draft model must prefill before it can draft."""
        table = self._tables.get(sequence)
        return len(sequence.tokens) - (table.num_computed if table else 0)

    def drafts(self, sequence: SequenceState) -> Iterator[tuple[int, float]]:
        """Yields the draft model's likeliest tokens with their probabilities, one per step."""
        tokens, output, sampling = sequence.tokens, sequence.output, sequence.sampling_state
        max_context = self._backend.shape.max_context
        if max(sampling.max_id, max(tokens)) >= self._vocab_size or len(tokens) > max_context:
            return
        if (table := self._catch_up(sequence)) is None:
            return
        # Drafts are written past the committed rows, and are written over the next time.
        new = tokens[table.num_computed :]
        for end in range(len(tokens), max_context + 1):
            num_drafts = int(end > len(tokens))
            if not table.reserve(end, end, num_drafts):
                return
            span = table.span(sequence.number, new, end - len(new), num_drafts)
            query = LogitsQuery(table.slot(end - 1), sampling.likeliest_after(output), 0)
            (result,) = self._backend.run(Batch(spans=[span], queries=[query]))
            table.commit(tokens, len(tokens))
            if result.score is None or result.token_id >= self._vocab_size:
                return
            yield result.token_id, math.exp(result.score.logprob)
            new = [result.token_id]
            output += new

    def forget(self, sequence: SequenceState) -> None:
        if table := self._tables.pop(sequence, None):
            table.release()

    def _catch_up(self, sequence: SequenceState) -> BlockTable | None:
        """Prefills the sequence until one batch of it is left. None if there is no room for it."""
        tokens, table = sequence.tokens, self._tables.get(sequence)
        if table is None:
            table = BlockTable(self._tree, sequence.cache_key, tokens[:-1], sequence.prompt_len)
            if self._tree.pool.room < 0 or (copying := table.make_writable()) is None:
                table.release()
                return None
            self._backend.run(copying)
            self._tree.pool.end_step()
            self._tables[sequence] = table
        while (end := (start := table.num_computed) + self._max_rows) < len(tokens):
            if not table.reserve(len(tokens), self._max_rows):
                return None
            self._backend.run(Batch(spans=[table.span(sequence.number, tokens[start:end], start)]))
            table.commit(tokens, end)
        return table

"""Admits sequences to the cache, so that no prefix is computed twice."""

from enum import Enum, auto

from truetoken.batch import Batch, Span
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import PrefixTree, common_length
from truetoken.engine.cache.forks import WaitingPrompts
from truetoken.engine.cache.pages import PagePool
from truetoken.engine.sequence import SequenceState


class Admission(Enum):
    ADMITTED = auto()
    WAIT = auto()  # a running sequence is computing a prefix that it shares
    FULL = auto()


class Cache:
    """Gives each sequence a `block_table` from when it is admitted until it is released."""

    def __init__(self, pool: PagePool, max_rows: int) -> None:
        self.tree = PrefixTree(pool)
        self._backend = pool.backend
        self._max_rows = max_rows
        self._admitted: dict[SequenceState, BlockTable] = {}
        self._waiting = WaitingPrompts()

    def expect(self, sequence: SequenceState) -> None:
        """Registers a waiting sequence, so that earlier ones keep the states that it can reuse."""
        if self._backend.shape.window or self._backend.shape.state_bytes:
            self._waiting.add(sequence.number, sequence.cache_key, sequence.request.prompt_ids)

    def admit(self, sequence: SequenceState, batch: Batch) -> Admission:
        """Gives the sequence its tables if it can run now.

        Adds to `batch` whatever must be copied or encoded before the sequence's first span.
        """
        if sequence.leader is not None:
            leader, length = sequence.leader
            if leader in self._admitted and leader.table.num_computed < length:
                return Admission.WAIT
        key = sequence.cache_key if self._backend.shape.paged else None
        reusable = sequence.tokens[: sequence.num_reusable]
        reply_start = sequence.prompt_len if sequence.transcript.limit else None
        table = sequence.block_table = BlockTable(
            self.tree, key, reusable, reply_start, sequence.num_needed
        )
        cached = table.num_computed
        sequence.leader = self._find_leader(sequence) if key else None
        if sequence.source:
            sequence.source_table = BlockTable(self.tree, key and (key, "source"), sequence.source)
        if sequence.leader or not self._make_room(sequence, batch):
            self._release_tables(sequence)
            return Admission.WAIT if sequence.leader else Admission.FULL
        if source := sequence.source_table:
            cached = source.num_computed if source.num_computed == len(sequence.source) else 0
            if not cached:
                # The encoder runs first in a step, so others may share its result in this one.
                span = source.span(sequence.number, sequence.source, 0)
                batch.sources.append(span._replace(adapter=sequence.adapter))
                source.commit(sequence.source, len(sequence.source))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self._admitted[sequence] = table
        self._waiting.remove(sequence.number)
        return Admission.ADMITTED

    def reserve(self, sequence: SequenceState, num_drafts: int = 0) -> bool:
        """Makes room for the sequence's next span. Returns False if there is none."""
        return sequence.table.reserve(sequence.num_needed + num_drafts, self._max_rows, num_drafts)

    def span(self, sequence: SequenceState, token_ids: list[int], num_drafts: int = 0) -> Span:
        """Builds the span for the tokens that follow the sequence's committed ones."""
        table, start = sequence.table, sequence.table.num_computed
        if not sequence.prefill_done:
            end = start + len(token_ids)
            forks = self._waiting.forks(sequence.cache_key, sequence.tokens, start, end)
            table.resume_points.update(forks)
        span = table.span(sequence.number, token_ids, start, num_drafts)
        if sequence.adapter is not None:
            span = span._replace(adapter=sequence.adapter)
        if pooled := sequence.request.pooled:
            span = span._replace(second_text_at=pooled.second_text_at)
        if source := sequence.source_table:
            return span._replace(source_blocks=source.ids, source_len=len(sequence.source))
        return span

    def commit(self, sequence: SequenceState, num_computed: int) -> None:
        """Lets other sequences reuse the first `num_computed` positions. Call after each span."""
        sequence.table.commit(sequence.tokens, num_computed)

    def release(self, sequence: SequenceState) -> None:
        """Frees the sequence's tables. Committed pages stay cached until the room is needed."""
        if self._admitted.pop(sequence, None):
            self._backend.forget(sequence.number)
        self._waiting.remove(sequence.number)
        self._release_tables(sequence)

    def _release_tables(self, sequence: SequenceState) -> None:
        for table in filter(None, (sequence.block_table, sequence.source_table)):
            table.release()
        sequence.block_table = sequence.source_table = None

    def _make_room(self, sequence: SequenceState, batch: Batch) -> bool:
        table, source = sequence.table, sequence.source_table
        if self.tree.pool.room < 0:  # the idle pages that it now holds are another model's share
            return False
        if source and not source.reserve(len(sequence.source), len(sequence.source)):
            return False
        if sequence.transcript.limit or table.num_computed < sequence.num_needed:
            copying = table.make_writable()
            if copying is None or not self.reserve(sequence):
                return False
            batch.copies += copying.copies
            batch.window_copies += copying.window_copies
        return True

    def _find_leader(self, sequence: SequenceState) -> tuple[SequenceState, int] | None:
        """A running sequence that is about to compute a shared prefix, and the prefix's length."""
        tokens = sequence.tokens
        for other, table in self._admitted.items():
            at = max(sequence.table.num_computed, table.num_computed)
            if (
                at < min(other.num_needed, sequence.num_reusable)
                and other.tokens[at] == tokens[at]
                and not other.decoding
                and other.cache_key == sequence.cache_key
                and other.tokens[:at] == tokens[:at]
            ):
                return other, at + common_length(other.tokens[at:], tokens[at:])
        return None

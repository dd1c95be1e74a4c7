"""Admits sequences to the cache, so that no prefix is computed twice."""

from enum import Enum, auto

from truetoken.batch import Backend, Batch, Span
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import BlockPool, common_length
from truetoken.engine.sequence import SequenceState


class Admission(Enum):
    ADMITTED = auto()
    WAIT = auto()  # a running sequence is computing a prefix that it shares
    FULL = auto()


class Cache:
    """An admitted sequence has a `block_table` until it is released."""

    def __init__(self, backend: Backend, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._backend = backend
        self._admitted: dict[SequenceState, BlockTable] = {}

    def admit(self, sequence: SequenceState, batch: Batch) -> Admission:
        """Adds to `batch` whatever must be copied or encoded before the sequence's first span."""
        if sequence.leader is not None:
            leader, length = sequence.leader
            if leader in self._admitted and leader.table.num_computed < length:
                return Admission.WAIT
        key, needed = sequence.cache_key if self._backend.shape.paged else None, sequence.num_needed
        table = sequence.block_table = BlockTable(self.pool, key, sequence.tokens[:needed])
        cached = table.num_computed
        sequence.leader = self._find_leader(sequence) if key and cached < needed else None
        if sequence.source:
            source_key = key and (key, "source")
            sequence.source_table = BlockTable(self.pool, source_key, sequence.source)
        if sequence.leader or not self._make_room(sequence, batch):
            self.release(sequence)
            return Admission.WAIT if sequence.leader else Admission.FULL
        if source := sequence.source_table:
            cached = source.num_computed if source.num_computed == len(sequence.source) else 0
            if not cached:
                # The encoder runs first in a step, so others may share its result in this one.
                batch.sources.append(Span(sequence.number, sequence.source, 0, source.ids))
                source.commit(sequence.source, len(sequence.source))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self._admitted[sequence] = table
        return Admission.ADMITTED

    def reserve(self, sequence: SequenceState, num_drafts: int = 0) -> bool:
        """Makes room for its next span, or changes nothing."""
        return sequence.table.reserve(sequence.num_needed + num_drafts)

    def commit(self, sequence: SequenceState, num_computed: int) -> None:
        """Offers its first positions to other sequences."""
        sequence.table.commit(sequence.tokens, num_computed)

    def release(self, sequence: SequenceState) -> None:
        """What it committed stays cached until the room is needed."""
        if self._admitted.pop(sequence, None):
            self._backend.forget(sequence.number)
        for table in filter(None, (sequence.block_table, sequence.source_table)):
            table.release()
        sequence.block_table = sequence.source_table = None

    def _make_room(self, sequence: SequenceState, batch: Batch) -> bool:
        table, source = sequence.table, sequence.source_table
        if sequence.transcript.limit or table.num_computed < sequence.num_needed:
            copies = table.make_writable()
            batch.copies += copies or []
            if copies is None or not self.reserve(sequence):
                return False
        return source is None or source.reserve(len(sequence.source))

    def _find_leader(self, sequence: SequenceState) -> tuple[SequenceState, int] | None:
        """A sequence that is about to compute more of these tokens, and where the two part."""
        tokens = sequence.tokens
        for other, table in self._admitted.items():
            at = max(sequence.table.num_computed, table.num_computed)
            if (
                at < min(other.num_needed, sequence.num_needed)
                and other.tokens[at] == tokens[at]
                and not other.decoding
                and other.cache_key == sequence.cache_key
                and other.tokens[:at] == tokens[:at]
            ):
                return other, at + common_length(other.tokens[at:], tokens[at:])
        return None

"""Admits sequences to the cache, so that no prefix is computed twice."""

import weakref
from collections.abc import Generator
from enum import Enum, auto

from truetoken.batch import Batch, Span
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import PrefixTree, common_length
from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.disk.saving import TableSaver
from truetoken.engine.cache.forks import WaitingPrompts
from truetoken.engine.cache.pages import PagePool
from truetoken.engine.cache.sizing import sequence_bytes
from truetoken.engine.sequence import SequenceState


class Admission(Enum):
    ADMITTED = auto()
    WAIT = auto()  # a running sequence is computing a prefix that it shares
    FULL = auto()


class Cache:
    """Gives each sequence a `block_table` from when it is admitted until it is released.

    An admitted sequence may first be restored from the disk. Then it must be started.
    """

    def __init__(self, pool: PagePool, max_rows: int, disk: DiskCache | None = None) -> None:
        self.tree = PrefixTree(pool)
        self._backend = pool.backend
        self._max_rows = max(max_rows, pool.backend.shape.joined_rows)
        self._admitted: dict[SequenceState, BlockTable] = {}
        self._waiting = WaitingPrompts()
        self._disk = disk
        self._restores: dict[SequenceState, Generator[bool, None, None]] = {}
        self._savers: dict[SequenceState, list[TableSaver]] = {}  # from the first commit on
        if disk:
            pool.on_uncache = weakref.WeakMethod(disk.writer.forget)

    def expect(self, sequence: SequenceState) -> None:
        """Registers a waiting sequence, so that earlier ones keep the states that it can reuse."""
        if self._backend.shape.window or self._backend.shape.state_bytes:
            prompt = sequence.cache_tokens if sequence.images else sequence.request.prompt_ids
            self._waiting.add(sequence.number, sequence.cache_key, prompt)

    def admit(self, sequence: SequenceState, batch: Batch, row_s: float) -> Admission:
        """Gives the sequence its tables if there is room for it now.

        Adds to `batch` whatever must be copied before the sequence's first span. `row_s` is the
        time that computing a row takes, against which the disk is weighed.
        """
        if sequence.leader is not None:
            leader, length = sequence.leader
            if leader in self._admitted and leader.table.num_computed < length:
                return Admission.WAIT
        key = sequence.cache_key if self._backend.shape.paged else None
        reusable = sequence.cache_tokens[: sequence.num_reusable]
        reply_start = sequence.prompt_len if sequence.transcript.limit else None
        table = sequence.block_table = BlockTable(
            self.tree, key, reusable, reply_start, sequence.num_needed
        )
        table.resume_points.update(sequence.images.ends if sequence.images else ())
        sequence.leader = self._find_leader(sequence) if key else None
        if sequence.source:
            sequence.source_table = BlockTable(self.tree, key and (key, "source"), sequence.source)
        if sequence.leader or not self._make_room(sequence, batch):
            self._release_tables(sequence)
            return Admission.WAIT if sequence.leader else Admission.FULL
        self._admitted[sequence] = table
        self._waiting.remove(sequence.number)
        if self._disk and key:
            self._restores[sequence] = self._disk.restore(sequence, row_s)
            self._advance(sequence)
        return Admission.ADMITTED

    def is_restoring(self, sequence: SequenceState) -> bool:
        return sequence in self._restores

    def advance_restores(self) -> None:
        """Takes in what the disk has given. Call it between steps."""
        for sequence in list(self._restores):
            self._advance(sequence)

    def start(self, sequence: SequenceState, batch: Batch) -> None:
        """Counts what is cached, and adds to `batch` what must be encoded before the first span."""
        cached, sequence.is_started = sequence.table.num_computed, True
        if source := self._complete_source(sequence):
            cached = source.num_computed if source.num_computed == len(sequence.source) else 0
            if not cached:
                # The encoder runs first in a step, so others may share its result in this one.
                span = source.span(sequence.number, sequence.source, 0)
                batch.sources.append(span._replace(adapter=sequence.adapter))
                source.commit(sequence.source, len(sequence.source))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            sequence.disk_tokens = min(sequence.disk_tokens, cached)

    def reserve(self, sequence: SequenceState, num_drafts: int = 0) -> bool:
        """Makes room for the sequence's next span. Returns False if there is none."""
        return self.is_restoring(sequence) or sequence.table.reserve(
            sequence.num_needed + num_drafts, self._max_rows, num_drafts
        )

    def span(self, sequence: SequenceState, token_ids: list[int], num_drafts: int = 0) -> Span:
        """Builds the span for the tokens that follow the sequence's committed ones."""
        table, start = sequence.table, sequence.table.num_computed
        if not sequence.prefill_done:
            end = start + len(token_ids)
            forks = self._waiting.forks(sequence.cache_key, sequence.cache_tokens, start, end)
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
        if self._disk and sequence.table.key and sequence not in self._savers:
            self._savers[sequence] = self._disk.savers(sequence)
        sequence.table.commit(sequence.cache_tokens, num_computed)
        for saver in self._savers.get(sequence, ()):
            saver.save_committed()

    def release(self, sequence: SequenceState) -> None:
        """Frees the sequence's tables. Committed pages stay cached until the room is needed."""
        if table := self._admitted.pop(sequence, None):
            size = sequence_bytes(self._backend.shape, table.num_computed, self._max_rows)
            self.tree.pool.budget.note_sequence(size)
            self._backend.forget(sequence.number)
        self._waiting.remove(sequence.number)
        if restore := self._restores.pop(sequence, None):
            restore.close()
        for saver in self._savers.pop(sequence, ()):
            saver.save_end(may_go_on=bool(sequence.transcript.limit))
        self._release_tables(sequence)

    def _advance(self, sequence: SequenceState) -> None:
        if not next(self._restores[sequence], False):
            del self._restores[sequence]

    def _complete_source(self, sequence: SequenceState) -> BlockTable | None:
        """The source's table. Another sequence may have encoded it while this one was restored."""
        own = sequence.source_table
        if self._disk and own and own.key and own.num_computed < len(sequence.source):
            other = BlockTable(self.tree, own.key, sequence.source)
            if other.num_computed == len(sequence.source):
                sequence.source_table, other = other, own
            other.release()
        return sequence.source_table

    def _release_tables(self, sequence: SequenceState) -> None:
        for table in filter(None, (sequence.block_table, sequence.source_table)):
            table.release()
        sequence.block_table = sequence.source_table = None
        sequence.is_started = False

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
        tokens = sequence.cache_tokens
        for other, table in self._admitted.items():
            at = max(sequence.table.num_computed, table.num_computed)
            if (
                at < min(other.num_needed, sequence.num_reusable)
                and other.cache_tokens[at] == tokens[at]
                and not other.decoding
                and other.cache_key == sequence.cache_key
                and other.cache_tokens[:at] == tokens[:at]
            ):
                return other, at + common_length(other.cache_tokens[at:], tokens[at:])
        return None

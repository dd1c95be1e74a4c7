"""Who runs in the next step. Running decodes come first, and then calls take turns with prompts."""

import time
from collections import Counter
from dataclasses import dataclass, field

from truetoken.batch import Backend
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import BlockPool, common_length
from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.speculator import Speculator
from truetoken.engine.step_plan import StepPlan
from truetoken.types import EngineStats


@dataclass(eq=False)
class _Call:
    """The sequences of one call that are not decoding yet. Both dicts are ordered sets."""

    reading: dict[SequenceState, None] = field(default_factory=dict)
    waiting: dict[SequenceState, None] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        pool: BlockPool,
        stats: EngineStats,
        speculator: Speculator | None,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
    ) -> None:
        self._backend = backend
        self._pool = pool
        self._stats = stats
        self._speculator = speculator
        self._max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self._budget = max_num_batched_tokens
        self.running: dict[SequenceState, None] = {}  # oldest first
        self._calls: dict[str, _Call] = {}  # whose turn is next comes first
        self._shut_out: str | None = None  # a call that found no seat or no blocks, and holds none

    def add(self, sequence: SequenceState) -> None:
        self._calls.setdefault(sequence.request.call_id, _Call()).waiting[sequence] = None

    def remove(self, sequence: SequenceState) -> None:
        if call := self._calls.get(sequence.request.call_id):
            call.waiting.pop(sequence, None)
            call.reading.pop(sequence, None)
            if not call.waiting and not call.reading:
                del self._calls[sequence.request.call_id]
        if sequence in self.running:
            del self.running[sequence]
            self._release(sequence)
            self._backend.forget(sequence.number)
            if self._speculator:
                self._speculator.forget(sequence)

    def plan(self) -> StepPlan:
        # Blocks are taken away only before the batch names any.
        if self._shut_out in self._calls:
            self._displace()
        decoding = self._reserve_decodes()
        plan = StepPlan(self._budget)
        drafts = {}
        if self._speculator and not self._calls:
            drafts = self._speculator.propose(decoding, self._budget - len(decoding))
        for sequence in decoding:
            plan.decode(sequence, drafts.get(sequence, []))
        self._plan_prompts(plan)
        return plan

    def _reserve_decodes(self) -> list[SequenceState]:
        decoding = []
        for sequence in list(self.running):
            if sequence.decoding:
                while sequence.block_table and not sequence.block_table.reserve(
                    len(sequence.tokens)
                ):
                    self._preempt(next(reversed(self.running)))
                if sequence.block_table:
                    decoding.append(sequence)
        for call_id, call in list(self._calls.items()):
            call.reading = {sequence: None for sequence in call.reading if not sequence.decoding}
            if not call.reading and not call.waiting:
                del self._calls[call_id]
        return decoding

    def _displace(self) -> None:
        """The call with the most sequences gives up its newest, but never its last."""
        seats = Counter(sequence.request.call_id for sequence in self.running)
        for call_id, count in seats.most_common(1):
            if count > 1:
                self._preempt(
                    next(s for s in reversed(self.running) if s.request.call_id == call_id)
                )

    def _preempt(self, sequence: SequenceState) -> None:
        """Its blocks stay cached until they are needed, so resuming is often cheap."""
        self.remove(sequence)
        call = self._calls.setdefault(sequence.request.call_id, _Call())
        call.waiting = {sequence: None, **call.waiting}
        self._stats.preemptions += 1

    def _plan_prompts(self, plan: StepPlan) -> None:
        admitting = True
        order = list(self._calls)
        if self._shut_out in self._calls:  # the room that was made is for this call
            order.sort(key=lambda call_id: call_id != self._shut_out)
        self._shut_out = None
        for call_id in order:
            if plan.budget <= 0:
                return
            call, budget = self._calls[call_id], plan.budget
            for sequence in call.reading:
                if plan.budget > 0:
                    plan.prefill(sequence)
            # Once a sequence finds no room, later ones may not overtake it and keep it out.
            admitting = admitting and self._admit_waiting(call, plan)
            if not admitting and self._shut_out is None and call.waiting:
                seated = any(sequence.request.call_id == call_id for sequence in self.running)
                self._shut_out = None if seated else call_id
            # A call that got only the end of the budget keeps its turn.
            if budget > plan.budget and (
                plan.budget > 0 or 2 * budget > self._budget or call_id == order[0]
            ):
                self._calls[call_id] = self._calls.pop(call_id)

    def _admit_waiting(self, call: _Call, plan: StepPlan) -> bool:
        """False if one of them found no room."""
        for sequence in list(call.waiting):
            if plan.budget <= 0 or (plan.num_prefill_rows and len(sequence.source) > plan.budget):
                break
            if self._still_follows(sequence):
                continue
            if len(self.running) == self._max_num_seqs:
                return False
            if self._admit(sequence, plan):
                del call.waiting[sequence]
                self.running[sequence] = call.reading[sequence] = None
                plan.prefill(sequence)
                continue
            self._release(sequence)
            if sequence.follows is None:
                return False
        return True

    def _admit(self, sequence: SequenceState, plan: StepPlan) -> bool:
        shared, needed = self._backend.shape.paged, sequence.num_needed
        block_table = BlockTable(
            self._pool, sequence.cache_key, sequence.tokens[:needed], shared=shared
        )
        sequence.block_table, cached = block_table, block_table.num_computed
        if shared and cached < needed and self._find_leader(sequence, cached):
            return False
        if sequence.transcript.limit or cached < needed:
            copies = block_table.make_writable()
            plan.batch.copies += copies or []
            if copies is None or not block_table.reserve(needed):
                return False
        if sequence.source:
            key = (sequence.cache_key, "source")
            source = sequence.source_table = BlockTable(
                self._pool, key, sequence.source, shared=shared
            )
            if not source.reserve(len(sequence.source)):
                return False
            cached = source.num_computed if source.num_computed == len(sequence.source) else 0
            if not cached:
                # The encoder runs first in a step, so others may share its result in this one.
                plan.encode(sequence)
                source.commit(sequence.source, len(sequence.source))
                plan.budget = max(plan.budget, 1)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = cached, time.monotonic()
            self._stats.prompt_tokens += len(sequence.request.prompt_ids)
            self._stats.cached_tokens += cached
        return True

    def _find_leader(self, sequence: SequenceState, position: int) -> bool:
        """Looks for a running sequence that is about to compute the same tokens past `position`."""
        tokens = sequence.tokens
        for other in self.running:
            if (
                other.block_table is not None
                and other.block_table.num_computed
                <= position
                < len(other.tokens) - (not other.transcript.limit)
                and other.tokens[position] == tokens[position]
                and not other.decoding
                and other.cache_key == sequence.cache_key
                and other.tokens[:position] == tokens[:position]
            ):
                length = position + common_length(other.tokens[position:], tokens[position:])
                sequence.follows = (other, length)
                return True
        return False

    def _still_follows(self, sequence: SequenceState) -> bool:
        if sequence.follows is not None:
            leader, length = sequence.follows
            if leader.block_table is None or leader.block_table.num_computed >= length:
                sequence.follows = None
        return sequence.follows is not None

    def _release(self, sequence: SequenceState) -> None:
        for block_table in (sequence.block_table, sequence.source_table):
            if block_table is not None:
                block_table.release()
        sequence.block_table = sequence.source_table = None

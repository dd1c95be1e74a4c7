"""Chooses the sequences of the next step: decodes first, then prefills, with calls taking turns."""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from truetoken.engine.cache.cache import Admission, Cache
from truetoken.engine.images import ImageEncoder
from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.speculator import Speculator
from truetoken.engine.step_plan import StepPlan
from truetoken.types import EngineStats

# Sequences that wait for the disk take no rows, so the steps' worth of them to admit is limited.
_STEPS_AHEAD = 4
_UNMEASURED_ROW_S = 0.01


@dataclass(eq=False)
class _Call:
    """The sequences of one call that are not decoding yet. Both dicts are ordered sets."""

    prefilling: dict[SequenceState, None] = field(default_factory=dict)
    waiting: dict[SequenceState, None] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        stats: EngineStats,
        speculator: Speculator | None,
        images: ImageEncoder | None,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
    ) -> None:
        self._cache = cache
        self._stats = stats
        self._speculator, self._images = speculator, images
        self._max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self._budget = max_num_batched_tokens
        self.running: dict[SequenceState, None] = {}  # oldest first
        self._calls: dict[str, _Call] = {}  # whose turn is next comes first
        self._shut_out: str | None = None  # a call that found no room, and has nothing running

    def add(self, sequence: SequenceState) -> None:
        self._calls.setdefault(sequence.request.call_id, _Call()).waiting[sequence] = None
        self._cache.expect(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if call := self._calls.get(sequence.request.call_id):
            call.waiting.pop(sequence, None)
            call.prefilling.pop(sequence, None)
            if not call.waiting and not call.prefilling:
                del self._calls[sequence.request.call_id]
        self.running.pop(sequence, None)
        self._cache.release(sequence)
        if self._speculator:
            self._speculator.forget(sequence)

    def plan(self) -> StepPlan:
        self._cache.advance_restores()
        # Sequences are preempted only before the batch names any of their pages.
        if self._shut_out in self._calls:
            self._displace()
        decoding = self._reserve()
        plan = StepPlan(self._cache, self._images, self._budget)
        drafts = {}
        if self._speculator and not self._calls:
            drafts = self._speculator.propose(decoding, self._budget - len(decoding))
        for sequence in decoding:
            draft = drafts.get(sequence, [])
            fits = draft and self._cache.reserve(sequence, len(draft))
            plan.decode(sequence, draft if fits else [])
        self._plan_prefills(plan)
        return plan

    def longest_prefill(self) -> tuple[int, int]:
        """The positions that the longest prompt being read has, and those that it needs."""
        if not self._calls:
            return 0, 0
        prefilling = (s for call in self._calls.values() for s in call.prefilling)
        unread = (s for s in prefilling if s.table.num_computed < s.num_needed and not s.decoding)
        longest = max(unread, key=attrgetter("num_needed"), default=None)
        return (longest.table.num_computed, longest.num_needed) if longest else (0, 0)

    def _reserve(self) -> list[SequenceState]:
        """Makes room for the running sequences' next spans, and returns those that decode."""
        for sequence in list(self.running):
            while sequence in self.running and not self._cache.reserve(sequence):
                self._preempt(next(reversed(self.running)))
        for call_id, call in list(self._calls.items()):
            call.prefilling = {s: None for s in call.prefilling if not s.decoding}
            if not call.prefilling and not call.waiting:
                del self._calls[call_id]
        return [sequence for sequence in self.running if sequence.decoding]

    def _displace(self) -> None:
        """Preempts the newest sequence of the call that has most, unless it is that call's last."""
        counts = Counter(sequence.request.call_id for sequence in self.running)
        for call_id, count in counts.most_common(1):
            if count > 1:
                self._preempt(
                    next(s for s in reversed(self.running) if s.request.call_id == call_id)
                )

    def _preempt(self, sequence: SequenceState) -> None:
        """Puts a running sequence back in the queue. Its blocks stay cached until needed."""
        self.remove(sequence)
        call = self._calls.setdefault(sequence.request.call_id, _Call())
        call.waiting = {sequence: None, **call.waiting}
        self._stats.preemptions += 1

    def _plan_prefills(self, plan: StepPlan) -> None:
        admitting = True
        order = list(self._calls)
        if self._shut_out in self._calls:  # the room that was made is for this call
            order.sort(key=lambda call_id: call_id != self._shut_out)
        self._shut_out = None
        for call_id in order:
            if plan.budget <= 0:
                return
            call, budget = self._calls[call_id], plan.budget
            for sequence in call.prefilling:
                if not sequence.is_started:
                    self._start(sequence, plan)
                elif plan.budget > 0:
                    plan.prefill(sequence)
            # Once a sequence finds no room, later ones may not overtake it and keep it out.
            admitting = admitting and self._admit_waiting(call, plan)
            if not admitting and self._shut_out is None and call.waiting:
                runs = any(sequence.request.call_id == call_id for sequence in self.running)
                self._shut_out = None if runs else call_id
            # A call that got only the end of the budget keeps its turn.
            if budget > plan.budget and (
                plan.budget > 0 or 2 * budget > self._budget or call_id == order[0]
            ):
                self._calls[call_id] = self._calls.pop(call_id)

    def _admit_waiting(self, call: _Call, plan: StepPlan) -> bool:
        """Admits and prefills a call's waiting sequences. False if one of them found no room."""
        # Looking a prompt up takes time, and thousands may be waiting for one prefix.
        for sequence in list(islice(call.waiting, 2 * self._max_num_seqs)):
            if not plan.can_start(sequence) or plan.num_deferred_rows > _STEPS_AHEAD * self._budget:
                break
            if sequence.request.call_id in plan.awaiting_images:  # its next would only wait too
                break
            if len(self.running) == self._max_num_seqs:
                return False
            admission = self._cache.admit(sequence, plan.batch, self._row_s)
            if admission is Admission.FULL:
                return False
            if admission is Admission.ADMITTED:
                del call.waiting[sequence]
                self.running[sequence] = call.prefilling[sequence] = None
                if sequence.cached_tokens is None:
                    sequence.admitted_at = time.monotonic()
                self._start(sequence, plan)
                if not sequence.is_started:
                    plan.num_deferred_rows += sequence.num_needed - sequence.table.num_computed
        return True

    def _start(self, sequence: SequenceState, plan: StepPlan) -> None:
        """Gives an admitted sequence its first rows, unless it must wait for them or the disk."""
        if plan.can_start(sequence) and not self._cache.is_restoring(sequence):
            is_new = sequence.cached_tokens is None
            plan.start(sequence)
            if is_new:
                self._stats.prompt_tokens += len(sequence.request.prompt_ids)
                self._stats.cached_tokens += sequence.cached_tokens or 0

    @property
    def _row_s(self) -> float:
        """The time that a prompt's row has taken so far."""
        stats = self._stats
        return (
            stats.prefill_seconds / stats.prefill_tokens
            if stats.prefill_tokens
            else _UNMEASURED_ROW_S
        )

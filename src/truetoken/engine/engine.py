"""The engine's step: plan, run, apply. It never waits for a thread or for I/O."""

import itertools
import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from truetoken.batch import NO_TOKEN_LEFT, LogitsResult
from truetoken.cards import ModelCard
from truetoken.engine.cache.cache import Cache
from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.pages import PagePool
from truetoken.engine.images import ImageEncoder
from truetoken.engine.intake import Intake
from truetoken.engine.prompt_outputs import PromptOutputs
from truetoken.engine.scheduler import Scheduler
from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.speculator import Speculator
from truetoken.engine.step_plan import SequenceWork
from truetoken.grammar.compiler import CompiledGrammars, GrammarCompiler
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Delta, EngineStats, Finish, Request, Times, add_deltas

logger = logging.getLogger(__name__)


class Engine:
    """Runs sequences step by step. Each is known by the number that it got at intake."""

    def __init__(
        self,
        pool: PagePool,
        tokenizer: Tokenizer,
        card: ModelCard,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        speculator: Speculator | None = None,
        adapters: Mapping[str, object] | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        """`adapters` has the backend's LoRA weights by id, and may change while it runs."""
        self.backend = pool.backend
        self.tokenizer = tokenizer
        self.card = card
        self.grammars = GrammarCompiler(tokenizer, card)
        self.intake = Intake(
            self.backend.shape, tokenizer, card, {} if adapters is None else adapters
        )
        self.pool = pool
        self.is_stalled = False  # the latest step had nothing to run, as when the disk is read
        self._disk = disk
        self._cache = Cache(pool, max_num_batched_tokens, disk)
        self._stats = EngineStats(num_blocks=pool.budget.size // self.backend.shape.block_bytes)
        vision = self.backend.shape.vision
        self._images = ImageEncoder(vision) if vision else None
        self._scheduler = Scheduler(
            self._cache,
            self._stats,
            speculator,
            self._images,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
        )
        self._sequences: dict[int, SequenceState] = {}
        self._deadlines: dict[int, float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> EngineStats:
        stats, num_held = self._stats, -(-self.pool.held // self.backend.shape.block_bytes)
        stats.num_running = len(self._scheduler.running)
        stats.num_waiting = len(self._sequences) - stats.num_running
        stats.num_free_blocks = max(0, stats.num_blocks - num_held)
        stats.longest_prefill_done, stats.longest_prefill_total = self._scheduler.longest_prefill()
        return EngineStats(**vars(stats))  # taken after every step, and `replace` is slower

    def with_disk_totals(self, stats: EngineStats) -> EngineStats:
        """Adds the totals that also grow between steps. Any thread may call it."""
        if self._disk is None:
            return stats
        read, written = self._disk.reader.bytes_read, self._disk.writer.bytes_written
        return replace(stats, disk_read_bytes=read, disk_written_bytes=written)

    def add(self, request: Request) -> int:
        """Prepares and queues a request on this thread, and returns its number."""
        grammar, compiled = request.grammar, CompiledGrammars()
        if grammar is not None:
            compiled[grammar] = self.grammars.compile(grammar)
        (sequence,) = self.intake.sequences([request], compiled, time.monotonic())
        if isinstance(sequence, Exception):
            raise sequence
        self.enqueue(sequence)
        return sequence.number

    def enqueue(self, sequence: SequenceState) -> None:
        self._sequences[sequence.number] = sequence
        self._scheduler.add(sequence)
        if (seconds := sequence.request.stopping.max_time_s) is not None:
            self._deadlines[sequence.number] = sequence.submitted_at + seconds

    def cancel(self, number: int) -> Delta | None:
        """Frees the sequence and returns its last delta, unless it has finished already."""
        sequence = self._sequences.get(number)
        if sequence is None:
            return None
        last = self._finish(sequence, sequence.transcript.end(Finish.CANCELLED))
        self.pool.end_step()
        return last

    def cancel_all(self) -> None:
        """Ends every sequence, so that the cache keeps how far each has come."""
        for number in list(self._sequences):
            self.cancel(number)

    def flush(self) -> None:
        """Waits until the cache on disk has all that is meant for it. Any thread may call it."""
        if self._disk:
            self._disk.writer.flush()

    def step(self) -> dict[int, Delta]:
        started = time.perf_counter()
        plan = self._scheduler.plan()
        self.is_stalled = plan.is_empty
        results = [] if self.is_stalled else self.backend.run(plan.batch)

        deltas, first = {}, 0
        for work in plan.work:
            sequence, end = work.sequence, first + work.num_queries
            try:
                if fault := plan.batch.failed.get(sequence.number):
                    delta: Delta | None = sequence.transcript.end(Finish.ERROR, fault)
                else:
                    delta = self._apply(work, results[first:end])
            except Exception as error:
                logger.exception("Request %s failed", sequence.request.call_id)
                delta = Delta(finish=Finish.ERROR, error=f"internal error: {type(error).__name__}")
            if delta is not None:
                deltas[sequence.number] = self._finish(sequence, delta) if delta.finish else delta
            first = end
        self._expire(deltas)
        self.pool.end_step()
        stats, seconds = self._stats, time.perf_counter() - started
        if self._images and self._images.advance(None if plan.is_empty else seconds):
            self.is_stalled = False
            stats.prefill_seconds += time.perf_counter() - started - seconds
        if plan.is_empty:
            return deltas

        decode_share = plan.num_decode_rows / max(1, plan.num_decode_rows + plan.num_prefill_rows)
        stats.steps += 1
        stats.prefill_tokens += plan.num_prefill_rows
        stats.decode_seconds += seconds * decode_share
        stats.prefill_seconds += seconds * (1 - decode_share)
        return deltas

    def _apply(self, work: SequenceWork, results: list[LogitsResult]) -> Delta | None:
        sequence, num_about_prompt = work.sequence, work.num_queries - work.num_samples
        for result in results[:num_about_prompt]:
            if result.fault is not None:
                return sequence.transcript.end(Finish.ERROR, result.fault)
        outputs, deltas = sequence.outputs, []
        if outputs is not None:
            deltas += self._record(work, outputs, results)
        num_computed = work.num_computed
        if work.num_samples:
            sampled = self._accept(work, results[num_about_prompt:])
            deltas += sampled
            num_computed += len(sampled) - 1
        self._cache.commit(sequence, num_computed)
        # After the commit, which may have swapped a block for its twin in the cache.
        if outputs is not None and outputs.shares_scores:
            for at in work.scored:
                sequence.table.remember(at - 1, sequence.tokens[at], outputs.scores[at])
        return add_deltas(deltas) if deltas else None

    def _record(
        self, work: SequenceWork, outputs: PromptOutputs, results: list[LogitsResult]
    ) -> list[Delta]:
        """Stores the step's prompt outputs, and returns the first delta once all are in."""
        sequence = work.sequence
        for position, result in zip(work.scored, results, strict=False):
            assert result.score is not None
            outputs.scores[position] = result.score
        if work.num_masked:
            outputs.masked_scores = tuple(result.score for result in results)
        if work.span is not None and work.span.hidden_out is not None:
            outputs.keep_hidden(work.span.start, work.span.hidden_out)
        if not outputs.is_complete or work.num_computed < sequence.num_needed:
            return []
        sequence.outputs, sequence.prefilled_at = None, time.monotonic()
        first = sequence.transcript.open((), sequence.cached_tokens or 0)
        return [outputs.add_to(first._replace(disk_tokens=sequence.disk_tokens))]

    def _accept(self, work: SequenceWork, results: list[LogitsResult]) -> list[Delta]:
        """A delta for each sampled token, up to the first that differs from its draft."""
        sequence = work.sequence
        deltas: list[Delta] = []
        for result, draft in itertools.zip_longest(results, work.drafts):
            if result.fault is not None:
                return [*deltas, _failure(sequence, result)]
            sequence.append(result.token_id)
            deltas.append(sequence.transcript.push(result.token_id, result.score))
            if deltas[-1].finish is not None or result.token_id != draft:
                break
        self._stats.generated_tokens += len(deltas)
        self._stats.drafted_tokens += len(work.drafts)
        self._stats.accepted_tokens += len(deltas) - 1
        return deltas

    def _expire(self, deltas: dict[int, Delta]) -> None:
        now = time.monotonic()
        for number in [number for number, deadline in self._deadlines.items() if deadline <= now]:
            sequence = self._sequences[number]
            last = self._finish(sequence, sequence.transcript.end(Finish.TIME_LIMIT))
            deltas[number] = add_deltas([deltas[number], last]) if number in deltas else last

    def _finish(self, sequence: SequenceState, last: Delta) -> Delta:
        """Frees the sequence, and adds its times to its last delta."""
        del self._sequences[sequence.number]
        self._deadlines.pop(sequence.number, None)
        self._scheduler.remove(sequence)
        if self._images and sequence.images:
            is_last = not any(other.images for other in self._sequences.values())
            self._images.forget(sequence.images, is_last=is_last)
        if not sequence.prefill_done:
            return last
        times = Times(
            queued_s=sequence.admitted_at - sequence.submitted_at,
            prefill_s=sequence.prefilled_at - sequence.admitted_at,
            inference_s=time.monotonic() - sequence.admitted_at,
        )
        return last._replace(times=times)


def _failure(sequence: SequenceState, result: LogitsResult) -> Delta:
    """The last delta of a sequence for which no token could be sampled."""
    matcher = sequence.sampling_state.matcher
    is_callers = result.fault == NO_TOKEN_LEFT
    fault = (is_callers and matcher and matcher.fault_after(sequence.output)) or result.fault
    return sequence.transcript.end(Finish.ERROR, fault)._replace(is_callers_error=is_callers)

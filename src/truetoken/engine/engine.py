"""The engine's step: plan, run, apply. It has no threads and does no I/O."""

import itertools
import logging
import time
from dataclasses import replace

from truetoken.batch import Backend, LogitsResult
from truetoken.engine.cache.cache import Cache
from truetoken.engine.sampling import SamplingState
from truetoken.engine.scheduler import Scheduler
from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.speculator import Speculator
from truetoken.engine.step_plan import Work
from truetoken.grammar.compiler import CompiledGrammar, GrammarCompiler
from truetoken.grammar.matcher import GrammarMatcher
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.transcript import Transcript
from truetoken.types import Delta, EngineStats, Finish, ModelCard, Request, add_deltas

logger = logging.getLogger(__name__)


class Engine:
    """Sequences are known by the numbers that `add` returns."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        card: ModelCard,
        *,
        num_blocks: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.backend = backend
        self.tokenizer = tokenizer
        self.card = card
        self.grammars = GrammarCompiler(tokenizer, card)
        self._cache = Cache(backend, num_blocks)
        self._stats = EngineStats(num_blocks=num_blocks)
        self._scheduler = Scheduler(
            self._cache,
            self._stats,
            speculator,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
        )
        self._numbers = itertools.count()
        self._sequences: dict[int, SequenceState] = {}
        self._deadlines: dict[int, float] = {}
        forced = card.generation_config.get("forced_bos_token_id")
        self._forced_first_id = forced if card.is_encoder_decoder and type(forced) is int else None

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> EngineStats:
        num_running = len(self._scheduler.running)
        return replace(
            self._stats,
            num_running=num_running,
            num_waiting=len(self._sequences) - num_running,
            num_free_blocks=self._cache.pool.num_free,
        )

    def add(
        self,
        request: Request,
        submitted_at: float | None = None,
        compiled: CompiledGrammar | None = None,
    ) -> int:
        """`submitted_at` is a time.monotonic() from which the request's time limit counts.

        `compiled` is the request's grammar. Compiling it here would hold up every other sequence.
        """
        card, number = self.card, next(self._numbers)
        matcher, forced = None, self._forced_first_id
        if request.grammar is not None:
            compiled = compiled or self.grammars.compile(request.grammar)
            matcher = GrammarMatcher(compiled, card.eos_ids, num_forced=int(forced is not None))
        sequence = SequenceState(
            number,
            request,
            Transcript(request, self.tokenizer, eos_ids=card.eos_ids, context_len=card.context_len),
            SamplingState(request, eos_ids=card.eos_ids, forced_first_id=forced, matcher=matcher),
            self.backend.shape.decoder_start_id,
            submitted_at or time.monotonic(),
        )
        self._check(request, sequence.sampling_state)
        self._sequences[number] = sequence
        self._scheduler.add(sequence)
        if (seconds := request.stopping.max_time_s) is not None:
            self._deadlines[number] = sequence.submitted_at + seconds
        return number

    def cancel(self, number: int) -> Delta | None:
        """Frees the sequence and returns its last delta, unless it has finished already."""
        sequence = self._sequences.get(number)
        return self._end(sequence, Finish.CANCELLED) if sequence else None

    def step(self) -> dict[int, Delta]:
        started = time.perf_counter()
        plan = self._scheduler.plan()
        planned = time.perf_counter()
        results = self.backend.run(plan.batch)
        self._stats.backend_seconds += time.perf_counter() - planned

        deltas, first = {}, 0
        for work in plan.work:
            sequence, end = work.sequence, first + len(work.scored) + work.num_samples
            try:
                delta = self._apply(work, results[first:end])
            except Exception as error:
                logger.exception("Request %s failed", sequence.request.call_id)
                delta = Delta(finish=Finish.ERROR, error=f"internal error: {type(error).__name__}")
            if delta is not None:
                deltas[sequence.number] = delta
                if delta.finish is not None:
                    self._drop(sequence)
            first = end
        self._expire(deltas)

        stats, seconds = self._stats, time.perf_counter() - started
        decode_share = plan.num_decode_rows / max(1, plan.num_decode_rows + plan.num_prefill_rows)
        stats.steps += 1
        stats.prefill_tokens += plan.num_prefill_rows
        stats.decode_seconds += seconds * decode_share
        stats.prefill_seconds += seconds * (1 - decode_share)
        return deltas

    def _check(self, request: Request, sampling: SamplingState) -> None:
        """The service has checked all this. What slipped past it must not fail a whole batch."""
        ids = [*request.prompt_ids, *request.target_ids, *request.logprobs.token_ids]
        ids += [sampling.min_id, sampling.max_id]
        if not 0 < len(request.prompt_ids) <= self.card.context_len - len(request.target_ids):
            raise ValueError("the prompt is empty or longer than the context")
        if min(ids) < 0 or max(ids) >= self.card.vocab_size:
            raise ValueError("a token id is outside the vocabulary")

    def _apply(self, work: Work, results: list[LogitsResult]) -> Delta | None:
        sequence = work.sequence
        self._cache.commit(sequence, work.num_computed)
        for position, result in zip(work.scored, results, strict=False):
            if result.score is None:
                return sequence.transcript.end(Finish.ERROR, result.fault)
            sequence.scores[position] = result.score
            sequence.table.remember(position - 1, result.token_id, result.score)

        deltas = []
        if not sequence.opened:
            if sequence.num_scored < sequence.prompt_len or work.num_computed < sequence.num_needed:
                return None
            scores = tuple(sequence.scores[bool(sequence.source) :])
            deltas.append(sequence.transcript.open(scores, sequence.cached_tokens or 0))
            sequence.opened, sequence.opened_at, sequence.scores = True, time.monotonic(), []
        if work.num_samples:
            deltas += self._accept(work, results[len(work.scored) :])
        return add_deltas(deltas) if deltas else None

    def _accept(self, work: Work, results: list[LogitsResult]) -> list[Delta]:
        """Takes the sampled tokens, up to the first that differs from its draft."""
        sequence, deltas = work.sequence, []
        for result, draft in itertools.zip_longest(results, work.drafts):
            if result.fault is not None:
                matcher = sequence.sampling_state.matcher
                fault = (matcher and matcher.fault_after(sequence.output)) or result.fault
                deltas.append(sequence.transcript.end(Finish.ERROR, fault))
                return deltas
            sequence.tokens.append(result.token_id)
            deltas.append(sequence.transcript.push(result.token_id, result.score))
            if deltas[-1].finish is not None or result.token_id != draft:
                break
        self._cache.commit(sequence, len(sequence.tokens) - 1)
        self._stats.generated_tokens += len(deltas)
        self._stats.drafted_tokens += len(work.drafts)
        self._stats.accepted_tokens += len(deltas) - 1
        return deltas

    def _expire(self, deltas: dict[int, Delta]) -> None:
        now = time.monotonic()
        for number in [number for number, deadline in self._deadlines.items() if deadline <= now]:
            last = self._end(self._sequences[number], Finish.TIME_LIMIT)
            deltas[number] = add_deltas([deltas[number], last]) if number in deltas else last

    def _end(self, sequence: SequenceState, finish: Finish) -> Delta:
        self._drop(sequence)
        return sequence.transcript.end(finish)

    def _drop(self, sequence: SequenceState) -> None:
        del self._sequences[sequence.number]
        self._deadlines.pop(sequence.number, None)
        self._scheduler.remove(sequence)
        if sequence.opened:
            self._stats.num_timed += 1
            self._stats.queued_seconds += sequence.admitted_at - sequence.submitted_at
            self._stats.reading_seconds += sequence.opened_at - sequence.admitted_at
            self._stats.running_seconds += time.monotonic() - sequence.admitted_at

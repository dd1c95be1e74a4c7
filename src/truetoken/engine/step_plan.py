"""One step's batch as it is put together, with what each sequence asked of it."""

from dataclasses import dataclass, field

from truetoken.batch import Batch, LogitsQuery, Span
from truetoken.engine.cache.cache import Cache
from truetoken.engine.images import ImageEncoder
from truetoken.engine.prompt_outputs import PromptOutputs
from truetoken.engine.sequence import SequenceState


@dataclass(slots=True)
class SequenceWork:
    """A sequence's share of a step. Its queries are consecutive, in the order of these fields."""

    sequence: SequenceState
    num_computed: int  # after the step, not counting drafts
    span: Span | None = None
    scored: list[int] = field(default_factory=list)  # positions
    num_distributions: int = 0
    num_masked: int = 0  # an encoder's queries, which come with no others
    num_samples: int = 0
    drafts: list[int] = field(default_factory=list)

    @property
    def num_queries(self) -> int:
        return len(self.scored) + self.num_distributions + self.num_masked + self.num_samples


class StepPlan:
    def __init__(self, cache: Cache, images: ImageEncoder | None, budget: int) -> None:
        self.batch = Batch()
        self.work: list[SequenceWork] = []
        self.budget = budget  # rows left
        self.num_decode_rows = 0
        self.num_prefill_rows = 0
        self.num_deferred_rows = 0  # of sequences that it admitted, and that wait for the disk
        self.awaiting_images: set[str] = set()  # the calls with a sequence that does
        self._cache, self._images = cache, images
        self._asked: set[LogitsQuery] = set()

    @property
    def is_empty(self) -> bool:
        return not (self.work or self.batch.copies)

    def decode(self, sequence: SequenceState, drafts: list[int]) -> None:
        """Adds a span of the latest token and its drafts, with a sample after each."""
        if drafts and (matcher := sequence.sampling_state.matcher):
            drafts = drafts[: matcher.num_allowed(sequence.output, drafts)]
        work = SequenceWork(sequence, len(sequence.tokens), drafts=drafts)
        self._add_span(
            work, self._cache.span(sequence, [sequence.tokens[-1], *drafts], len(drafts))
        )
        self._add_samples(work)
        self.work.append(work)
        self.num_decode_rows += 1 + len(drafts)

    def can_start(self, sequence: SequenceState) -> bool:
        """Whether the step has rows left for a new sequence.

        An encoder takes its input whole, so only a step's first prefill may pass the budget.
        """
        return self.budget > 0 and (
            sequence.num_encoded <= self.budget or not self.num_prefill_rows
        )

    def start(self, sequence: SequenceState) -> None:
        """Adds an admitted sequence's first prefill, and counts its encoder's rows."""
        self._cache.start(sequence, self.batch)
        if self.batch.sources and self.batch.sources[-1].sequence == sequence.number:
            self.budget = max(1, self.budget - len(sequence.source))
            self.num_prefill_rows += len(sequence.source)
        self.prefill(sequence)

    def prefill(self, sequence: SequenceState) -> None:
        """Adds as much of the prompt and its outputs as fits, and at the end the first sample."""
        start, needed, outputs = sequence.table.num_computed, sequence.num_needed, sequence.outputs
        end = needed if sequence.is_one_span else max(start, min(needed, start + self.budget))
        if sequence.images and self._images and end > start:
            if fault := self._images.fault(sequence.images, start):
                self.batch.failed[sequence.number] = fault
                self.work.append(SequenceWork(sequence, start))
                return
            meant, is_first = end, not self.num_prefill_rows
            end = self._images.span_end(sequence.images, start, meant, may_exceed=is_first)
            if end < meant:
                self.awaiting_images.add(sequence.request.call_id)
            if end == start:
                return
        work = SequenceWork(sequence, end)
        if end > start:
            span = self._cache.span(sequence, sequence.tokens[start:end])
            self._add_span(work, outputs.with_hidden_out(span) if outputs else span)
        if outputs is not None and sequence.request.masked:
            self._add_masked(work, outputs)
        has_outputs = outputs is None or (
            self._add_scores(work, outputs) & self._add_distributions(work, outputs)
        )
        if sequence.transcript.limit and end == needed and has_outputs:
            self._add_samples(work)
        self.work.append(work)
        self.num_prefill_rows += end - start

    def _add_span(self, work: SequenceWork, span: Span) -> None:
        if self._images and (images := work.sequence.images):
            span = self._images.with_images(span, images)
        work.span = span
        self.batch.spans.append(span)
        self.budget -= len(span.token_ids)

    def _add_masked(self, work: SequenceWork, outputs: PromptOutputs) -> None:
        """Asks for all the masked scores, in the one step that an encoder's prompt takes."""
        table, masked = work.sequence.table, work.sequence.request.masked
        self.batch.queries += (outputs.score_query(table.slot(at), token) for at, token in masked)
        work.num_masked = len(masked)

    def _add_scores(self, work: SequenceWork, outputs: PromptOutputs) -> bool:
        """Adds queries for prompt scores. True if the prompt will have them all after this step."""
        sequence, table = work.sequence, work.sequence.table
        for position in range(outputs.next_score, min(sequence.prompt_len, work.num_computed + 1)):
            before, token = position - 1, sequence.tokens[position]
            if known := outputs.from_cached(table.recall(before, token)):
                outputs.scores[position] = known
            else:
                query = outputs.score_query(table.slot(before), token)
                # A cached row's score costs budget. If another sequence asks the same in this
                # step, the answer will be in the cache by the next.
                if before < table.num_computed:
                    if self.budget <= 0 or (outputs.shares_scores and query in self._asked):
                        break
                    self._asked.add(query)
                    self.budget -= 1
                self.batch.queries.append(query)
                work.scored.append(position)
            outputs.next_score = position + 1
        return outputs.next_score == sequence.prompt_len

    def _add_distributions(self, work: SequenceWork, outputs: PromptOutputs) -> bool:
        table = work.sequence.table
        for position in range(outputs.next_distribution, work.num_computed):
            if position < table.num_computed:
                if self.budget <= 0:
                    break
                self.budget -= 1
            self.batch.queries.append(outputs.distribution_query(table.slot(position)))
            work.num_distributions += 1
        return outputs.next_distribution == work.sequence.prompt_len

    def _add_samples(self, work: SequenceWork) -> None:
        sequence, logprobs = work.sequence, work.sequence.request.logprobs
        output = sequence.output
        work.num_samples = 1 + len(work.drafts)
        for ahead in range(work.num_samples):
            slot = sequence.table.slot(len(sequence.tokens) - 1 + ahead)
            spec = sequence.sampling_state.after(output + work.drafts[:ahead] if ahead else output)
            query = LogitsQuery(slot, spec, logprobs.output, logprobs.token_ids, logprobs.entropy)
            self.batch.queries.append(query)

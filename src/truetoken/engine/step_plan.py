"""One step's batch as it is put together, with what each sequence asked of it."""

from dataclasses import dataclass, field

from truetoken.batch import Batch, LogitsQuery, Span
from truetoken.engine.sequence import SequenceState


@dataclass(slots=True)
class Work:
    """A sequence's share of a step. Its queries are consecutive: first scores, then samples."""

    sequence: SequenceState
    num_computed: int  # after the step, not counting drafts
    scored: list[int] = field(default_factory=list)  # positions
    num_samples: int = 0
    drafts: list[int] = field(default_factory=list)


class StepPlan:
    def __init__(self, budget: int) -> None:
        self.batch = Batch()
        self.work: list[Work] = []
        self.budget = budget  # rows left
        self.num_decode_rows = 0
        self.num_prefill_rows = 0
        self._asked: set[LogitsQuery] = set()

    def decode(self, sequence: SequenceState, drafts: list[int]) -> None:
        """The latest token and the drafts after it, with a sample after each."""
        if drafts and (matcher := sequence.sampling_state.matcher):
            drafts = drafts[: matcher.num_allowed(sequence.output, drafts)]
        self._add_span(sequence, [sequence.tokens[-1], *drafts])
        work = Work(sequence, len(sequence.tokens), drafts=drafts)
        self._add_samples(work)
        self.work.append(work)
        self.num_decode_rows += 1 + len(drafts)

    def prefill(self, sequence: SequenceState) -> None:
        """As much of the prompt and its scores as the budget allows, and then the first sample."""
        start, needed = sequence.table.num_computed, sequence.num_needed
        end = max(start, min(needed, start + self.budget))
        if end > start:
            self._add_span(sequence, sequence.tokens[start:end])
        work = Work(sequence, end)
        self._add_scores(work)
        if (
            sequence.transcript.limit
            and end == needed
            and sequence.num_scored == sequence.prompt_len
        ):
            self._add_samples(work)
        self.work.append(work)
        self.num_prefill_rows += end - start

    def can_start(self, sequence: SequenceState) -> bool:
        """An encoder takes its input whole, so only a step's first prefill may pass the budget."""
        return self.budget > 0 and (
            len(sequence.source) <= self.budget or not self.num_prefill_rows
        )

    def start(self, sequence: SequenceState) -> None:
        """The first prefill after an admission, which may have given the encoder work."""
        if self.batch.sources and self.batch.sources[-1].sequence == sequence.number:
            self.budget = max(1, self.budget - len(sequence.source))
            self.num_prefill_rows += len(sequence.source)
        self.prefill(sequence)

    def _add_span(self, sequence: SequenceState, tokens: list[int]) -> None:
        table, source = sequence.table, sequence.source_table
        encoded = (source.ids if source else (), len(sequence.source))
        self.batch.spans.append(
            Span(sequence.number, tokens, table.num_computed, table.ids, *encoded)
        )
        self.budget -= len(tokens)

    def _add_scores(self, work: Work) -> None:
        sequence, table = work.sequence, work.sequence.table
        num_top = sequence.request.logprobs.prompt
        if num_top is None:
            return
        for position in range(sequence.num_scored, min(sequence.prompt_len, work.num_computed + 1)):
            before, token = position - 1, sequence.tokens[position]
            if known := table.recall(before, token, num_top):
                sequence.scores[position] = known
            else:
                query = LogitsQuery(table.slot(before), token, num_top)
                # A cached row's score costs budget. If another sequence asks the same in this
                # step, the answer will be in the cache by the next.
                if before < table.num_computed:
                    if self.budget <= 0 or query in self._asked:
                        return
                    self._asked.add(query)
                    self.budget -= 1
                self.batch.queries.append(query)
                work.scored.append(position)
            sequence.num_scored = position + 1

    def _add_samples(self, work: Work) -> None:
        sequence, logprobs = work.sequence, work.sequence.request.logprobs
        output = sequence.output
        work.num_samples = 1 + len(work.drafts)
        for ahead in range(work.num_samples):
            slot = sequence.table.slot(len(sequence.tokens) - 1 + ahead)
            spec = sequence.sampling_state.after(output + work.drafts[:ahead] if ahead else output)
            self.batch.queries.append(LogitsQuery(slot, spec, logprobs.output, logprobs.token_ids))

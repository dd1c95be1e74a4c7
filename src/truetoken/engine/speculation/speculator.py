"""How many draft tokens to verify in a step.

Drafts never change a reply: each position is sampled as usual, and a draft counts only if the
sample agrees. So all that is decided here is whether an extra row is likely to pay for itself.
Costs are in steps of one row.
"""

import itertools
from collections.abc import Iterator

from truetoken.batch import StepCost
from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.draft_model import DraftModel
from truetoken.engine.speculation.prompt_lookup import PromptLookup

_MAX_DRAFTS = 11

# The draft model runs only while it has credit: the time that it has saved, less the time that it
# has taken, plus a small share of every step so that it is tried again.
_ALLOWANCE = 0.02
_OPENING_CREDIT = 8.0
_MAX_CREDIT = 100.0
_DRAFT_CHANCE = 0.7  # that the draft model's next token will be accepted


class _StepEstimate:
    """The step as planned so far."""

    def __init__(self, step_cost: StepCost, num_sequences: int) -> None:
        self._step_cost = step_cost
        self.rows = num_sequences
        self.tokens = float(num_sequences)  # expected
        self.cost = step_cost.of(num_sequences)

    @property
    def row_cost(self) -> float:
        return self._step_cost.of(self.rows + 1) - self._step_cost.of(self.rows)

    def pays(self, chance: float, draft_cost: float = 0.0) -> bool:
        """Whether one more row raises the tokens expected for each unit of cost."""
        return chance * self.cost > (self.row_cost + draft_cost) * self.tokens

    def add_row(self, chance: float) -> None:
        self.cost += self.row_cost
        self.tokens += chance
        self.rows += 1


class Speculator:
    def __init__(self, step_cost: StepCost, draft_model: DraftModel | None = None) -> None:
        self._step_cost = step_cost
        self._draft_model = draft_model
        self._lookups: dict[SequenceState, PromptLookup] = {}
        self._credit = _OPENING_CREDIT
        self._lengths: dict[SequenceState, int] = {}  # when the draft model last drafted

    def propose(
        self, decoding: list[SequenceState], spare_rows: int
    ) -> dict[SequenceState, list[int]]:
        """Draft tokens for a step of these sequences."""
        self._settle(len(decoding))
        if not 0 < len(decoding) <= 2 * self._step_cost.num_cheap_rows:
            return {}
        estimate, drafts = _StepEstimate(self._step_cost, len(decoding)), {}
        for sequence in decoding:
            num_left = sequence.transcript.limit - (len(sequence.tokens) - sequence.prompt_len)
            most = min(_MAX_DRAFTS, num_left - 1, spare_rows // len(decoding))
            drafts[sequence] = self._draft(sequence, estimate, most) if most > 0 else []
        return drafts

    def forget(self, sequence: SequenceState) -> None:
        self._lookups.pop(sequence, None)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def _draft(self, sequence: SequenceState, estimate: _StepEstimate, most: int) -> list[int]:
        lookup = self._lookups.get(sequence) or self._lookups.setdefault(sequence, PromptLookup())
        candidates = lookup.drafts(sequence.tokens)
        first = next(candidates, None)
        model = self._draft_model
        if model and (first is None or first[1] < _DRAFT_CHANCE):
            catching_up = model.cost * (self._step_cost.of(model.backlog(sequence)) - 1)
            if self._credit > catching_up and estimate.pays(_DRAFT_CHANCE, model.cost):
                cost_before = estimate.cost
                drafts = self._take(model.drafts(sequence), estimate, most, model.cost)
                self._credit -= catching_up + estimate.cost - cost_before
                self._lengths[sequence] = len(sequence.tokens)
                return drafts
        return (
            self._take(itertools.chain([first], candidates), estimate, most, 0.0) if first else []
        )

    def _take(
        self,
        candidates: Iterator[tuple[int, float]],
        estimate: _StepEstimate,
        most: int,
        draft_cost: float,
    ) -> list[int]:
        drafts: list[int] = []
        survival = 1.0
        for token, chance in candidates:
            estimate.cost += draft_cost
            survival *= chance
            if not estimate.pays(survival):
                break
            estimate.add_row(survival)
            drafts.append(token)
            if len(drafts) == most or (
                draft_cost and not estimate.pays(survival * _DRAFT_CHANCE, draft_cost)
            ):
                break
        return drafts

    def _settle(self, num_decoding: int) -> None:
        """Credits the draft model with the steps that its last drafts saved."""
        saved = sum(max(0, len(s.tokens) - length - 1) for s, length in self._lengths.items())
        token_cost = self._step_cost.of(max(1, num_decoding)) / max(1, num_decoding)
        self._credit = min(_MAX_CREDIT, self._credit + saved * token_cost + _ALLOWANCE)
        self._lengths.clear()

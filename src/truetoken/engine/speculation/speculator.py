"""How many guessed tokens to check in a step.

Guesses never change a reply: each position is drawn as usual, and a guess counts only if the draw
agrees. So all that is decided here is whether an extra row is likely to pay for itself. Costs are
in steps of one row.
"""

import itertools
from collections.abc import Iterator

from truetoken.engine.sequence import SequenceState
from truetoken.engine.speculation.draft_model import DraftModel
from truetoken.engine.speculation.prompt_lookup import PromptLookup

_MAX_DRAFTS = 11
# A step is bound by reading the weights up to a few rows, and by arithmetic from there on.
_FREE_ROWS = 4
_FREE_ROW_COST = 0.06
_ROW_COST = 0.19

# The draft model spends from an account, which earns what it saves and a small share of each step.
_ALLOWANCE = 0.02
_OPENING_CREDIT = 8.0
_MAX_CREDIT = 100.0
_DRAFT_CHANCE = 0.7  # of a guess that the draft model has yet to make


def _step_cost(rows: int) -> float:
    return 1 + _FREE_ROW_COST * (min(rows, _FREE_ROWS) - 1) + _ROW_COST * max(0, rows - _FREE_ROWS)


class _StepEstimate:
    """The step as planned so far."""

    def __init__(self, num_sequences: int) -> None:
        self.rows = num_sequences
        self.tokens = float(num_sequences)  # expected
        self.cost = _step_cost(num_sequences)

    @property
    def row_cost(self) -> float:
        return _step_cost(self.rows + 1) - _step_cost(self.rows)

    def pays(self, chance: float, guess_cost: float = 0.0) -> bool:
        """Whether one more row raises the tokens expected for each unit of cost."""
        return chance * self.cost > (self.row_cost + guess_cost) * self.tokens

    def add_row(self, chance: float) -> None:
        self.cost += self.row_cost
        self.tokens += chance
        self.rows += 1


class Speculator:
    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self._draft_model = draft_model
        self._lookups: dict[SequenceState, PromptLookup] = {}
        self._credit = _OPENING_CREDIT
        self._lengths: dict[SequenceState, int] = {}  # when the draft model last drafted

    def propose(
        self, decoding: list[SequenceState], spare_rows: int
    ) -> dict[SequenceState, list[int]]:
        """Guesses for a step of these sequences, with blocks reserved for them."""
        self._settle(len(decoding))
        if not 0 < len(decoding) <= 2 * _FREE_ROWS:
            return {}
        estimate, drafts = _StepEstimate(len(decoding)), {}
        for sequence in decoding:
            num_left = sequence.transcript.limit - (len(sequence.tokens) - sequence.prompt_len)
            most = min(_MAX_DRAFTS, num_left - 1, spare_rows // len(decoding))
            guesses = self._guess(sequence, estimate, most) if most > 0 else []
            assert sequence.block_table is not None
            if guesses and sequence.block_table.reserve(len(sequence.tokens) + len(guesses)):
                drafts[sequence] = guesses
        return drafts

    def forget(self, sequence: SequenceState) -> None:
        self._lookups.pop(sequence, None)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def _guess(self, sequence: SequenceState, estimate: _StepEstimate, most: int) -> list[int]:
        lookup = self._lookups.get(sequence) or self._lookups.setdefault(sequence, PromptLookup())
        guesses = lookup.guesses(sequence.tokens)
        first = next(guesses, None)
        model = self._draft_model
        if model and (first is None or first[1] < _DRAFT_CHANCE):
            catching_up = model.cost * (_step_cost(model.backlog(sequence)) - 1)
            if self._credit > catching_up and estimate.pays(_DRAFT_CHANCE, model.cost):
                cost_before = estimate.cost
                drafts = self._take(model.guesses(sequence), estimate, most, model.cost)
                self._credit -= catching_up + estimate.cost - cost_before
                self._lengths[sequence] = len(sequence.tokens)
                return drafts
        return self._take(itertools.chain([first], guesses), estimate, most, 0.0) if first else []

    def _take(
        self,
        guesses: Iterator[tuple[int, float]],
        estimate: _StepEstimate,
        most: int,
        guess_cost: float,
    ) -> list[int]:
        drafts: list[int] = []
        survival = 1.0
        for token, chance in guesses:
            estimate.cost += guess_cost
            survival *= chance
            if not estimate.pays(survival):
                break
            estimate.add_row(survival)
            drafts.append(token)
            if len(drafts) == most or (
                guess_cost and not estimate.pays(survival * _DRAFT_CHANCE, guess_cost)
            ):
                break
        return drafts

    def _settle(self, num_decoding: int) -> None:
        """Credits the draft model with the steps that its last guesses saved."""
        saved = sum(max(0, len(s.tokens) - length - 1) for s, length in self._lengths.items())
        token_cost = _step_cost(max(1, num_decoding)) / max(1, num_decoding)
        self._credit = min(_MAX_CREDIT, self._credit + saved * token_cost + _ALLOWANCE)
        self._lengths.clear()

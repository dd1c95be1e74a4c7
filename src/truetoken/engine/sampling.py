"""A request's options, turned into the sample spec for one position."""

import math
from dataclasses import replace

from truetoken.batch import SampleSpec
from truetoken.grammar.matcher import GrammarMatcher
from truetoken.types import Request

_MAX_BOOST = 1e30  # far past certainty, and still finite


class SamplingState:
    def __init__(
        self,
        request: Request,
        *,
        eos_ids: frozenset[int],
        forced_first_id: int | None,
        matcher: GrammarMatcher | None = None,
    ) -> None:
        sampling, stopping = request.sampling, request.stopping
        self._request = request
        self.matcher = matcher
        self._forced_first_id = forced_first_id
        self._eos_ids = tuple(eos_ids)
        self.max_id = max(*eos_ids, *stopping.id_range, *sampling.id_range)  # the highest id named
        repeats = sampling.repetition_penalty != 1
        self._counts_prompt = repeats and sampling.repetition_penalty_scope == "all"
        self._counts_output = repeats or any(
            (sampling.presence_penalty, sampling.frequency_penalty)
        )

    def after(self, output: list[int]) -> int | SampleSpec:
        """How to choose the token that follows `output`, or the token itself if it is forced."""
        request, position = self._request, len(output)
        if position == 0 and self._forced_first_id is not None:
            return self._forced_first_id

        banned, stopping = request.sampling.banned_after(output), request.stopping
        if position == (0 if self._forced_first_id is None else 1):
            banned += request.sampling.banned_first_ids
        if position < stopping.min_tokens:
            banned += (*(() if stopping.ignore_eos else self._eos_ids), *stopping.token_ids)

        history = output if self._counts_output else []
        if self._counts_prompt:
            history = [*request.prompt_ids, *output]
        if (last_n := request.sampling.repeat_last_n) >= 0:
            history = history[max(0, len(history) - last_n) :]

        boost, penalty = 0.0, request.sampling.length_penalty
        if penalty and position > penalty.start_index:
            # Multiplied out, since pow differs in the last bit between C libraries.
            growth = math.prod([float(penalty.decay_factor)] * (position - penalty.start_index))
            boost = min(growth - 1, _MAX_BOOST)

        return SampleSpec(
            request.sampling,
            request.seed,
            request.choice,
            position,
            history,
            banned,
            self.matcher.mask_after(output) if self.matcher else None,
            boosted=self._eos_ids if boost else (),
            boost=boost,
            processed=request.logprobs.processed,
        )

    def likeliest_after(self, output: list[int]) -> int | SampleSpec:
        """Like `after`, but greedy, and scored after the masks and penalties."""
        spec = self.after(output)
        if isinstance(spec, int):
            return spec
        return spec._replace(sampling=replace(spec.sampling, temperature=0.0), processed=True)

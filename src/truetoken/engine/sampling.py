"""A request's options, turned into the sample spec for one position."""

import math
from dataclasses import replace
from itertools import chain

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
        self._ending_ids = (*(() if stopping.ignore_eos else eos_ids), *stopping.token_ids)
        named = [
            *eos_ids,
            *stopping.token_ids,
            *(sampling.allowed_token_ids or ()),
            *(token for token, _ in sampling.logit_bias),
            *chain.from_iterable(sampling.banned_sequences),
        ]
        self.min_id, self.max_id = min(named, default=0), max(named, default=0)
        repeats = sampling.repetition_penalty != 1
        self._counts_prompt = repeats and sampling.repetition_penalty_scope == "all"
        self._counts_output = repeats or any(
            (sampling.presence_penalty, sampling.frequency_penalty)
        )
        # By the length of what must come first, and then by those ids.
        self._banned_after: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *before, last in sampling.banned_sequences:
            self._banned_after.setdefault(len(before), {}).setdefault(tuple(before), []).append(
                last
            )

    def after(self, output: list[int]) -> int | SampleSpec:
        """How to choose the token that follows `output`, or the token itself if it is forced."""
        request, position = self._request, len(output)
        if position == 0 and self._forced_first_id is not None:
            return self._forced_first_id

        banned = list(self._ending_ids) if position < request.stopping.min_tokens else []
        for length, endings in self._banned_after.items():
            if length <= position:
                banned += endings.get(tuple(output[position - length :]), ())

        history = output if self._counts_output else []
        if self._counts_prompt:
            history = [*request.prompt_ids, *output]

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
        """The same choice made greedily, and scored after its masks and penalties."""
        spec = self.after(output)
        if isinstance(spec, int):
            return spec
        return spec._replace(sampling=replace(spec.sampling, temperature=0.0), processed=True)

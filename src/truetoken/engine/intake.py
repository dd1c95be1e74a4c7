"""Turns a call's requests into sequences, on any thread, to keep the work off the engine's."""

import itertools
import math
from collections.abc import Mapping, Sequence

from truetoken.batch import ModelShape
from truetoken.cards import ModelCard
from truetoken.engine.sampling import SamplingState
from truetoken.engine.sequence import SequenceState
from truetoken.grammar.compiler import CompiledGrammars
from truetoken.grammar.matcher import GrammarMatcher
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.transcript import Transcript
from truetoken.types import Logprobs, Request

_NO_LOGPROBS = Logprobs()


class Intake:
    def __init__(
        self,
        shape: ModelShape,
        tokenizer: Tokenizer,
        card: ModelCard,
        adapters: Mapping[str, object],
    ) -> None:
        self._adapters = adapters
        self._shape, self._tokenizer, self._card = shape, tokenizer, card
        self._numbers = itertools.count()
        forced = card.generation_config.get("forced_bos_token_id")
        self._forced_first_id = forced if card.is_encoder_decoder and type(forced) is int else None

    def sequences(
        self, requests: Sequence[Request], compiled: CompiledGrammars, submitted_at: float
    ) -> list[SequenceState | Exception]:
        """A sequence for each request, or the error that refused it.

        `submitted_at` is a time.monotonic() from which the requests' time limits count.
        """
        made: list[SequenceState | Exception] = []
        for request in requests:
            try:
                made.append(self._sequence(request, compiled, submitted_at))
            except Exception as error:  # a fault of the service's must not fail the whole call
                made.append(error)
        return made

    def _sequence(self, request: Request, compiled: CompiledGrammars, at: float) -> SequenceState:
        card, forced, matcher = self._card, self._forced_first_id, None
        self._check(request)
        if request.grammar is not None:
            grammar = compiled[request.grammar]
            matcher = GrammarMatcher(grammar, card.eos_ids, num_forced=int(forced is not None))
        eos_ids = card.eos_ids
        return SequenceState(
            next(self._numbers),
            request,
            Transcript(request, self._tokenizer, eos_ids=eos_ids, context_len=card.context_len),
            SamplingState(request, eos_ids=eos_ids, forced_first_id=forced, matcher=matcher),
            self._shape,
            at,
            None if request.adapter is None else self._adapters[request.adapter],
        )

    def _check(self, request: Request) -> None:
        """Repeats the service's checks, so that a request that slips past cannot fail a batch."""
        num_prompt, num_target = len(request.prompt_ids), len(request.target_ids)
        if not 0 < num_prompt <= self._card.context_len - num_target:
            raise ValueError("the prompt is empty or longer than the context")
        ids = [*request.prompt_ids, *request.target_ids, *request.logprobs.token_ids]
        ids += (token_id for _, token_id in request.masked)
        ids += (*request.sampling.id_range, *request.stopping.id_range)
        if min(ids) < 0 or max(ids) >= self._card.vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        of_views = (at for view in request.views for at in (view.start, view.end))
        edges = [0, *of_views, num_prompt - 1]
        if request.views and (self._shape.vision is None or edges != sorted(edges)):
            raise ValueError("the model takes no images, or a token must follow each of them")
        length = 1 + num_target if self._card.is_encoder_decoder else num_prompt
        if not 0 <= (request.logprobs.distributions_from or 0) < length:
            raise ValueError("the first distribution is outside the prompt")
        if not 0 < request.logprobs.temperature < math.inf:
            raise ValueError("the temperature of scores must be positive")
        if request.pooled is not None and (self._shape.pooler is None or request.hidden_layers):
            raise ValueError("the model does not pool, or hidden states are wanted too")
        needs_logits = request.stopping.max_tokens != 0 or request.logprobs != _NO_LOGPROBS
        if request.masked:
            self._check_masked(request)
        elif needs_logits and not self._shape.generates:
            raise ValueError("the model has no logits")
        if layers := request.hidden_layers:
            known = range(self._shape.num_layers + 1 if self._shape.num_layers else 0)
            if list(layers) != [layer for layer in known if layer in layers]:
                raise ValueError("the hidden layers must be rising layers of the model")

    def _check_masked(self, request: Request) -> None:
        if not self._shape.fills_masks:
            raise ValueError("the model has no masked-LM head")
        if not all(0 <= position < len(request.prompt_ids) for position, _ in request.masked):
            raise ValueError("a masked position is outside the prompt")
        logprobs = request.logprobs
        only_scores = logprobs.prompt is not None and logprobs.distributions_from is None
        if request.stopping.max_tokens != 0 or not only_scores:
            raise ValueError("masked positions give prompt scores, and no tokens or distributions")

"""Calls whose result is an array over a prompt's positions. They sample nothing."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

from truetoken.errors import GenerationError, InvalidRequestError
from truetoken.service import checks
from truetoken.service.call import Choice
from truetoken.service.continuations import Ids
from truetoken.service.options import Options
from truetoken.service.preparation import PreparedCall
from truetoken.service.prompts import Prompt
from truetoken.service.scoring import scoring_temperature
from truetoken.service.service import Service
from truetoken.types import Logprobs, Request, Stopping

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


async def distributions(
    service: Service, ids: Ids, start: int = 0, temperature: float | None = None
) -> "NDArray[np.float32]":
    """[len(ids) - start, vocabulary] logprobs. Row i is what follows token start + i."""
    service.check_generates()
    logprobs = Logprobs(distributions_from=start, temperature=scoring_temperature(temperature))
    return _present((await _run(service, "distributions", ids, logprobs, ())).distributions)


async def hidden_states(service: Service, ids: Ids, layers: Sequence[int]) -> "NDArray[np.float32]":
    """[layers, len(ids), hidden]. Layers count as in transformers, from the end if negative."""
    if not (last := service.card.num_layers):
        raise InvalidRequestError("hidden_states is not offered for this model on this backend")
    if not layers:
        raise InvalidRequestError("layers must not be empty", "layers")
    wanted = [checks.integer("layers", layer, -last - 1, last) % (last + 1) for layer in layers]
    rising = sorted(set(wanted))
    choice = await _run(service, "hidden_states", ids, Logprobs(), tuple(rising))
    found = _present(choice.hidden_states)
    return found if wanted == rising else found[list(map(rising.index, wanted))]


async def _run(
    service: Service, name: str, ids: Ids, logprobs: Logprobs, layers: tuple[int, ...]
) -> Choice:
    card = service.card
    if card.is_encoder_decoder:
        raise InvalidRequestError(f"{name} needs a decoder-only model")
    if not ids:
        raise InvalidRequestError("prompt is empty: it must hold at least one token", "prompt")
    if len(ids) > card.context_len:
        message = f"prompt has {len(ids)} tokens, but the model's context is {card.context_len}"
        raise InvalidRequestError(message, "prompt", "context_length_exceeded")
    request = Request(
        call_id=secrets.token_hex(16),
        prompt_ids=ids,
        seed=0,
        stopping=Stopping(max_tokens=0),
        logprobs=logprobs,
        hidden_layers=layers,
    )
    prepared = PreparedCall(
        options=Options(), prompts=(Prompt(ids=ids),), requests=(request,), n=1, best_of=1
    )
    return (await (await service.submit(prepared)).whole())[0]


def _present(array: "NDArray[np.float32] | None") -> "NDArray[np.float32]":
    if array is None:
        raise GenerationError("the request was cancelled")
    return array

"""Bounds a reply's entries: its tokens, and the alternatives of each."""

from collections.abc import AsyncIterator, Sequence

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError, option
from truetoken.service.prompts import Prompt
from truetoken.types import Delta, Generation, Logprobs, Request

_CHARS_PER_ENTRY = 16  # weighs echoed text against tokens


def room_for_output(
    card: ModelCard, prompts: Sequence[Prompt], requests: Sequence[Request], limit: int
) -> int:
    """How many tokens the call may generate. Refuses one that is sure to pass the limit."""
    stopping, logprobs = requests[0].stopping, requests[0].logprobs
    best_of = len(requests) // len(prompts)
    prompt_width = 0 if logprobs.prompt is None else _width(logprobs.prompt, logprobs)
    output_width = _width(logprobs.output, logprobs)
    may_end_early = not stopping.ignore_eos or stopping.strings or stopping.token_ids
    fewest = stopping.min_tokens if may_end_early or stopping.max_time_s else card.context_len
    if stopping.max_tokens is not None:
        fewest = min(fewest, stopping.max_tokens)
    prompt_entries = output_entries = 0
    for prompt in prompts:
        room = card.context_len - (0 if card.is_encoder_decoder else len(prompt.ids))
        output_entries += best_of * min(room, fewest) * output_width
        num_scored = max(len(prompt.ids) - logprobs.prompt_start, 0)
        unscored = max(len(prompt.text) // _CHARS_PER_ENTRY, len(prompt.ids) // 4)
        prompt_entries += best_of * max(num_scored * prompt_width, unscored)
    if (entries := prompt_entries + output_entries) > limit:
        param = "max_tokens" if output_entries > prompt_entries else "prompt"
        raise _too_large(f"would hold {entries}", limit, param)
    return (limit - prompt_entries) // output_width


class BoundedGeneration:
    """A Generation that fails once it has given more tokens than the reply has room for."""

    def __init__(self, generation: Generation, room: int, limit: int) -> None:
        self._generation, self._room, self._limit = generation, room, limit

    async def __aiter__(self) -> AsyncIterator[dict[int, Delta]]:
        async for deltas in self._generation:
            self._room -= sum(len(delta.tokens) for delta in deltas.values())
            if self._room < 0:
                raise _too_large("grew to too many", self._limit, "max_tokens")
            yield deltas

    def cancel(self) -> None:
        self._generation.cancel()


def _width(num_alternatives: int | None, logprobs: Logprobs) -> int:
    return 1 + (num_alternatives or 0) + len(logprobs.token_ids)


def _too_large(size: str, limit: int, param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the reply {size} tokens and alternatives, and the limit is {limit}; ask for fewer "
        f"prompts, choices or alternatives{option('max_tokens', ', or lower ')}",
        param,
    )

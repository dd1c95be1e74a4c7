"""Measures whose result is an array over a prompt's positions."""

import copy
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError
from truetoken.measure.continuations import scoring_temperature
from truetoken.measure.windows import Ids
from truetoken.service import Service, checks
from truetoken.service.prompt_only import read_prompts, request_for
from truetoken.service.service import new_call_id
from truetoken.types import Delta, Logprobs, PlacedView

_LOGPROBS_PER_BLOCK = 2**23  # 32 MiB
_FLOATS_PER_WEIGHT = 2**17  # so that the arrays of the running jobs take about 256 MiB


class TopK(NamedTuple):
    """The likeliest tokens after each of a prompt's, best first, as two arrays of [tokens, k]."""

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


def weight_of_floats(count: int) -> int:
    """The weight of a job that holds so many floats."""
    return 1 + count // _FLOATS_PER_WEIGHT


def rows_per_block(card: ModelCard) -> int:
    """How many distributions are fetched at a time."""
    return min(max(_LOGPROBS_PER_BLOCK // card.vocab_size, 16), 256)


class ArrayReader:
    """Gives arrays over prompts, which must have passed `check`. Its sequences run in order."""

    def __init__(
        self,
        service: Service,
        name: str,
        temperature: float | None = None,
        cache_salt: str | None = None,
    ) -> None:
        """`name` is what the caller asked for, for the refusal of an encoder-decoder model."""
        if service.card.is_encoder_decoder:
            raise InvalidRequestError(f"{name} needs a decoder-only model")
        logprobs = Logprobs(temperature=scoring_temperature(temperature))
        self._service = service
        self._request = request_for((), new_call_id(), logprobs, cache_salt)

    def with_views(self, views: tuple[PlacedView, ...]) -> "ArrayReader":
        """A reader for the ids of one prompt that has these views of images."""
        reader = copy.copy(self)
        reader._request = replace(self._request, views=views)
        return reader

    def check(self, ids: Ids) -> None:
        if not ids:
            raise InvalidRequestError("prompt is empty: it must hold at least one token", "prompt")
        if len(ids) > self._service.card.context_len:
            raise checks.too_long("the input has", len(ids), self._service.card, "prompt")

    def checked_layers(self, layers: Sequence[int] | None) -> list[int]:
        """Layers count as in transformers, and from the end if negative. None is all of them."""
        if not (last := self._service.card.num_layers):
            raise InvalidRequestError("hidden_states is not offered for this model on this backend")
        if layers is None:
            return list(range(last + 1))
        if not layers:
            raise InvalidRequestError("layers must not be empty", "layers")
        return [checks.integer("layers", layer, -last - 1, last) % (last + 1) for layer in layers]

    async def hidden_states(self, ids: Ids, layers: list[int]) -> NDArray[np.float32]:
        """[layers, len(ids), hidden], for layers that `checked_layers` gave."""
        rising = sorted(set(layers))
        found = (await self._read(ids, None, tuple(rising))).hidden_states
        assert found is not None
        return found if layers == rising else found[list(map(rising.index, layers))]

    async def distributions(self, ids: Ids, start: int = 0) -> NDArray[np.float32]:
        """[len(ids) - start, vocabulary] logprobs. Row i is what follows token start + i."""
        found = (await self._read(ids, start, ())).distributions
        assert found is not None
        return found

    async def distribution_blocks(
        self, ids: Ids, start: int = 0, num_rows: int | None = None
    ) -> AsyncIterator[NDArray[np.float32]]:
        """The rows of `distributions`, a few at a time. The prefix cache joins the blocks up."""
        num_rows = num_rows or rows_per_block(self._service.card)
        while start < len(ids):
            end = start + num_rows
            for view in self._request.views:  # a token must follow each
                end = view.end + 1 if view.start < end <= view.end else end
            yield await self.distributions(ids[:end], start)
            start = end

    async def top_k(self, ids: Ids, k: int) -> TopK:
        """The k best of each row of `distributions`. Ties go to the lower id."""
        top = TopK(np.empty((len(ids), k), np.int32), np.empty((len(ids), k), np.float32))
        position = 0
        async for rows in self.distribution_blocks(ids):
            for row in rows:
                # argpartition alone would break ties as the instruction set has it.
                best = np.flatnonzero(row >= np.partition(row, -k)[-k])
                best = best[np.argsort(-row[best], kind="stable")[:k]]
                top.ids[position], top.logprobs[position] = best, row[best]
                position += 1
        return top

    async def _read(self, ids: Ids, start: int | None, layers: tuple[int, ...]) -> Delta:
        logprobs = replace(self._request.logprobs, distributions_from=start)
        views = tuple(view for view in self._request.views if view.end < len(ids))
        request = replace(
            self._request, prompt_ids=ids, views=views, logprobs=logprobs, hidden_layers=layers
        )
        return (await read_prompts(self._service, [request]))[0]

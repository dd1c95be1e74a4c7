"""Embeds and reranks lists of any length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from truetoken.library.batches import run_in_order
from truetoken.library.progress import Progress
from truetoken.service import Service, checks, field_names
from truetoken.service.pooling import Floats, PoolingCall, best_first, can_embed
from truetoken.service.pooling_inputs import Input, PoolingOptions

_INPUTS_PER_CALL = 64


@dataclass(frozen=True)
class Ranked:
    """A document, its place in the list that was given, and its relevance."""

    index: int
    score: float
    document: str


async def embed_all(
    service: Service, texts: Sequence[object], options: PoolingOptions, progress: Progress
) -> Floats:
    if not texts and (card := service.card.pooling) and can_embed(service):
        return np.empty((0, options.dimensions or card.default_size or card.size), np.float32)
    with field_names({"input": "texts"}):
        return (await _paced_call(service, options, progress).embed(texts)).rows


async def rerank_all(
    service: Service,
    query: str,
    documents: Sequence[str],
    top_n: int | None,
    options: PoolingOptions,
    progress: Progress,
) -> list[Ranked]:
    most = None if top_n is None else checks.integer("top_n", top_n, 1)
    if not documents:
        return []
    scores = (await _paced_call(service, options, progress).score([query], documents)).rows
    return [Ranked(index, score, documents[index]) for index, score in best_first(scores, most)]


def _paced_call(service: Service, options: PoolingOptions, progress: Progress) -> PoolingCall:
    """Its inputs are fed to the engine as that makes room."""

    async def run_part(call: PoolingCall, inputs: Sequence[Input]) -> list[Floats]:
        vectors = await call.run(inputs)
        progress.advance(len(vectors))
        return vectors

    async def run(call: PoolingCall, inputs: Sequence[Input]) -> list[Floats]:
        starts = range(0, len(inputs), _INPUTS_PER_CALL)
        jobs = [partial(run_part, call, inputs[at : at + _INPUTS_PER_CALL]) for at in starts]
        return await run_in_order(jobs, _INPUTS_PER_CALL)

    return PoolingCall(service, options, run)

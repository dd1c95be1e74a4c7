"""The work of `LLM.embed` and `rerank`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from truetoken.library.calls import Inputs, LibraryCall
from truetoken.measure.ordered import Job, run_in_order
from truetoken.progress import Progress
from truetoken.service import Service, checks
from truetoken.service.listing import can_embed
from truetoken.service.pooling import PooledRows, PoolingCall, best_first
from truetoken.service.pooling_inputs import Input, PoolingOptions

_INPUTS_PER_CALL = 64


@dataclass(frozen=True)
class Ranked:
    """A document, its place in the list that was given, and its relevance."""

    index: int
    score: float
    document: str


def embed_texts(call: LibraryCall, service: Service, texts: Inputs, options: PoolingOptions) -> Any:
    """One vector, an array with a row for each text, or a generator of vectors."""
    if texts.lazy:
        pooling = PoolingCall(service, options)

        async def prepare(text: object) -> Job[PooledRows]:
            return Job(partial(_vector, pooling, text))

        return call.results(texts, prepare, "text")
    items = list(texts.items)
    if not items and (card := service.card.pooling) and can_embed(service.listing):
        return np.empty((0, options.dimensions or card.default_size or card.size), np.float32)
    with closing(call.progress(len(items), "text")) as bar, call.terms():
        rows = call.session.run(_paced(call, service, options, bar).embed(items)).rows
    return np.squeeze(rows, 0) if texts.is_single else rows


def rank_documents(
    call: LibraryCall,
    service: Service,
    query: str,
    documents: Sequence[str],
    top_n: int | None,
    options: PoolingOptions,
) -> list[Ranked]:
    most = None if top_n is None else checks.integer("top_n", top_n, 1)
    if not documents:
        return []
    with closing(call.progress(len(documents), "document")) as bar, call.terms():
        scores = call.session.run(_paced(call, service, options, bar).score([query], documents))
    return [Ranked(at, score, documents[at]) for at, score in best_first(scores.rows, most)]


async def _vector(pooling: PoolingCall, text: object) -> PooledRows:
    return np.squeeze((await pooling.embed([text])).rows, 0)


def _paced(
    call: LibraryCall, service: Service, options: PoolingOptions, progress: Progress
) -> PoolingCall:
    """A call whose inputs are fed to the engine as that makes room."""

    async def run_part(pooling: PoolingCall, inputs: Sequence[Input]) -> list[PooledRows]:
        vectors = await pooling.run(inputs)
        progress.advance(len(vectors))
        return vectors

    async def run(pooling: PoolingCall, inputs: Sequence[Input]) -> list[PooledRows]:
        parts = (
            inputs[at : at + _INPUTS_PER_CALL] for at in range(0, len(inputs), _INPUTS_PER_CALL)
        )
        jobs = (Job(partial(run_part, pooling, part), len(part)) for part in parts)
        return list(chain.from_iterable(await run_in_order(jobs, call.session.capacity)))

    return PoolingCall(service, options, run)

"""Tokens and scores from logits. Every backend's go through the same native sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import LogitsQuery, LogitsResult
from truetoken.kernels._native import Kernels
from truetoken.types import Alternative, TokenScore

if TYPE_CHECKING:
    from truetoken.kernels._native import RawLogitsResult


def read_logits(
    kernels: Kernels, logits: NDArray[np.float32], queries: Sequence[LogitsQuery]
) -> list[LogitsResult]:
    """Answers each query from its row of `logits`, [queries, vocabulary], ignoring its slot."""
    return typed_results(queries, kernels.read_logits(logits, queries))


def typed_results(
    queries: Sequence[LogitsQuery], raw: "Sequence[RawLogitsResult]"
) -> list[LogitsResult]:
    make = Alternative._make
    results = []
    for query, (token_id, logprob, rank, top, listed, entropy, fault) in zip(
        queries, raw, strict=True
    ):
        score = None
        if query.num_top is not None and fault is None:
            top_and_listed = tuple(map(make, top)), tuple(map(make, listed))
            score = TokenScore(logprob, rank, *top_and_listed, entropy if query.entropy else None)
        results.append(LogitsResult(token_id, score, fault))
    return results

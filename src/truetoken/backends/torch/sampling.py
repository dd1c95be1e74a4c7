"""Samples from logits on a GPU without copying whole rows to the host.

The native sampler still makes every choice, with the same random number. It is given a short row
that leads to the same token as the whole one, rounding aside. A row that has no such short form,
or whose scores are wanted, is copied whole.
"""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetoken.batch import LogitsQuery, LogitsResult, SampleSpec
from truetoken.kernels._native import Kernels
from truetoken.kernels.logits import read_logits
from truetoken.types import Sampling

_SHORT = 512  # the tokens in a short row
_MIN_TEMPERATURE = 1e-3  # below it, and above 0, dividing the logits may overflow
# The fields of Sampling that short rows allow for. A row that sets any other is copied whole.
_UNFILTERED = {"temperature", "banned_sequences", "banned_first_ids"}  # bans come as spec.banned
_FILTERS = {"top_k", "top_p", "min_p", "typical_p"}


def read_on_device(
    kernels: Kernels, logits: Tensor, queries: Sequence[LogitsQuery]
) -> list[LogitsResult]:
    """Answers each query from its row of `logits`, which is [queries, vocabulary] in float32."""
    filtered: dict[int, SampleSpec] = {}
    unfiltered: dict[int, SampleSpec] = {}
    for row, query in enumerate(queries):
        spec = query.token
        if isinstance(spec, SampleSpec) and query.num_top is None and _is_unadjusted(spec):
            keeps_all = spec.sampling.temperature and _sets_only(spec.sampling, _UNFILTERED)
            (unfiltered if keeps_all else filtered)[row] = spec
    tokens: dict[int, int] = {}
    if logits.shape[1] > _SHORT:
        tokens |= _from_the_best(kernels, logits, filtered) if filtered else {}
        tokens |= _from_one_chunk(kernels, logits, unfiltered) if unfiltered else {}
    results = {row: LogitsResult(token, None) for row, token in tokens.items()}
    if rest := [row for row in range(len(queries)) if row not in results]:
        whole = read_logits(kernels, _to_host(logits[rest]), [queries[row] for row in rest])
        results.update(zip(rest, whole, strict=True))
    return [results[row] for row in range(len(queries))]


def _is_unadjusted(spec: SampleSpec) -> bool:
    sampling = spec.sampling
    adjusts = spec.history or spec.banned or spec.boosted or spec.mask is not None
    is_too_cold = 0 < sampling.temperature < _MIN_TEMPERATURE
    return not (adjusts or is_too_cold) and _sets_only(sampling, _UNFILTERED | _FILTERS)


def _sets_only(sampling: Sampling, names: set[str]) -> bool:
    """Whether every other field has its default, which changes nothing."""
    others = (field for field in fields(sampling) if field.name not in names)
    return all(getattr(sampling, field.name) == field.default for field in others)


def _from_the_best(
    kernels: Kernels, logits: Tensor, specs: dict[int, SampleSpec]
) -> dict[int, int]:
    """Samples from just the likeliest tokens, in the rows whose filters keep no others."""
    rows, scaled = logits[list(specs)], _scaled(logits, specs)
    ids = rows.topk(_SHORT).indices.sort().values
    best = scaled.gather(1, ids)
    shares = _to_host((best.logsumexp(1) - scaled.logsumexp(1)).exp())
    least_weights = _to_host((best.amin(1) - best.amax(1)).exp())
    short: list[SampleSpec | None] = []
    for spec, share, least in zip(specs.values(), shares, least_weights, strict=True):
        s = spec.sampling
        # Half of the row is spare, for tokens that tie with the last of the top k.
        if not s.temperature or (s.top_k or _SHORT) <= _SHORT // 2 or least < s.min_p:
            short.append(spec)
        elif s.top_k is None and not s.min_p and s.top_p < share:
            short.append(spec._replace(sampling=replace(s, top_p=s.top_p / float(share))))
        else:
            short.append(None)
    places = _choose(kernels, rows.gather(1, ids), short)
    chosen = zip(specs, ids.cpu().numpy(), places, strict=True)
    return {row: int(known[place]) for row, known, place in chosen if place is not None}


def _from_one_chunk(
    kernels: Kernels, logits: Tensor, specs: dict[int, SampleSpec]
) -> dict[int, int]:
    """Samples in two stages: first a chunk of ids, and then a token within that chunk.

    The sampler walks the ids in order, so a run of ids can stand as one token of their weight. In
    the second stage, all ids before the chunk are one such token, and all after it another.
    """
    padding = (0, -logits.shape[1] % _SHORT)
    chunks = torch.nn.functional.pad(_scaled(logits, specs), padding, value=-torch.inf)
    chunks = chunks.view(len(specs), -1, _SHORT)
    weights = chunks.logsumexp(2)
    plain = [s._replace(sampling=replace(s.sampling, temperature=1.0)) for s in specs.values()]
    firsts = [chunk or 0 for chunk in _choose(kernels, weights, plain)]

    at = torch.tensor(firsts, device=logits.device)[:, None]
    numbers = torch.arange(weights.shape[1], device=logits.device)
    before = weights.masked_fill(numbers >= at, -torch.inf).logsumexp(1, keepdim=True)
    after = weights.masked_fill(numbers <= at, -torch.inf).logsumexp(1, keepdim=True)
    within = chunks.take_along_dim(at[:, :, None], 1)[:, 0]
    places = _choose(kernels, torch.cat([before, within, after], 1), plain)
    chosen = zip(specs, firsts, places, strict=True)
    return {row: c * _SHORT + place - 1 for row, c, place in chosen if place and place <= _SHORT}


def _scaled(logits: Tensor, specs: dict[int, SampleSpec]) -> Tensor:
    temperatures = [[spec.sampling.temperature or 1.0] for spec in specs.values()]
    return logits[list(specs)] / logits.new_tensor(temperatures)


def _choose(kernels: Kernels, rows: Tensor, specs: Sequence[SampleSpec | None]) -> list[int | None]:
    """The place chosen in each row. None where there is no spec, or the row is not finite."""
    results = read_logits(kernels, _to_host(rows), [LogitsQuery(0, spec or 0) for spec in specs])
    answers = zip(specs, results, strict=True)
    return [result.token_id if spec and not result.fault else None for spec, result in answers]


def _to_host(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.contiguous().cpu().numpy()

"""Compares a server's logprobs with the reference's, and names the kind of difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import fmean
from typing import NamedTuple

from truetoken.audit.client import FaultError, UntestedError
from truetoken.audit.reference import Reference
from truetoken.audit.replies import AuditReply, AuditRequest, ReportedToken
from truetoken.types import TokenScore

EXACT = 1e-3  # float32 implementations agree to this
_OTHER_MODEL = 0.7  # a mean error beyond that of 4-bit weights
_ONE_SIDED = 0.8  # bias over mean error; rounding errs both ways, and stays far below
_OUTLIER = 40  # times the mean error
_LARGEST_ERROR = 20.0  # what a missing or infinite value counts


class Pair(NamedTuple):
    """One token's logprob from each side."""

    theirs: float
    ours: float
    data: bytes
    request: AuditRequest

    @property
    def error(self) -> float:
        error = self.theirs - self.ours
        return (
            max(-_LARGEST_ERROR, min(error, _LARGEST_ERROR)) if isfinite(error) else _LARGEST_ERROR
        )


@dataclass(frozen=True)
class Scored:
    """A reply's entries, each with the reference's score for the same token in the same place."""

    request: AuditRequest
    entries: Sequence[ReportedToken]
    scores: Sequence[TokenScore]

    @property
    def chosen(self) -> list[Pair]:
        return [
            Pair(float("nan") if e.logprob is None else e.logprob, s.logprob, e.data, self.request)
            for e, s in zip(self.entries, self.scores, strict=True)
        ]

    def alternatives(self, reference: Reference) -> list[Pair]:
        pairs = []
        for entry, score in zip(self.entries, self.scores, strict=True):
            ours = {other.id: other.logprob for other in score.top}
            for data, theirs in entry.top:
                if data == entry.data or not (ids := reference.ids_of(data)):
                    continue
                # For a token that the reference ranks lower still, its last logprob is a bound.
                values = [ours.get(token_id, score.top[-1].logprob) for token_id in ids]
                closest = min((abs(value - theirs), value) for value in values)[1]
                pairs.append(Pair(theirs, closest, data, self.request))
        return pairs


def score_output(reference: Reference, reply: AuditReply) -> Scored:
    """Scores a reply's own tokens with the reference, up to the first that it does not name."""
    if not reply.entries:
        raise UntestedError("the server sends no logprobs")
    if reply.reasoning and len(reply.entries) < (reply.completion_tokens or 0) - 1:
        raise UntestedError("the server sends no logprobs for the model's reasoning")
    ids: list[int] = []
    for entry in reply.entries[: reply.request.body["max_tokens"]]:
        if found := reference.ids_of(entry.data):
            ids.append(found[0])
        elif entry.data.isascii() and entry.data.decode().strip().isalpha():
            message = f"another model: the reference has no token {entry.data.decode()!r:.60}"
            raise FaultError(message, reply.request)
        else:
            break
    scores = reference.scores(reference.prompt_ids(reply.request), ids)
    return Scored(reply.request, reply.entries[: len(ids)], scores)


def check_shift(scored: Sequence[Scored]) -> None:
    """Raises FaultError if each logprob fits a neighbouring token far better than its own."""

    def mean_error(shift: int) -> float:
        errors = [
            abs(pair._replace(ours=pairs[index + shift].ours).error)
            for pairs in (item.chosen for item in scored)
            for index, pair in enumerate(pairs[1:-1], 1)
        ]
        return fmean(errors or [0])

    for shift, neighbour in ((-1, "previous"), (1, "next")):
        if mean_error(0) > 4 * mean_error(shift) + 0.05:
            raise FaultError(f"each token has the {neighbour} token's logprob", scored[0].request)


def pairs_of(reference: Reference, scored: Sequence[Scored]) -> list[Pair]:
    pairs = [pair for item in scored for pair in (*item.chosen, *item.alternatives(reference))]
    if not pairs:
        raise UntestedError("the server's tokens cannot be identified")
    return pairs


def mean_error_of(pairs: Sequence[Pair]) -> float:
    return fmean(abs(pair.error) for pair in pairs)


def judge(pairs: Sequence[Pair], tolerance: float) -> str:
    """Describes how close the logprobs are, or raises FaultError with the kind of difference."""
    mean, worst = mean_error_of(pairs), max(pairs, key=lambda pair: abs(pair.error))
    largest, bias = abs(worst.error), fmean(pair.error for pair in pairs)
    figures = f"{len(pairs)} values, mean error {mean:.2g}, largest {largest:.2g}"
    if largest <= EXACT:
        return f"the reference's: {figures}"
    if abs(bias) > _ONE_SIDED * mean and mean > 5 * EXACT:
        direction = "high" if bias > 0 else "low"
        kind = f"nearly all are too {direction}, as after a temperature, a filter or a rescaling"
    elif mean > max(_OTHER_MODEL, tolerance):
        kind = "another model"
    elif mean > tolerance:
        kind = "more than rounding, as with coarsely quantised or fine-tuned weights"
    elif largest > _OUTLIER * mean + 0.05:
        kind = "single values are wrong"
    else:
        return f"the reference's, but for rounding: {figures}"
    token = worst.data.decode(errors="replace")
    example = f"{token!r:.60} has {worst.theirs:.4f}, and should have {worst.ours:.4f}"
    raise FaultError(f"{kind}: {figures}; {example}", worst.request)

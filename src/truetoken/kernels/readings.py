"""Tokens and scores from logits. Every backend's go through the same native sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import Reading, Readout
from truetoken.kernels._native import Kernels
from truetoken.types import Alternative, Score

if TYPE_CHECKING:
    from truetoken.kernels._native import RawReading


def read_logits(
    kernels: Kernels, logits: NDArray[np.float32], readouts: Sequence[Readout]
) -> list[Reading]:
    """`logits` is [readouts, vocabulary]; the readouts' slots are not looked at."""
    return typed_readings(readouts, kernels.read_logits(logits, readouts))


def typed_readings(readouts: Sequence[Readout], raw: "Sequence[RawReading]") -> list[Reading]:
    make = Alternative._make
    readings = []
    for readout, (token_id, logprob, rank, top, listed, fault) in zip(readouts, raw, strict=True):
        score = None
        if readout.num_top is not None and fault is None:
            score = Score(logprob, rank, tuple(map(make, top)), tuple(map(make, listed)))
        readings.append(Reading(token_id, score, fault))
    return readings

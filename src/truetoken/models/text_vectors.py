"""From a text's final hidden states to one vector: an embedding, or a classifier's logits.

This is done for one text at a time, in float64, with NumPy's sums and never its matrix products,
whose order of additions depends on the processor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truetoken.cards import PoolingCard
from truetoken.kernels.program import Floats

Vector = NDArray[np.float64]


def _weighted_mean(states: Floats, first: int) -> Vector:
    weights = np.arange(first + 1.0, first + 1.0 + len(states))
    return np.asarray((states * weights[:, None]).sum(0) / weights.sum())


# By sentence-transformers' names. Each takes the pooled states, and the first one's position.
POOLING_MODES: dict[str, Callable[[Floats, int], Vector]] = {
    "cls": lambda states, _: states[0].astype(np.float64),
    "max": lambda states, _: states.max(0).astype(np.float64),
    "mean": lambda states, _: states.sum(0, np.float64) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0, np.float64) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1].astype(np.float64),
}

# By the names of torch's modules.
DENSE_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Tanh": math.tanh,
    "ReLU": lambda x: max(x, 0.0),
    "Sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Floats  # [outputs, inputs]
    bias: Floats | float
    activation: str = "Identity"

    def __call__(self, x: Vector) -> Vector:
        sums = (self.weight * x).sum(1) + self.bias
        return np.fromiter(map(DENSE_ACTIVATIONS[self.activation], sums.tolist()), np.float64)


@dataclass(frozen=True)
class StatePooler:
    card: PoolingCard
    identity: str  # a hash of what the checkpoint's own identity leaves out
    modes: tuple[str, ...]  # their results are joined
    layers: tuple[Dense, ...] = ()

    def first_position(self, length: int, num_skipped: int) -> int:
        last = length - 1
        return last if self.modes == ("lasttoken",) else min(num_skipped, last)

    def pool(self, states: Floats, first: int) -> Floats:
        x = np.concatenate([POOLING_MODES[mode](states, first) for mode in self.modes])
        for layer in self.layers:
            x = layer(x)
        return x.astype(np.float32)

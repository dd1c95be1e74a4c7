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
from truetoken.models.weights import Weights

Vector = NDArray[np.float64]
VectorLayer = Callable[[Vector], Vector]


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
    "GELUTanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "SiLU": lambda x: x * (1 + math.tanh(x / 2)) / 2,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Floats | Vector  # [outputs, inputs]
    bias: Floats | float
    activation: str = "Identity"

    @classmethod
    def read(
        cls,
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        activation: str = "Identity",
        has_bias: bool = True,
    ) -> "Dense":
        weight = weights.read(f"{name}.weight", *shape).to_float32()
        bias = weights.read(f"{name}.bias", shape[0]).to_float32() if has_bias else 0.0
        return cls(weight, bias, activation)

    def __call__(self, x: Vector) -> Vector:
        sums = (self.weight * x).sum(1) + self.bias
        return np.fromiter(map(DENSE_ACTIVATIONS[self.activation], sums.tolist()), np.float64)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Floats
    bias: Floats | float
    eps: float

    @classmethod
    def read(
        cls, weights: Weights, name: str, size: int, eps: float, has_bias: bool
    ) -> "LayerNorm":
        bias = weights.read(f"{name}.bias", size).to_float32() if has_bias else 0.0
        return cls(weights.read(f"{name}.weight", size).to_float32(), bias, eps)

    def __call__(self, x: Vector) -> Vector:
        centered = x - x.mean()
        deviation = math.sqrt((centered * centered).mean() + self.eps)
        return np.asarray(centered / deviation * self.weight + self.bias)


@dataclass(frozen=True)
class StatePooler:
    card: PoolingCard
    identity: str  # a hash of what the checkpoint's own identity leaves out
    modes: tuple[str, ...]  # their results are joined
    layers: tuple[VectorLayer, ...] = ()

    def first_position(self, length: int, num_skipped: int) -> int:
        last = length - 1
        return last if self.modes == ("lasttoken",) else min(num_skipped, last)

    def pool(self, states: Floats, first: int) -> Floats:
        x = np.concatenate([POOLING_MODES[mode](states, first) for mode in self.modes])
        for layer in self.layers:
            x = layer(x)
        return x.astype(np.float32)

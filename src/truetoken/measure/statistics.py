"""Summaries of a stream of numbers, in constant memory."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LOWEST_DECADE, _HIGHEST_DECADE = -15, 4
_BINS_PER_DECADE = 1200  # a percentile is within 0.1% of the exact one
_BARS_PER_DECADE = 4
_MAX_POINTS = 120
_MIN_BYTES_PER_POINT = 40


class Moments:
    """Welford's method, a block at a time."""

    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        mean, total = float(values.mean()), self.count + len(values)
        step = mean - self.mean
        self._squares += float(((values - mean) ** 2).sum())
        self._squares += step**2 * self.count * len(values) / total
        self.mean += step * len(values) / total
        self.count = total

    @property
    def standard_error(self) -> float:
        """As if the values were independent."""
        return math.sqrt(self._squares / self.count / max(self.count - 1, 1))


class Histogram:
    """Of values from 0 up, in bins of equal ratio. The first bin stands for 0."""

    def __init__(self) -> None:
        self._counts = np.zeros((_HIGHEST_DECADE - _LOWEST_DECADE) * _BINS_PER_DECADE, np.int64)
        self.largest = 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        decades = np.log10(np.maximum(values, 10.0**_LOWEST_DECADE)) - _LOWEST_DECADE
        bins = np.clip(decades * _BINS_PER_DECADE, 0, len(self._counts) - 1).astype(int)
        np.add.at(self._counts, bins, 1)
        self.largest = max(self.largest, float(values.max()))

    def percentile(self, percent: float) -> float:
        """Interpolates between the two nearest values, as NumPy does."""
        totals = np.cumsum(self._counts)
        rank = percent / 100 * (int(totals[-1]) - 1)
        bins = np.searchsorted(totals, [math.floor(rank), math.ceil(rank)], side="right")
        low, high = np.where(bins, 10 ** ((bins + 0.5) / _BINS_PER_DECADE + _LOWEST_DECADE), 0)
        return min(float(low + (high - low) * (rank % 1)), self.largest)

    def bars(self) -> list[dict[str, float]]:
        """Wider bins, from the first that holds a value above 0 to the last."""
        counts = np.concatenate([[0], self._counts[1:]])
        counts = counts.reshape(-1, _BINS_PER_DECADE // _BARS_PER_DECADE).sum(1)
        filled = np.flatnonzero(counts)
        edges = 10 ** (np.arange(len(counts) + 1) / _BARS_PER_DECADE + _LOWEST_DECADE)
        return [
            {"from": float(edges[i]), "to": float(edges[i + 1]), "tokens": int(counts[i])}
            for i in (range(filled[0], filled[-1] + 1) if len(filled) else ())
        ]


class Curve:
    """A ratio of two sums, over each of a few equal stretches of the text."""

    def __init__(self, num_bytes: int) -> None:
        size = min(max(num_bytes // _MIN_BYTES_PER_POINT, 1), _MAX_POINTS)
        self._width = num_bytes / size
        self._sums, self._weights = np.zeros(size), np.zeros(size)

    def add(self, offsets: NDArray[np.int64], values: ArrayLike, weights: ArrayLike) -> None:
        points = np.minimum(offsets / self._width, len(self._sums) - 1).astype(int)
        np.add.at(self._sums, points, values)
        np.add.at(self._weights, points, weights)

    def points(self) -> list[tuple[int, float]]:
        """Each stretch's middle, in bytes, and its ratio."""
        return [
            (round((i + 0.5) * self._width), float(self._sums[i] / self._weights[i]))
            for i in map(int, np.flatnonzero(self._weights))
        ]

"""Fits a learned square of position vectors to a view's grid of patches.

NumPy does only + - * / here, and in one order, so that every machine rounds alike.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from truetoken.kernels.program import Floats
from truetoken.models.towers.tower import PositionTable

Sources = Callable[[int, int], tuple[list[float], float]]
"""From a table's length and a grid's: each place's centre in the table, and the filter's radius."""


def corners_aligned(side: int, length: int) -> tuple[list[float], float]:
    return [place * (side - 1) / max(length - 1, 1) for place in range(length)], 1.0


def antialiased(side: int, length: int) -> tuple[list[float], float]:
    scale = side / length
    return [(place + 0.5) * scale - 0.5 for place in range(length)], max(scale, 1.0)


def bilinear(table: Floats, sources: Sources) -> PositionTable:
    """`table` is [side, side, width]."""

    def along_first_axis(values: Floats, length: int) -> Floats:
        centres, radius = sources(len(values), length)
        resized = np.zeros((length, *values.shape[1:]), np.float32)
        for place, centre in enumerate(centres):
            shares = {at: 1 - abs(at - centre) / radius for at in range(len(values))}
            total = 0.0
            for at in (taps := [at for at, share in shares.items() if share > 0]):
                total += shares[at]
            for at in taps:
                resized[place] += values[at] * np.float32(shares[at] / total)
        return resized

    def resize(rows: int, columns: int) -> Floats:
        by_column = along_first_axis(table, rows).swapaxes(0, 1)
        return along_first_axis(by_column, columns).swapaxes(0, 1)

    return resize


def nearest(table: Floats) -> PositionTable:
    """A patch takes the item in which its upper left corner falls."""

    def items(length: int) -> NDArray[np.intp]:
        return np.arange(length) * len(table) // length

    return lambda rows, columns: table[items(rows)[:, None], items(columns)]


def by_axis(of_columns: Floats, of_rows: Floats) -> PositionTable:
    return lambda rows, columns: of_columns[None, :columns] + of_rows[:rows, None]

"""A checkpoint's tensors by name and expected shape, and the tables that are tied together."""

from collections.abc import Mapping, Sequence

import numpy as np

from truetoken.checkpoints.tensors import Tensor
from truetoken.errors import LoadError
from truetoken.kernels.program import Matrix, Program
from truetoken.kernels.weights import Floats, LazyWeight

_ITEMS_COMPARED_AT_ONCE = 1 << 18
# Which of these a name carries depends on the class that saved the model.
_PREFIXES = (
    *("model.", "", "transformer.", "gpt_neox."),
    *("bert.", "roberta.", "distilbert.", "mpnet.", "nomic_bert."),
    *("model.language_model.", "language_model.model.", "language_model."),
    *("model.text_model.", "text_model."),
)


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor], program: Program) -> None:
        self._tensors = tensors
        self._program = program
        self._tables: list[tuple[Tensor, Matrix]] = []
        self.unused = set(tensors)

    def has(self, name: str) -> bool:
        return has_tensor(self._tensors, name)

    def has_shape(self, name: str, *shape: int) -> bool:
        found = (self._tensors.get(prefix + name) for prefix in _PREFIXES)
        return any(tensor and tensor.shape == shape for tensor in found)

    def read(self, name: str, *shape: int, transposed: bool = False) -> LazyWeight:
        """The tensor of this shape. With `transposed`, the file has the last two axes swapped."""
        if transposed:
            tensor = self._find([name], (*shape[:-2], shape[-1], shape[-2])).transposed()
            return LazyWeight(f"{name}.T", tensor.view)
        return LazyWeight(name, self._find([name], shape).view)

    def table(self, modules: Sequence[str], *shape: int, bias: Floats | None = None) -> Matrix:
        """Packs the weight of the first of `modules` that exists. Equal tables share one matrix.

        As in transformers, a tied table that the file also holds with other values keeps them.
        A lookup ignores `bias`, so an embedding can carry that of the output layer tied to it.
        """
        tensor = self._find([f"{module}.weight" for module in modules], shape)
        for other, matrix in self._tables:
            if tensor is other or _equal(tensor, other):
                return matrix
        matrix = self._program.matrix(LazyWeight(f"table {list(modules)}", tensor.view), bias=bias)
        self._tables.append((tensor, matrix))
        return matrix

    def _find(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        full = (prefix + name for name in names for prefix in _PREFIXES)
        found = next((name for name in full if name in self._tensors), None)
        if found is None:
            raise LoadError(f"the checkpoint has no tensor {names[0]}, which its config calls for")
        tensor = self._tensors[found]
        self.unused.discard(found)
        if tensor.shape != shape:
            raise LoadError(
                f"tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the model's config calls for {list(shape)}"
            )
        return tensor


def has_tensor(tensors: Mapping[str, Tensor], name: str) -> bool:
    return any(prefix + name in tensors for prefix in _PREFIXES)


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    # Tables that differ nearly always do in their first rows, and then need not be read.
    left, right = first.rows(0, 1).view(), second.rows(0, 1).view()
    if not np.array_equal(left.to_float32(), right.to_float32()):
        return False
    left, right = first.view(), second.view()
    step = max(1, _ITEMS_COMPARED_AT_ONCE // first.shape[-1])
    return all(
        np.array_equal(left[at : at + step].to_float32(), right[at : at + step].to_float32())
        for at in range(0, first.shape[0], step)
    )

"""GGUF's tensor types. The kernels keep nearly all of them compact; the others are widened."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from truetoken.checkpoints.tensors import StoredTensor
from truetoken.errors import UnsupportedModelError
from truetoken.kernels.weights import (
    BLOCK_ENCODINGS,
    SCALAR_ENCODINGS,
    Weight,
    packed_bytes_per_weight,
)

# By number: the name, and the weights and the bytes in a block. The `gguf` package has the same
# table, but importing it would slow every start.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    @property
    def is_widened(self) -> bool:
        return self.encoding not in SCALAR_ENCODINGS | BLOCK_ENCODINGS

    @property
    def loaded_bytes(self) -> int:
        """The memory that the tensor takes once loaded. Scalars may be packed into less."""
        if self.encoding in SCALAR_ENCODINGS:
            return self.num_bytes
        each = 4 if self.is_widened else packed_bytes_per_weight(self.encoding)
        return int(each * math.prod(self.shape))

    def view(self) -> Weight:
        if self.encoding in SCALAR_ENCODINGS:
            return super().view()
        blocks = self.bytes().reshape(*self.shape[:-1], -1)
        if not self.is_widened:
            return Weight(self.encoding, blocks)
        import gguf

        kind = gguf.GGMLQuantizationType[self.encoding]
        return Weight("F32", gguf.quants.dequantize(blocks, kind))


def check_readable(tensors: Iterable[GgufTensor]) -> None:
    """Refuses a type that neither the kernels nor the `gguf` package can expand."""
    for tensor in {t.encoding: t for t in tensors if t.is_widened}.values():
        import gguf

        try:
            kind = gguf.GGMLQuantizationType[tensor.encoding]
            gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except (KeyError, NotImplementedError):
            raise UnsupportedModelError(
                f"{tensor.path}: tensor {tensor.name} has the type {tensor.encoding}, "
                "which neither truetoken nor the gguf package can expand"
            ) from None

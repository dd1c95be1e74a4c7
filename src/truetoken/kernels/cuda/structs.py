"""The kernels' arguments as ctypes structures, read from their C++ declarations."""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from truetoken.kernels import _native

SOURCE_DIR = Path(_native.__file__).parent / "csrc"
_HEADERS = ("common/heads.h", "cuda/arguments.h")
_SCALARS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_uint64,
    **dict.fromkeys(("int", "Activation", "Gate", "Input", "Keys"), ctypes.c_int32),
}

Struct = Any  # an instance of a class that `struct_type` made


@functools.cache
def struct_type(name: str) -> Any:
    """The class for a struct. Pointers are addresses on the GPU, and 0 is null."""
    fields = []
    for declaration in _bodies()[name].split(";")[:-1]:
        kind, names = re.split(r"\s+(?=\w+(?:,|$))", declaration.strip(), maxsplit=1)
        field_type = ctypes.c_uint64 if "*" in kind else _SCALARS.get(kind) or struct_type(kind)
        fields += [(field.strip(), field_type) for field in names.split(",")]
    # Without a __dict__, a misspelt field is an error.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@functools.cache
def record_type(name: str) -> np.dtype[Any]:
    """The type for an array of such structs."""
    found: np.dtype[Any] = np.dtype(struct_type(name))
    return found


@functools.cache
def _bodies() -> dict[str, str]:
    text = "".join((SOURCE_DIR / header).read_text() for header in _HEADERS)
    return dict(re.findall(r"struct (\w+) \{(.*?)\};", re.sub("//.*", "", text), re.DOTALL))

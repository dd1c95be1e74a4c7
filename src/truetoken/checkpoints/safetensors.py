"""The safetensors format: a JSON header that says where each tensor lies."""

import json
import math
from pathlib import Path

from truetoken.checkpoints.files import Stamp, check_length, reading
from truetoken.checkpoints.tensors import StoredTensor
from truetoken.errors import LoadError
from truetoken.kernels.weights import SCALAR_ENCODINGS

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads a file's header, and checks that every tensor lies within the file."""
    with reading(path), path.open("rb") as file:
        stamp = Stamp.of(file)
        prefix = file.read(8)
        header_bytes = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise LoadError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if header_bytes > _MAX_HEADER_BYTES:
            raise LoadError(f"{path} is not a safetensors file")
        start = 8 + header_bytes
        check_length(path, stamp.size, start)
        text = file.read(header_bytes)
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise LoadError(f"{path} is damaged: its header is not a JSON object")
    header.pop("__metadata__", None)
    tensors = {name: _locate(name, entry, path, start, stamp) for name, entry in header.items()}
    end = max((tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
    check_length(path, stamp.size, end)
    return tensors


def _locate(name: str, entry: object, path: Path, start: int, stamp: Stamp) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= 32
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end))
            and begin <= end
            and math.prod(filter(None, shape)) < 2**56  # NumPy refuses these even beside a 0
            and (
                dtype not in SCALAR_ENCODINGS
                or math.prod(shape) * SCALAR_ENCODINGS[dtype].itemsize == end - begin
            )
        ):
            return StoredTensor(name, tuple(shape), dtype, path, start + begin, end - begin, stamp)
    raise LoadError(f"{path} is damaged: its entry for tensor {name!r} is not valid")

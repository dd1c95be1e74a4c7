"""Whether a checkpoint's weights would fit in memory on the native backend, before any is kept."""

import math
import re
from collections import defaultdict

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.gguf.tensor_types import GgufTensor
from truetoken.checkpoints.tensors import StoredTensor, Tensor
from truetoken.config import Arithmetic
from truetoken.errors import LoadError, setting
from truetoken.kernels.program import Device
from truetoken.kernels.weights import SCALAR_ENCODINGS, flat_floats
from truetoken.machine import available_memory, available_text, size_text
from truetoken.models.jobs import NOT_TEXT

_SAMPLE_ROWS = 64  # whole panels, on every instruction set
_NUM_SAMPLES = 3
_SMALLER = "choose a smaller model, or a GGUF file with fewer bits"
_OUTPUT = re.compile(r"(.*\.)?lm_head\.weight")


def check_weights_fit(checkpoint: Checkpoint, device: Device, arithmetic: Arithmetic) -> None:
    """Raises LoadError if the weights would not fit, with the figures and any flag that helps."""
    needed, available = loading_bytes(checkpoint, device, arithmetic), device.free_memory()
    if needed <= available:
        return
    advice = _SMALLER
    if (rounded := loading_bytes(checkpoint, device, "w8a16")) <= available:
        advice = f"with {setting('quantization', 'int8')} they would need {size_text(rounded)}"
    if not device.is_gpu and any(".experts." in name for name in checkpoint.tensors):
        advice += "; after `truetoken pull`, experts that do not fit stay on the disk"
    raise _lack(checkpoint, needed, available_text(available, on_gpu=device.is_gpu), advice)


def check_mapped_fit(checkpoint: Checkpoint, essential_bytes: int) -> None:
    """Raises LoadError if every token would read the same weights from the disk again."""
    if essential_bytes > (available := available_memory()):
        raise _lack(checkpoint, essential_bytes, available_text(available), _SMALLER)


def _lack(checkpoint: Checkpoint, needed: int, available: str, advice: str) -> LoadError:
    return LoadError(
        f"too little memory for {checkpoint.name}: its weights need about {size_text(needed)}, "
        f"and {available}; {advice}"
    )


def loading_bytes(checkpoint: Checkpoint, device: Device, arithmetic: Arithmetic) -> int:
    """The most memory that the weights take, at the end of loading or while the largest is packed.

    How small a type packs depends on the arithmetic and on its values, so samples are packed.
    """
    tied = checkpoint.config.get("tie_word_embeddings")
    by_encoding = defaultdict(list)
    for tensor in checkpoint.stored_tensors:
        if not NOT_TEXT.search(tensor.name) and not (tied and _OUTPUT.fullmatch(tensor.name)):
            by_encoding[tensor.encoding].append(tensor)
    total = peak = 0.0
    for tensors in by_encoding.values():
        ratio = _packed_ratio(tensors, device, arithmetic)
        total += ratio * sum(tensor.num_bytes for tensor in tensors)
        peak = max(peak, (1 + ratio) * max(tensor.num_bytes for tensor in tensors))
    return int(max(total, peak))


def _packed_ratio(tensors: list[StoredTensor], device: Device, arithmetic: Arithmetic) -> float:
    """The bytes in memory for each byte in the file, for tensors of one type."""
    matrices = [
        tensor
        for tensor in tensors
        if (tensor.encoding in SCALAR_ENCODINGS or isinstance(tensor, GgufTensor))
        and len(tensor.shape) in (2, 3)
        and tensor.shape[-2] >= _SAMPLE_ROWS
        and tensor.num_bytes
    ]
    ratios = []
    for tensor in matrices[:: -(-len(matrices) // _NUM_SAMPLES) or 1]:
        matrix: Tensor = tensor.item(0) if len(tensor.shape) == 3 else tensor
        sample = matrix.rows(0, _SAMPLE_ROWS)
        stored = tensor.num_bytes * math.prod(sample.shape) / math.prod(tensor.shape)
        packed = device.pack([sample.view()], arithmetic, flat_floats(None), gated=False)
        ratios.append(packed.num_bytes / stored)
    return min(ratios, default=1.0)

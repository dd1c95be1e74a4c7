"""Describes a checkpoint's files for a list of models."""

import hashlib
import math
from collections import Counter

from truetoken.cards import ModelFiles
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.gguf.choice import quantization_in
from truetoken.errors import LoadError


def describe_files(checkpoint: Checkpoint) -> ModelFiles:
    family = str(checkpoint.config.get("model_type"))
    try:
        tensors = checkpoint.stored_tensors
    except LoadError:  # only torch reads pickles
        return ModelFiles(family=family, format="pickle", num_bytes=checkpoint.weight_bytes)
    by_encoding = Counter[str]()
    for tensor in tensors:
        by_encoding[tensor.encoding] += tensor.num_bytes
    stamps = sorted({(str(tensor.path), tensor.stamp) for tensor in tensors})
    is_gguf = not any(path.endswith(".safetensors") for path, _ in stamps)
    named = quantization_in(checkpoint.source.name) if is_gguf else ""
    return ModelFiles(
        family=family,
        format="gguf" if is_gguf else "safetensors",
        quantization=named or max(by_encoding, key=by_encoding.__getitem__, default=""),
        num_parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        num_bytes=sum(stamp.size for _, stamp in stamps),
        modified=max((stamp.modified_ns / 1e9 for _, stamp in stamps), default=0.0),
        digest=hashlib.sha256(ascii(stamps).encode()).hexdigest(),
    )

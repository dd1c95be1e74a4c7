"""The device that the model runs on."""

import torch

from truetoken.errors import LoadError, setting
from truetoken.machine import available_memory


def open_device(name: str) -> torch.device:
    """The device named cpu, cuda, cuda:N or mps. Raises LoadError if it is not here."""
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "cuda":
        is_built, count = bool(torch.version.cuda or torch.version.hip), torch.cuda.device_count()
    else:
        is_built, count = torch.backends.mps.is_built(), int(torch.backends.mps.is_available())
    asked = setting("device", name)
    if not is_built:
        other = f"; {setting('backend', 'native')} needs no torch" if kind == "cuda" else ""
        raise LoadError(f"{asked}: torch {torch.__version__} has no {kind.upper()} support{other}")
    if (index := int(number or 0)) >= count:
        raise LoadError(f"{asked}: torch finds {count} {kind.upper()} device(s) here")
    if kind == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # it would round float32 convolutions to 10 bits
        # cuDNN builds a graph for each new length of keys, and every step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(kind, index)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        unused = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(0, min(unused, available_memory()))
    return available_memory()

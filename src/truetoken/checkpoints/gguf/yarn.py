"""Reads the scale of YaRN's rotary embedding, which GGUF files give in two senses.

In config.json, transformers' `attention_factor` replaces the scale that YaRN derives from its
factor, and vLLM's `attn_factor` multiplies it. Converters write either value under either key.
"""

import math

from truetoken.checkpoints.config_terms import yarn_magnitude
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.errors import UnsupportedModelError

_CONVERTED, _MULTIPLIER = "rope.scaling.yarn_attn_factor", "rope.scaling.attn_factor"


def attention_scale(keys: Metadata, factor: float, repairs: list[str]) -> dict[str, float]:
    """The entry of `rope_parameters` that holds the scale, in the sense that was meant."""
    derived = yarn_magnitude(factor)
    if (multiplier := keys.number(_MULTIPLIER, 1)) != 1:
        if _CONVERTED in keys:
            keys.unsupported(_MULTIPLIER)
        restates = math.isclose(multiplier, derived, rel_tol=1e-4)  # as Ollama's Olmo 3 does
        return {"attention_factor" if restates else "attn_factor": multiplier}
    if _CONVERTED not in keys:
        return {}
    value = keys.number(_CONVERTED)
    # A scale below 1 would undo more than YaRN does, and only vLLM has an extrapolation factor.
    if value < 1 or ("rope.scaling.yarn_ext_factor" in keys and abs(value - derived) > 1e-4):
        repairs.append(f"{_CONVERTED} multiplies YaRN's own scale")
        return {"attn_factor": value}
    if value == 1 != derived:
        raise UnsupportedModelError(
            f"{keys.path}: {keys.prefix}{_CONVERTED} = 1 may mean a rotary scale of 1 or of "
            f"{derived:.3f}, and the file does not say which; use the model's safetensors"
        )
    return {"attention_factor": value}

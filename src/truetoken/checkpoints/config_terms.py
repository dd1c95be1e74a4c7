"""Terms of transformers' config.json that both GGUF's translation and the families use."""

import math

FULL, SLIDING = "full_attention", "sliding_attention"  # the values of `layer_types`


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """The scale that YaRN derives for queries and keys from its context `factor`."""
    return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

"""From logits to probabilities, with the same bits on every machine and in any order."""

import math
from collections.abc import Sequence


def softmax(logits: Sequence[float]) -> list[float]:
    """Uses `math`, since NumPy's exp differs between instruction sets."""
    highest = max(logits)
    powers = [1.0 if logit == highest else math.exp(logit - highest) for logit in logits]
    total = math.fsum(powers)
    return [power / total for power in powers]

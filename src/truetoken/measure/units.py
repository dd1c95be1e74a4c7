"""From logprobs, which are in nats, to the figures that people report."""

import math


def surprisal(logprob: float) -> float:
    """In bits."""
    return -logprob / math.log(2)


def perplexity(logprob: float, num_tokens: int) -> float:
    """NaN if no token was scored."""
    try:
        return math.exp(-logprob / num_tokens) if num_tokens else math.nan
    except OverflowError:
        return math.inf


def bits_per_byte(logprob: float, num_bytes: int) -> float:
    return surprisal(logprob) / num_bytes if num_bytes else math.inf


def scored_bytes(text: str, unscored: str) -> int:
    """The size of what a text's logprob covers."""
    return len(text.removeprefix(unscored).encode())


def finite(number: float) -> float | None:
    """The number for JSON, which has no infinity and no NaN."""
    return number if math.isfinite(number) else None

"""Rotary frequencies, and the ways to scale them.

Each step is rounded to float32 where transformers rounds it. NumPy does only + - * /, which IEEE
754 fixes; its pow and log differ between instruction sets, so those come from `math`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.checkpoints.config_terms import yarn_magnitude
from truetoken.errors import LoadError
from truetoken.kernels.weights import Floats
from truetoken.models.settings import Settings


@dataclass(frozen=True)
class Rotary:
    inv_freq: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # see Stage.rotary_angles
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # its source
    long: "LongRotary | None" = field(default=None, compare=False)


class LongRotary(NamedTuple):
    """`longrope`'s second set of frequencies, for a context of `first_context` tokens or more."""

    first_context: int
    rotary: Rotary


def rope_settings(config: Settings) -> Settings:
    """The rotary settings, under their older keys or their newer one."""
    theta, fraction = config.number("rope_theta", 10000), config.number("partial_rotary_factor", 1)
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.section(key).with_defaults(rope_theta=theta, partial_rotary_factor=fraction)
    if any(isinstance(value, dict) for value in rope.values.values()):
        config.unsupported(key)
    if config.has(original := "original_max_position_embeddings"):
        return rope.with_values(**{original: config.count(original)})
    return rope


def rope_of_layer_type(
    config: Settings, kind: str, theta: float, scaled: Collection[str] = ("full_attention",)
) -> Settings:
    """The rotary settings of one type of layer. Only the `scaled` types take `rope_scaling`."""
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {"sliding_attention", "full_attention"}:
        config.unsupported("rope_parameters")
    scaling = config.section("rope_scaling") if kind in scaled else Settings({})
    rope = by_kind.section(kind) if by_kind.has(kind) else Settings({"rope_type": "default"})
    rope = Settings({"rope_theta": theta, **rope.values, **scaling.values}, source=config.source)
    # transformers reads neither of these here, though it does where one set serves all layers.
    if scaling.has("type") and scaling.text("type") != rope_type(rope):
        scaling.unsupported("type")
    if not rope.flag("truncate", True):
        rope.unsupported("truncate")
    return rope


def rope_type(rope: Settings) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def read_rotary(rope: Settings, *, head_size: int, context: int, partial: bool = False) -> Rotary:
    """Computes the rotary frequencies. With `partial`, they may cover just part of each head."""
    kind = rope_type(rope)
    if kind not in _SCALINGS:
        rope.with_values(rope_type=kind).unsupported("rope_type")
    fraction = rope.number("partial_rotary_factor", 1.0)
    if kind == "proportional":
        fraction = 1.0  # it rotates the whole head, some of it at frequency 0
    if fraction != 1 and not partial:
        rope.unsupported("partial_rotary_factor")
    width = int(head_size * fraction)
    if not 0 < width + width % 2 <= head_size:
        raise LoadError(f"{rope.source}: cannot rotate {width} of a head's {head_size} dimensions")
    try:
        with np.errstate(all="raise", under="ignore"):
            theta = float(np.float32(rope.number("rope_theta")))
            powers = [math.pow(theta, np.float32(i / width)) for i in range(0, width, 2)]
            rotary = _SCALINGS[kind](rope, np.array(powers, np.float32), width, context)
            if rope.has("frequency_divisors"):  # a GGUF file has Llama 3's scaling in this form
                divisors = np.array(rope.numbers("frequency_divisors", len(powers)), np.float32)
                inv_freq = np.array(rotary.inv_freq, np.float32) / divisors
                rotary = replace(rotary, inv_freq=_floats(inv_freq))
            return replace(rotary, settings=rope.values)
    except (ArithmeticError, ValueError) as error:
        raise LoadError(f"{rope.source}: the {kind} rotary settings are out of range") from error


def _floats(values: NDArray[np.floating]) -> tuple[float, ...]:
    return tuple(values.tolist())


def _unscaled(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    return Rotary(_floats(1 / powers))


def _linear(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    return Rotary(_floats(1 / powers / rope.number("factor")))


def _proportional(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    if (fraction := rope.number("partial_rotary_factor", 1)) > 1:
        rope.invalid("partial_rotary_factor", "at most 1")
    inv_freq = 1 / powers / rope.number("factor", 1)
    inv_freq[int(fraction * width // 2) :] = 0
    return Rotary(_floats(inv_freq))


def _llama3(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    original = rope.count("original_max_position_embeddings", context)
    inv_freq = 1 / powers
    # torch divides a scalar by a tensor as a product with the reciprocal.
    wavelength = 1 / inv_freq * (2 * math.pi)
    scaled = np.where(wavelength > original / low, inv_freq / factor, inv_freq)
    if high > low:
        smooth = (1 / wavelength * original - low) / (high - low)
        between = (wavelength >= original / high) & (wavelength <= original / low)
        scaled = np.where(between, (1 - smooth) * inv_freq / factor + smooth * inv_freq, scaled)
    return Rotary(_floats(scaled))


def _yarn(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)

    def dimension(key: str, default: float) -> float:
        """The dimension that makes `key`'s number of turns over the original context."""
        turns = rope.number(key, default, zero=True) or default
        log_theta = math.log(rope.number("rope_theta"))
        return width * math.log(original / (turns * 2 * math.pi)) / (2 * log_theta)

    low, high = dimension("beta_fast", 32), dimension("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    ramp = (np.arange(len(powers), dtype=np.float32) - low) / (high - low or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    inv_freq = 1 / (factor * powers) * (1 - kept) + 1 / powers * kept
    return Rotary(_floats(inv_freq), yarn_scale(rope, factor))


def yarn_scale(rope: Settings, factor: float) -> float:
    """What YaRN multiplies queries and keys by."""
    weight, divisor = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    scale = yarn_magnitude(factor)
    if weight and divisor:
        scale = yarn_magnitude(factor, weight) / yarn_magnitude(factor, divisor)
    scale *= rope.number("attn_factor", 1)  # vLLM's key, which transformers does not read
    return rope.number("attention_factor", scale)


def _longrope(rope: Settings, powers: Floats, width: int, context: int) -> Rotary:
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)
    scale = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0

    def scaled(key: str) -> Rotary:
        factors = np.array(rope.numbers(key, len(powers)), np.float32)
        return Rotary(_floats(1 / (factors * powers)), rope.number("attention_factor", scale))

    long = LongRotary(original + 1, scaled("long_factor")) if rope.has("long_factor") else None
    return replace(scaled("short_factor"), long=long)


# Each gets theta ** (2 * i / width) for every rotated pair i, and max_position_embeddings.
_SCALINGS: dict[str, Callable[[Settings, Floats, int, int], Rotary]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # up to the context's cap
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

"""Reads the settings that every image processor has, with the operator's own over the file's."""

from collections.abc import Mapping
from typing import Any

from truetoken.errors import LoadError, setting
from truetoken.models.settings import Settings

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
MAX_SIDE = 1 << 14
_NUM_FILTERS = 6
_HALVES = (0.5, 0.5, 0.5)


class ProcessorSettings:
    def __init__(self, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self._values, self._overrides = values, overrides

    def allowing(self, *adjustable: str) -> Settings:
        """The settings, of which the operator may set those named. Raises LoadError."""
        source = "preprocessor_config.json"
        if others := sorted(self._overrides.keys() - adjustable):
            raise OverrideError(
                f"{setting('mm_processor_kwargs')} has {others[0]!r:.80}; for this model it takes "
                f"{', '.join(adjustable) or 'nothing'}"
            )
        if self._overrides:
            source += f" with {setting('mm_processor_kwargs')}"
        return Settings({**self._values, **self._overrides}, source=source)


class OverrideError(LoadError):
    """The operator has asked for what the processor cannot do."""


def pixel_fields(
    config: Settings,
    resample: int,
    mean: tuple[float, ...] | None = _HALVES,
    std: tuple[float, ...] = _HALVES,
) -> dict[str, Any]:
    """The fields of every Processor. Without `mean`, it does not normalise by default."""
    if not config.flag("do_resize", True):
        config.unsupported("do_resize")
    config.unsupported_if_set("do_center_crop")
    normalizes = config.flag("do_normalize", mean is not None)
    rescales = config.flag("do_rescale", True)
    return {
        "resample": config.count("resample", resample, least=0, most=_NUM_FILTERS - 1),
        "rescale_factor": config.number("rescale_factor", 1 / 255) if rescales else 1.0,
        "mean": _channels(config, "image_mean", mean or (0.0,) * 3) if normalizes else (0.0,) * 3,
        "std": _channels(config, "image_std", std if mean else (1.0,) * 3)
        if normalizes
        else (1.0,) * 3,
    }


def require_equal(config: Settings, **sizes: int) -> None:
    """Refuses a processor that would cut images otherwise than its tower reads them."""
    for key, size in sizes.items():
        if config.count(key, size) != size:
            config.invalid(key, f"{size}, as the tower has it")


def _channels(config: Settings, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    given = config.values[key] if config.has(key) else default
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3:
        config.invalid(key, "three numbers")
    each = (config.with_values(**{key: value}) for value in values)
    return tuple(one.number(key, zero=key == "image_mean") for one in each)

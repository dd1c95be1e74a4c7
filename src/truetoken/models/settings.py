"""Typed access to config.json, with errors that name the key."""

from collections.abc import Mapping
from typing import Any, NoReturn

from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.kernels.program import Activation

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 4096
_MAX_INT32 = 2**31 - 1
_MAX_FLOAT32 = 3.4e38

ACTIVATIONS: dict[str, Activation] = {
    "linear": "none",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
}


class Settings:
    """One object of config.json. A key that is missing or null takes the reader's `default`."""

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", source: str = "config.json"
    ) -> None:
        """`source` names the file in errors, and `prefix` the object within it."""
        self.values = values
        self.source = source
        self._prefix = prefix

    def with_defaults(self, **defaults: Any) -> "Settings":
        """A copy with missing keys filled in. Null stays, for keys where it has a meaning."""
        return Settings({**defaults, **self.values}, self._prefix, self.source)

    def with_values(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self._prefix, self.source)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_INT32
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default)
        if not _is_positive(value) and not (zero and value == 0):
            self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        value = self.values.get(key)
        if not isinstance(value, list) or len(value) != length or not all(map(_is_positive, value)):
            self.invalid(key, f"a list of {length} positive numbers")
        return [float(item) for item in value]

    def counts(self, key: str, default: list[int]) -> list[int]:
        value = self._get(key, default)
        if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
            self.invalid(key, "a list of whole numbers")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            self.invalid(key, "a string")
        return value

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return Settings(value, f"{self._prefix}{key}.", self.source)

    def activation(self, key: str, default: str) -> Activation:
        name = self.text(key, default)
        if name not in ACTIVATIONS:
            self.unsupported(key)
        return ACTIVATIONS[name]

    def unsupported_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                self.unsupported(key)

    def unsupported(self, key: str) -> NoReturn:
        """Refuses a value that may be sound, but whose numbers the native backend cannot give."""
        raise UnsupportedModelError(
            f"the native backend does not support {self._prefix}{key} = {self._show(key)}"
        )

    def invalid(self, key: str, expected: str) -> NoReturn:
        """Refuses a value that makes no sense."""
        raise LoadError(
            f"{self.source}: {self._prefix}{key} must be {expected}, and is {self._show(key)}"
        )

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default

    def _show(self, key: str) -> str:
        text = repr(self.values[key]) if self.has(key) else "not set"
        return text if len(text) <= 80 else f"{text[:77]}..."


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < _MAX_FLOAT32

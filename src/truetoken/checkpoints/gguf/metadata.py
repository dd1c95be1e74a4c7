"""Typed access to a GGUF file's metadata, with errors that name the key."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from truetoken.errors import LoadError, UnsupportedModelError


class Metadata:
    """The keys that start with `prefix`. One that is missing takes `default`, or is an error."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str) -> None:
        self.path = path
        self.prefix = prefix
        self.values = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        self.unread = set(self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def count(self, key: str, default: int | None = None, *, least: int = 0) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value < 2**32:
            self.invalid(key, f"a whole number from {least} up")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            self.invalid(key, "a number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if type(value) is not bool:
            self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, None if default is None else default.encode())
        return self._decoded(key, [value])[0]

    def texts(self, key: str) -> list[str]:
        value = self._get(key, None)
        if not isinstance(value, list):
            self.invalid(key, "a list of strings")
        return self._decoded(key, value)

    def array(self, key: str, length: int | None = None) -> np.ndarray[Any, Any]:
        value = self._get(key, None)
        if not isinstance(value, np.ndarray) or length not in (None, len(value)):
            self.invalid(key, f"a list of {length or 'some'} numbers")
        return value

    def per_layer(self, key: str, num_layers: int, default: int | None = None) -> list[int]:
        """A count that the file may give once, or for each layer and any draft layers after."""
        if not isinstance(self.values.get(key), np.ndarray):
            return [self.count(key, default)] * num_layers
        values = self.array(key)
        if len(values) < num_layers or values.dtype.kind == "f":
            self.invalid(key, f"a list of {num_layers} whole numbers")
        return [int(value) for value in values[:num_layers]]

    def uniform(self, key: str, num_layers: int, default: int | None = None) -> int:
        """The count that all layers share, but for those that have 0."""
        counts = set(self.per_layer(key, num_layers, default)) - {0}
        if len(counts) > 1:
            self.unsupported(key)
        return max(counts, default=0)

    def equals(self, key: str, value: float) -> bool:
        """Whether the key holds this number or flag, or a list of nothing else."""
        held = self.values[key]
        return not isinstance(held, bytes | list) and bool(np.all(held == value))

    def ignore(self, *keys: str) -> None:
        """Marks keys as read, for those that change no number."""
        self.unread.difference_update(keys)

    def unsupported(self, key: str) -> NoReturn:
        raise UnsupportedModelError(
            f"{self.path}: truetoken does not support {self.prefix}{key} = {self.show(key)}"
        )

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise LoadError(
            f"{self.path}: {self.prefix}{key} must be {expected}, and is {self.show(key)}"
        )

    def show(self, key: str) -> str:
        value = self.values.get(key)
        if isinstance(value, list | np.ndarray):
            return f"a list of {len(value):,}"
        if isinstance(value, bytes):
            value = value[:80].decode(errors="replace")
        return "not set" if value is None else repr(value)

    def _get(self, key: str, default: Any) -> Any:
        self.unread.discard(key)
        return self.values.get(key, default)

    def _decoded(self, key: str, strings: list[Any]) -> list[str]:
        try:
            return list(map(bytes.decode, strings))
        except (TypeError, UnicodeDecodeError):
            self.invalid(key, "text in UTF-8")

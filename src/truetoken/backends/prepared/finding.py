"""Finds a checkpoint's prepared weights, tells whether they still hold, and writes them.

A file is named SETTINGS.SOURCES.DIGEST: how it was packed, a hash of all that it was made from,
and its own hash. It is never changed, only replaced, since a process that maps it would see that.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from truetoken import __version__
from truetoken.backends.prepared.weight_file import WEIGHT_FILE_VERSION, MappedWeights, WeightWriter
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.derived import derived_folder, deriving
from truetoken.checkpoints.files import content_digest, reading, short_digest
from truetoken.config import Arithmetic
from truetoken.errors import LoadError
from truetoken.kernels import _native
from truetoken.kernels.cpu import CpuDevice
from truetoken.models.native import record

logger = logging.getLogger(__name__)


class PreparedWeights:
    """One checkpoint's prepared weights for one kind of CPU and one arithmetic, if it has any."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: _native.Kernels, arithmetic: Arithmetic
    ) -> None:
        self._checkpoint, self._kernels, self._arithmetic = checkpoint, kernels, arithmetic
        self._folder = derived_folder(checkpoint.source)
        flags = kernels.bf16_dot, kernels.int_dot, kernels.byte_dot, kernels.packs_weights
        self._settings = f"{arithmetic}-{kernels.name}-" + "".join(f"{flag:d}" for flag in flags)

    def open(self) -> MappedWeights | None:
        """Maps the file. One that is stale or damaged draws a warning."""
        try:
            return self._map()
        except LoadError as error:
            message = "The prepared weights of %s are not used: %s. `truetoken pull` renews them"
            logger.warning(message, self._checkpoint.name, error)
            return None

    def current(self) -> MappedWeights | None:
        """As `open`, with no warning."""
        with suppress(LoadError):
            return self._map()
        return None

    def write(self, on_written: Callable[[int], object]) -> MappedWeights:
        """Packs the checkpoint into the file, unless that is current. Raises LoadError."""
        with deriving(self._checkpoint.source) as draft:
            if mapped := self.current():
                return mapped
            for stale in self._files():
                stale.unlink()
            sources = self._sources()
            with draft.open("xb") as file:
                writer = WeightWriter(file, self._kernels, on_written)
                record(self._checkpoint, CpuDevice(self._kernels), self._arithmetic, writer)
                digest = writer.finish()
            draft.chmod(draft.stat().st_mode & 0o444)
            path = draft.replace(self._folder / f"{self._settings}.{sources}.{digest}")
            return MappedWeights(path, digest, self._kernels)  # checks it, so that no load has to

    def _map(self) -> MappedWeights | None:
        for path in self._files():
            *_, sources, digest = path.name.split(".")
            if sources != self._sources():
                raise LoadError("the model or truetoken has changed since they were written")
            return MappedWeights(path, digest, self._kernels)
        return None

    def _files(self) -> list[Path]:
        with reading(self._folder):
            return list(self._folder.glob(f"{self._settings}.*.*"))

    def _sources(self) -> str:
        return short_digest(WEIGHT_FILE_VERSION, __version__, _build(), self._checkpoint.identity)


@functools.cache
def _build() -> str:
    """Identifies the kernels' library, which decides the layout."""
    return content_digest(Path(_native.__file__))

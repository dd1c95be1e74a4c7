"""Whether a checkpoint reads images, and its tower as programs for our own kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.errors import LoadError, setting
from truetoken.kernels.program import Arithmetic, Device, Program
from truetoken.models.jobs import IN_TOWER
from truetoken.models.recorder import Recorder
from truetoken.models.towers import describe_tower
from truetoken.models.towers.processor_settings import OverrideError
from truetoken.models.towers.tower import Merge, PositionTable, Tower
from truetoken.models.weights import Weights, has_tensor


class RecordedTower(NamedTuple):
    encoder: Program
    positions: PositionTable
    merge: Merge
    projector: Program


@dataclass(frozen=True)
class Sight:
    """A tower, and the files that hold its weights."""

    tower: Tower
    files: VisionFiles
    text_width: int

    @cached_property
    def identity(self) -> str:
        return short_digest(self.files.identity(), repr(self.tower.processor))

    @cached_property
    def scope(self) -> str | None:
        """The encoder's module, or None if the checkpoint was saved without it."""
        return self.tower.find_scope(lambda name: has_tensor(self.files.tensors(), name))

    @property
    def weight_bytes(self) -> int:
        """About the memory that the tower takes once it is loaded, if its weights have 16 bits."""
        own = (tensor for name, tensor in self.files.tensors().items() if IN_TOWER.search(name))
        return 2 * sum(math.prod(tensor.shape) for tensor in own)

    def record(self, device: Device, arithmetic: Arithmetic) -> RecordedTower:
        """Packs the weights. Raises LoadError."""

        def recorder() -> Recorder:
            program = Program(device, arithmetic)
            weights = Weights(self.files.tensors(), program)
            return Recorder(program, program.decoder, weights, self.tower.norm_eps, "layer")

        first, second = recorder(), recorder()
        try:
            positions = self.tower.record_encoder(first.within(self.scope or ""))
            merge = self.tower.record_projector(second, second.buffer("out", self.text_width))
        except ValueError as error:
            raise LoadError(f"the tower has sizes that do not fit together: {error}") from error
        # Every span names blocks of the cache, so a program that attends to nothing needs some too.
        for each in (first, second):
            each.shared_kv_layer(1, 1)
        return RecordedTower(first.program, positions, merge, second.program)


def find_sight(
    checkpoint: Checkpoint, text_width: int, overrides: Mapping[str, Any]
) -> Sight | str:
    """The tower, or else why there is none, which is "" for a model of text alone.

    A fault in the tower's files leaves the text model usable. Raises LoadError for a bad override.
    """
    try:
        files = checkpoint.vision_files()
        return Sight(describe_tower(files, overrides), files, text_width) if files else ""
    except OverrideError:
        raise
    except LoadError as error:
        if overrides and setting("mm_processor_kwargs") in error.marked:
            raise
        return str(error)

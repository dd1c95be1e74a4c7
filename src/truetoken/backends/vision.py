"""Runs a model's vision tower on the CPU, a little at a time. It is loaded with its first image."""

import logging
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import GivenRows, Span, blocks_for
from truetoken.config import Arithmetic
from truetoken.errors import LoadError
from truetoken.kernels.analysis import step_bytes
from truetoken.kernels.cpu import CpuDevice, TowerExecutor
from truetoken.kernels.program import Floats, Program
from truetoken.machine import available_memory, available_text, size_text
from truetoken.models.sight import RecordedTower, Sight
from truetoken.types import PlacedView, PromptImage

logger = logging.getLogger(__name__)

T = TypeVar("T")
_IMAGES_KEPT_CUT = 2  # calls take turns view by view


class NativeVision:
    def __init__(self, sight: Sight, device: CpuDevice, arithmetic: Arithmetic) -> None:
        self._sight, self._device, self._arithmetic = sight, device, arithmetic
        self.has_grid_positions = sight.tower.has_grid_positions
        self.weight_bytes = sight.weight_bytes
        self._helper = ThreadPoolExecutor(1, "truetoken-images")  # started on first use
        self._executors: dict[Program, TowerExecutor] = {}
        processor = sight.tower.processor

        @lru_cache(_IMAGES_KEPT_CUT)
        def pixels_of(image: PromptImage) -> list[NDArray[np.uint8]]:
            from truetoken.images.views import view_pixels

            return view_pixels(image, processor)

        self._pixels_of = pixels_of

    @cached_property
    def identity(self) -> str:
        has_own_rounding = self._arithmetic == "bfloat16" and self._device.bf16_dot
        return self._sight.identity + "d" * has_own_rounding

    def encode(self, view: PlacedView) -> Generator[bool, None, Floats]:
        tower = yield from self._aside(lambda: self._tower)
        inputs, places = yield from self._aside(lambda: self._patches(view))
        results = yield from self._run(tower.encoder, inputs, places)
        by_row = results.reshape(len(results), view.num_rows, -1, results.shape[-1])
        merged = yield from self._aside(lambda: np.hstack([*map(tower.merge, by_row)]))
        rows = yield from self._run(tower.projector, merged, None)
        return (yield from self._aside(lambda: np.hstack([*rows])))

    def rest(self) -> None:
        self._executors.clear()
        self._pixels_of.cache_clear()

    def _aside(self, work: Callable[[], T]) -> Generator[bool, None, T]:
        future = self._helper.submit(work)
        try:
            while not future.done():
                yield False
        finally:
            future.cancel()
        return future.result()

    @cached_property
    def _tower(self) -> RecordedTower:
        _require_memory(self.weight_bytes, "its vision tower")
        tower = self._sight.record(self._device, self._arithmetic)
        size = size_text(tower.encoder.weight_bytes + tower.projector.weight_bytes)
        logger.info("Loaded the vision tower, with %s of weights", size)
        return tower

    def _patches(self, view: PlacedView) -> tuple[Floats, NDArray[np.int32]]:
        """The encoder's vectors and rotary positions. The patches of each row lie together."""
        from truetoken.images.views import normalized

        tower, (columns, rows) = self._sight.tower, view.grid
        block, side = tower.block, tower.patch_side
        num_patches, program = view.num_rows * block**2, self._tower.encoder
        _require_memory(step_bytes(program, num_patches), f"an image of {view.num_rows} tokens")

        def by_row(grid: NDArray[T]) -> NDArray[T]:  # type: ignore[type-var]
            return (
                grid.reshape(rows, block, columns, block, -1)
                .swapaxes(1, 2)
                .reshape(num_patches, -1)
            )

        down, across = rows * block, columns * block
        pixels = self._pixels_of(view.image)[view.number][: down * side, : across * side]
        patches = pixels.reshape(down, side, across, side, 3).swapaxes(1, 2)
        inputs = tower.prepared(by_row(normalized(patches, tower.processor)))
        places = np.indices((down, across, 1), np.int32).transpose(1, 2, 3, 0)
        return np.hstack([inputs, by_row(self._tower.positions(down, across))]), by_row(places)

    def _run(
        self, program: Program, vectors: Floats, places: NDArray[np.int32] | None
    ) -> Generator[bool, None, Floats]:
        """Returns the program's hidden states, as [results, rows, width]."""
        executor = self._executors.get(program) or TowerExecutor(self._device.kernels, program)
        self._executors[program], stage, count = executor, program.decoder, len(vectors)
        executor.allocate([blocks_for(count), 0, 0], max_rows=count)
        out = np.empty((stage.num_hidden_states, count, stage.hidden_size), np.float32)
        span = Span(
            0,
            [0] * count,
            0,
            range(blocks_for(count)),
            hidden_layers=range(len(out)),
            hidden_out=out,
            given=[GivenRows(0, vectors)],
            rotary_positions=places,
        )
        for _ in executor.run_in_chunks(span):
            yield True
        return out


def _require_memory(needed: int, what: str) -> None:
    if needed > (available := available_memory()):
        raise LoadError(
            f"too little memory for {what}: it needs about {size_text(needed)}, "
            f"and {available_text(available)}"
        )

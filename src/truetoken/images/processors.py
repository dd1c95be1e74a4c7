"""How each family's processor resizes and tiles an image, and which tokens it writes round it.

The arithmetic follows transformers step by step, since a size may depend on a rounding.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

Size = tuple[int, int]  # the width, and then the height
_MAX_ASPECT_RATIO = 200
_MAX_IDEFICS_SIDE = 4096


class View(NamedTuple):
    """A resized image, or a tile of one. The tower reads each view by itself."""

    resizes: tuple[Size, ...]  # in turn, from the image
    size: Size
    grid: Size  # of the rows that it becomes
    corner: tuple[int, int] = (0, 0)  # its left and its top in the resized image


Layout = list[str | View]  # a text names its special tokens in braces


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    # The special tokens by their names. A tokenizer may give those names to others.
    tokens: ClassVar[Mapping[str, str]] = {"image_token": "<image>"}
    placeholder: ClassVar[str] = "{image_token}"  # which a layout replaces
    in_template: ClassVar[str] = "{image_token}"  # what the family's templates write for an image

    resample: int  # one of Pillow's filters
    rescale_factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Raises ValueError, whose text completes a sentence about the image."""


@dataclass(frozen=True, kw_only=True)
class IdeficsProcessor(Processor):
    """SmolVLM's: square tiles, and then the whole image at a tile's size."""

    tokens: ClassVar[Mapping[str, str]] = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }

    longest_side: int
    tile_side: int
    tile_grid: int
    splits: bool

    def layout(self, width: int, height: int) -> Layout:
        side, grid = self.tile_side, (self.tile_grid,) * 2
        resizes = [_with_longest_side(width, height, self.longest_side)]
        layout: Layout = []
        if self.splits:
            resizes.append(_in_whole_tiles(*resizes[0], side))
            columns, rows = (length // side for length in resizes[1])
            for row in range(rows * (columns * rows > 1)):
                for column in range(columns):
                    layout.append(f"{{fake_image_token}}<row_{row + 1}_col_{column + 1}>")
                    corner = column * side, row * side
                    layout.append(View(tuple(resizes), (side, side), grid, corner))
                layout.append("\n" if row + 1 < rows else "\n\n")
        whole = View((*resizes, (side, side)), (side, side), grid)
        return [*layout, "{fake_image_token}{global_image_token}", whole, "{fake_image_token}"]


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(Processor):
    """One square, whatever the image's shape."""

    tokens: ClassVar[Mapping[str, str]] = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    placeholder: ClassVar[str] = "{boi_token}"
    in_template: ClassVar[str] = "{boi_token}"

    side: int
    grid: int

    def layout(self, width: int, height: int) -> Layout:
        size = self.side, self.side
        return ["\n\n{boi_token}", View((size,), size, (self.grid,) * 2), "{eoi_token}\n\n"]


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(Processor):
    """The image's own shape, at the area of a budget of rows."""

    tokens: ClassVar[Mapping[str, str]] = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
    }

    row_side: int  # the pixels that a row covers, each way
    max_rows: int

    def layout(self, width: int, height: int) -> Layout:
        factor = math.sqrt(self.max_rows * self.row_side**2 / (width * height))
        columns, rows = (math.floor(factor * length / self.row_side) for length in (width, height))
        if not rows:
            columns, rows = min(width // height, self.max_rows), 1
        elif not columns:
            columns, rows = 1, min(height // width, self.max_rows)
        view = _whole((columns * self.row_side, rows * self.row_side), self.row_side)
        return ["{boi_token}", view, "{eoi_token}"]


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    """The image's own size, within limits on its area."""

    tokens: ClassVar[Mapping[str, str]] = {"image_token": "<|image_pad|>"}
    in_template: ClassVar[str] = "<|vision_start|>{image_token}<|vision_end|>"

    row_side: int
    min_pixels: int
    max_pixels: int

    def layout(self, width: int, height: int) -> Layout:
        if max(width, height) / min(width, height) > _MAX_ASPECT_RATIO:
            raise ValueError(f"has one side more than {_MAX_ASPECT_RATIO} times the other")
        size = _within_area(width, height, self.row_side, self.min_pixels, self.max_pixels, 0)
        return [_whole(size, self.row_side)]


@dataclass(frozen=True, kw_only=True)
class LfmProcessor(Processor):
    """A small image at about its own size, and a large one as square tiles and a thumbnail."""

    tokens: ClassVar[Mapping[str, str]] = {
        "image_token": "<image>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "image_thumbnail_token": "<|img_thumbnail|>",
    }

    patch_side: int
    row_side: int
    min_rows: int
    max_rows: int
    tile_side: int
    min_tiles: int
    max_tiles: int  # 1 never splits
    tolerance: float  # an image is split if it has so many times the area of `max_rows`
    has_thumbnail: bool

    def layout(self, width: int, height: int) -> Layout:
        step, side = self.row_side, self.tile_side
        areas = self.min_rows * step**2, self.max_rows * step**2
        whole = _whole(_within_area(width, height, step, *areas, step), step)
        rounded = (max(self.patch_side, round(length / step) * step) for length in (width, height))
        if self.max_tiles == 1 or math.prod(rounded) <= areas[1] * self.tolerance:
            return ["{image_start_token}", whole, "{image_end_token}"]
        columns, rows = self._tiling(width, height)
        layout: Layout = ["{image_start_token}"]
        tile = View(((columns * side, rows * side),), (side, side), (side // step,) * 2)
        for row in range(rows):
            for column in range(columns):
                layout += [f"<|img_row_{row + 1}_col_{column + 1}|>"] * (columns * rows > 1)
                layout.append(tile._replace(corner=(column * side, row * side)))
        if self.has_thumbnail and columns * rows > 1:
            layout += ["{image_thumbnail_token}", whole]
        return [*layout, "{image_end_token}"]

    def _tiling(self, width: int, height: int) -> Size:
        """The tiles' grid of the nearest shape. In a tie, the larger if the image half fills it."""
        counts = range(1, self.max_tiles + 1)
        grids = [
            (w, h) for w in counts for h in counts if self.min_tiles <= w * h <= self.max_tiles
        ]
        best, least = (1, 1), math.inf
        for grid in sorted(grids, key=math.prod):
            distance = abs(width / height - grid[0] / grid[1])
            fills_half = 2 * width * height > self.tile_side**2 * math.prod(grid)
            if distance < least or (distance == least and fills_half):
                best, least = grid, distance
        return best


def _whole(size: Size, row_side: int) -> View:
    return View((size,), size, (size[0] // row_side, size[1] // row_side))


def _within_area(width: int, height: int, step: int, least: int, most: int, floor: int) -> Size:
    """Sides that are multiples of `step`. `floor` bounds them before their area is judged."""

    def fitted(length: int) -> int:
        if area > most:
            return max(1, math.floor(length / math.sqrt(width * height / most) / step)) * step
        if area < least:
            return math.ceil(length * math.sqrt(least / (width * height)) / step) * step
        return rounded(length)

    def rounded(length: int) -> int:
        return max(floor, round(length / step) * step)

    area = rounded(width) * rounded(height)
    return fitted(width), fitted(height)


def _with_longest_side(width: int, height: int, longest: int) -> Size:
    """The shorter side is made even, before the size is held to its limit."""
    width, height = _scaled(width, height, longest)
    if width >= height:
        height += height % 2
    else:
        width += width % 2
    width, height = max(width, 1), max(height, 1)
    if max(width, height) > _MAX_IDEFICS_SIDE:
        width, height = _scaled(width, height, _MAX_IDEFICS_SIDE)
    return max(width, 1), max(height, 1)


def _in_whole_tiles(width: int, height: int, side: int) -> Size:
    width, height = _scaled(width, height, math.ceil(max(width, height) / side) * side)
    return max(1, math.ceil(width / side)) * side, max(1, math.ceil(height / side)) * side


def _scaled(width: int, height: int, longest: int) -> Size:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)

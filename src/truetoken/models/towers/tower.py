"""A vision tower: the layers that turn a view's patches into rows of the text model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from truetoken.images.processors import Processor
from truetoken.kernels.program import Buffer, Floats, Matrix
from truetoken.models.decoder import Decoder
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder, Sublayer
from truetoken.models.rotary import Rotary, read_rotary
from truetoken.models.settings import MAX_HEAD_SIZE, Settings

PositionTable = Callable[[int, int], Floats]
"""From a view's rows and columns of patches, what each patch gains: [rows, columns, width]."""

Merge = Callable[[Floats], Floats]
"""From [rows of the text model, the patches of each, width] to the projector's inputs."""


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    """It has two programs, whose rows are given as vectors and whose results are hidden states.

    The encoder has a row for each patch: its pixels by row, column and channel, and then its item
    of the position table. Its rotary positions are its row and its column. The projector has a row
    for each square of `block` by `block` patches, with each of the encoder's results in turn.
    """

    scopes: ClassVar[tuple[str, ...]]  # the names that the encoder's module may have
    first_tensor: ClassVar[tuple[str, ...]]  # within it
    has_grid_positions: ClassVar[bool] = False

    processor: Processor
    patch_side: int
    block: int
    width: int
    norm_eps: float
    row_token: int = 0  # the id that an image's rows have for any other table of the text model

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_side**2

    def adapted(self, text: Decoder) -> Decoder:
        """The text model, ready for the rows of an image. A text's rows keep their bits."""
        return replace(text, num_given=1)

    def prepared(self, patches: Floats) -> Floats:
        """The encoder's pixels, from the processor's. Each patch is a row."""
        return patches

    def find_scope(self, has: Callable[[str], bool]) -> str | None:
        names = ((scope, name) for scope in self.scopes for name in self.first_tensor)
        return next((scope for scope, name in names if has(f"{scope}.{name}")), None)

    @abstractmethod
    def record_encoder(self, recorder: Recorder) -> PositionTable:
        """`recorder` is within the encoder's module."""

    @abstractmethod
    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        """`recorder` is at the checkpoint's top. `out` is as wide as the text model."""

    def embed_patches(self, recorder: Recorder, kernel: Matrix) -> Buffer:
        """Records the patches' projection plus their positions, and returns that."""
        pixels = recorder.buffer("pixels", kernel.inputs)
        x = recorder.buffer("residual", self.width)
        recorder.stage.place_given(pixels)
        recorder.stage.matmul(x, pixels, kernel)
        recorder.stage.place_given(x, pixels.width, accumulate=True)
        return x


class PreNormLayer(NamedTuple):
    attention: Attention
    mlp: Mlp
    norms: tuple[str, str]

    def record(self, recorder: Recorder, x: Buffer) -> None:
        normed = recorder.buffer("normed", x.width)
        parts: tuple[Sublayer, ...] = self.attention, self.mlp
        for part, norm in zip(parts, self.norms, strict=True):
            recorder.norm(normed, x, norm)
            part.record(recorder, x, normed, True)


def full_attention(config: Settings, width: int, heads_key: str, num_heads: int) -> Attention:
    num_heads = config.count(heads_key, num_heads)
    if width % num_heads or (size := width // num_heads) > MAX_HEAD_SIZE:
        config.invalid(heads_key, f"a divisor of the width, {width}")
    return Attention(
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=size,
        scale=size**-0.5,
        bidirectional=True,
        qkv_bias=True,
        out_bias=True,
    )


def axial_rotary(config: Settings, head_size: int, theta: float, axes: tuple[int, int]) -> Rotary:
    """Half of the pairs turn with a patch's place on the first of `axes`, and half the other."""
    rope = config.section("rope_parameters")
    if rope.text("rope_type", "axial") not in ("axial", "default"):
        rope.unsupported("rope_type")
    if head_size % 4:
        config.invalid("hidden_size", "such that a head's size is a multiple of 4")
    plain = Settings({"rope_theta": rope.number("rope_theta", theta)}, source=config.source)
    half = read_rotary(plain, head_size=head_size // 2, context=1).inv_freq
    return Rotary(half * 2, axes=tuple(axis for axis in axes for _ in half))


def convolution_kernel(recorder: Recorder, weight: Floats, bias: Floats) -> Matrix:
    """Packs [outputs, channels, rows, columns] for patches, whose last axis is the channel."""
    rows = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
    return recorder.program.matrix(rows, bias=bias, exact=True)


def side_of_square(config: Settings, key: str, default: int) -> int:
    if (side := math.isqrt(count := config.count(key, default))) ** 2 != count:
        config.invalid(key, "a square number")
    return side


def joined(patches: Floats) -> Floats:
    return patches.reshape(len(patches), -1)


def averaged(patches: Floats) -> Floats:
    """Adds the patches in order, so that every machine rounds alike."""
    total = patches[:, 0].astype(np.float64)
    for index in range(1, patches.shape[1]):
        total += patches[:, index]
    return np.asarray(total / patches.shape[1], np.float32)

"""Gemma 4's two towers: an encoder, and in the unified models only a projection of raw patches."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from truetoken.images.processors import Gemma4Processor
from truetoken.kernels.program import Buffer, Floats
from truetoken.models.decoder import Decoder
from truetoken.models.recorder import Recorder
from truetoken.models.rotary import Rotary
from truetoken.models.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from truetoken.models.towers.position_tables import by_axis
from truetoken.models.towers.processor_settings import (
    BICUBIC,
    MAX_SIDE,
    ProcessorSettings,
    pixel_fields,
    require_equal,
)
from truetoken.models.towers.tower import (
    Merge,
    PositionTable,
    Tower,
    averaged,
    axial_rotary,
    joined,
)

_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True, kw_only=True)
class _Gemma4Tower(Tower):
    processor: Gemma4Processor
    table_length: int
    joins_rows: bool  # in the text model, an image's rows see each other

    def _project(self, recorder: Recorder, out: Buffer, name: str) -> None:
        stage, x = recorder.stage, recorder.buffer("pooled", self.width)
        stage.place_given(x)
        stage.norm(x, x, np.ones(x.width, np.float32), eps=self.norm_eps)
        recorder.linear(out, x, name)
        stage.hidden_states(out)

    def _joining(self, text: Decoder) -> Decoder:
        return replace(text, num_given=1, joined_rows=self.processor.max_rows * self.joins_rows)


@dataclass(frozen=True, kw_only=True)
class _Encoder(_Gemma4Tower):
    scopes: ClassVar = ("vision_tower",)
    first_tensor: ClassVar = ("patch_embedder.input_proj.weight",)

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_size: int
    rotary: Rotary
    is_clipped: bool
    standardizes: bool

    def adapted(self, text: Decoder) -> Decoder:
        joins = self.joins_rows
        return self._joining(
            text.with_attention(lambda own: replace(own, joins_given=joins and bool(own.window)))
        )

    def record_encoder(self, recorder: Recorder) -> PositionTable:
        recorder = replace(recorder, norm_kind="rms")
        embedder = recorder.within("patch_embedder")
        kernel = embedder.matrix({"input_proj": self.width}, self.patch_width, exact=True)
        x, normed = self.embed_patches(recorder, kernel), recorder.buffer("normed", self.width)
        for index in range(self.num_layers):
            layer = recorder.within(f"encoder.layers.{index}")
            layer.norm(normed, x, "input_layernorm")
            attended = self._attention(layer.within("self_attn"), normed)
            layer.norm(x, attended, "post_attention_layernorm", accumulate=True)
            layer.norm(normed, x, "pre_feedforward_layernorm")
            mixed = self._mlp(layer.within("mlp"), normed)
            layer.norm(x, mixed, "post_feedforward_layernorm", accumulate=True)
        recorder.stage.hidden_states(x)
        return by_axis(*embedder.floats("position_embedding_table", 2, self.table_length, x.width))

    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        self._project(recorder, out, "embed_vision.embedding_projection")
        gain = np.float32(math.sqrt(self.width))
        bias, scale = np.zeros(self.width, np.float32), np.ones(self.width, np.float32)
        if self.standardizes:
            names = "vision_tower.std_bias", "vision_tower.std_scale"
            bias, scale = (recorder.floats(name, self.width) for name in names)

        def merge(patches: Floats) -> Floats:
            return np.asarray((averaged(patches) * gain - bias) * scale, np.float32)

        return merge

    def _attention(self, recorder: Recorder, x: Buffer) -> Buffer:
        stage, size = recorder.stage, self.head_size
        # Each half of a head is rotated by itself. The kernels pair a head's halves, so the
        # second and the third quarter change places, in queries and keys alike.
        within_head = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel()

        def rotated(name: str, num_heads: int) -> Buffer:
            order = (size * np.arange(num_heads)[:, None] + within_head).ravel()
            heads = self._linear(recorder, f"{name}_proj", x, num_heads * size, order)
            weight = recorder.floats(f"{name}_norm.weight", size)[within_head]
            stage.norm(heads, heads, weight, eps=self.norm_eps)
            stage.rotate(heads, recorder.angles(self.rotary), head_size=size)
            return heads

        queries, keys = rotated("q", self.num_heads), rotated("k", self.num_kv_heads)
        values = self._linear(recorder, "v_proj", x, keys.width)
        stage.norm(values, values, np.ones(size, np.float32), eps=self.norm_eps)
        cached = recorder.shared_kv_layer(self.num_kv_heads, size)
        stage.store_kv(cached, keys, values)
        stage.attend(
            attended := recorder.buffer("mixed", queries.width), queries, cached, keys="all"
        )
        return self._linear(recorder, "o_proj", attended, self.width)

    def _mlp(self, recorder: Recorder, x: Buffer) -> Buffer:
        gate, up = (self._linear(recorder, n, x, self.mlp_size) for n in ("gate_proj", "up_proj"))
        recorder.stage.multiply(up, gate, activation="gelu_tanh")
        return self._linear(recorder, "down_proj", up, self.width)

    def _linear(
        self,
        recorder: Recorder,
        name: str,
        x: Buffer,
        width: int,
        order: NDArray[np.intp] | None = None,
    ) -> Buffer:
        """Records a linear module, which may clamp its inputs and its outputs."""
        recorder, stage, out = recorder.within(name), recorder.stage, recorder.buffer(name, width)

        def limits(side: str) -> list[float]:
            return [float(recorder.floats(f"{side}_{end}")) for end in ("min", "max")]

        if self.is_clipped:
            stage.clamp(clamped := recorder.buffer("clamped", x.width), x, *limits("input"))
            x = clamped
        stage.matmul(out, x, recorder.matrix({"linear": width}, x.width, order=order))
        if self.is_clipped:
            stage.clamp(out, out, *limits("output"))
        return out


@dataclass(frozen=True, kw_only=True)
class _Unified(_Gemma4Tower):
    scopes: ClassVar = ("vision_embedder", "embed_vision")
    first_tensor: ClassVar = ("patch_dense.weight",)

    def adapted(self, text: Decoder) -> Decoder:
        """Here the rows see each other in every layer, and whatever its window."""
        joins, reach = self.joins_rows, self.processor.max_rows * self.joins_rows
        return self._joining(
            text.with_attention(lambda own: replace(own, joins_given=joins, given_reach=reach))
        )

    def prepared(self, patches: Floats) -> Floats:
        """Centres each patch in float64. The first norm would magnify the rounding of the mean of
        a nearly plain one, such as a scan's paper. `cumsum` adds in order on every machine.
        """
        means = patches.cumsum(axis=1, dtype=np.float64)[:, -1:] / patches.shape[1]
        return np.asarray(patches - means, np.float32)

    def record_encoder(self, recorder: Recorder) -> PositionTable:
        recorder, stage = replace(recorder, norm_eps=1e-5), recorder.stage
        pixels, x = recorder.buffer("pixels", self.patch_width), recorder.buffer("x", self.width)
        stage.place_given(pixels)
        recorder.norm(pixels, pixels, "patch_ln1")
        recorder.linear(x, pixels, "patch_dense", bias=True)
        recorder.norm(x, x, "patch_ln2")
        stage.place_given(x, pixels.width, accumulate=True)
        recorder.norm(x, x, "pos_norm")
        stage.hidden_states(x)
        table = recorder.floats("pos_embedding", self.table_length, 2, self.width)
        return by_axis(table[:, 0], table[:, 1])

    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        recorder = recorder.within("embed_vision")
        name = recorder.either("embedding_projection", "multimodal_embedder.embedding_projection")
        self._project(recorder, out, name)
        return joined


def gemma4(config: Settings, given: ProcessorSettings) -> Tower:
    vision, text = config.section("vision_config"), config.section("text_config")
    if vision.activation("hidden_activation", "gelu_pytorch_tanh") != "gelu_tanh":
        vision.unsupported("hidden_activation")
    fields, own = _shared_fields(config, given), text.has("use_bidirectional_attention")
    processor, block = fields.pop("processor"), vision.count("pooling_kernel_size", 3)
    # The tower's first step, 2 * (x - 0.5), is one more normalisation.
    mean = tuple(mean + std / 2 for mean, std in zip(processor.mean, processor.std, strict=True))
    head_size = vision.count("head_dim", 64, most=MAX_HEAD_SIZE)
    least = block * processor.max_rows
    return _Encoder(
        **fields,
        processor=replace(processor, mean=mean, std=tuple(std / 2 for std in processor.std)),
        patch_side=processor.row_side // block,
        block=block,
        width=vision.count("hidden_size", 768),
        table_length=vision.count("position_embedding_size", 10240, least=least),
        joins_rows=own,
        num_layers=vision.count("num_hidden_layers", 16, most=MAX_LAYERS),
        num_heads=vision.count("num_attention_heads", 12),
        num_kv_heads=vision.count("num_key_value_heads", 12),
        head_size=head_size,
        mlp_size=vision.count("intermediate_size", 3072),
        rotary=axial_rotary(vision, head_size, 100, (1, 0)),
        is_clipped=vision.flag("use_clipped_linears", False),
        standardizes=vision.flag("standardize", False),
    )


def gemma4_unified(config: Settings, given: ProcessorSettings) -> Tower:
    vision, fields = config.section("vision_config"), _shared_fields(config, given)
    text = config.section("text_config").with_defaults(use_bidirectional_attention="vision")
    require_equal(vision, output_proj_dims=(width := vision.count("mm_embed_dim", 3840)))
    return _Unified(
        **fields,
        patch_side=fields["processor"].row_side,
        block=1,
        width=width,
        table_length=vision.count("mm_posemb_size", 1120, least=fields["processor"].max_rows),
        joins_rows=text.has("use_bidirectional_attention"),
    )


def _shared_fields(config: Settings, given: ProcessorSettings) -> dict[str, Any]:
    vision, own = config.section("vision_config"), given.allowing("max_soft_tokens")
    patch_side = vision.count("patch_size", 16, most=MAX_SIDE)
    block = vision.count("pooling_kernel_size", 3, most=MAX_SIDE)
    require_equal(own, patch_size=patch_side, pooling_kernel_size=block)
    if (max_rows := own.count("max_soft_tokens", 280)) not in _BUDGETS:
        own.invalid("max_soft_tokens", f"one of {', '.join(map(str, _BUDGETS))}")
    fields = pixel_fields(own, BICUBIC, None)
    return {
        "processor": Gemma4Processor(**fields, row_side=block * patch_side, max_rows=max_rows),
        "norm_eps": vision.number("rms_norm_eps", 1e-6, zero=True),
        "row_token": config.section("text_config").count("pad_token_id", 0, least=0),
    }

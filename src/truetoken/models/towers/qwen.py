"""The tower of Qwen3-VL and Qwen3.5, and their text models' rotary positions on three axes."""

from dataclasses import dataclass, replace
from typing import ClassVar

from truetoken.images.processors import QwenProcessor
from truetoken.kernels.program import Buffer
from truetoken.models.decoder import Decoder
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder
from truetoken.models.rotary import rope_settings
from truetoken.models.settings import MAX_LAYERS, Settings
from truetoken.models.towers.position_tables import bilinear, corners_aligned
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
    PreNormLayer,
    Tower,
    axial_rotary,
    convolution_kernel,
    full_attention,
    joined,
    side_of_square,
)

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, kw_only=True)
class _Qwen(Tower):
    scopes: ClassVar = ("visual", "language_model.visual")
    first_tensor: ClassVar = ("patch_embed.proj.weight",)
    has_grid_positions: ClassVar = True

    layer: PreNormLayer
    num_layers: int
    num_frames: int  # in a patch; an image fills them all
    table_side: int
    deepstack: tuple[int, ...]  # the layers whose results the text model's first layers gain
    sections: tuple[int, ...]  # the text model's frequencies for the frame, the row and the column

    def adapted(self, text: Decoder) -> Decoder:
        def with_axes(own: Attention) -> Attention:
            if own.rotary is None:
                return own
            # The axes take turns, until the row's and the column's have had their sections.
            pairs = range(len(own.rotary.inv_freq))
            axes = tuple(i % 3 if i // 3 < self.sections[i % 3] else 0 for i in pairs)
            return replace(own, rotary=replace(own.rotary, axes=axes))

        return replace(text.with_attention(with_axes), num_given=1 + len(self.deepstack))

    def record_encoder(self, recorder: Recorder) -> PositionTable:
        width, side = self.width, self.patch_side
        frames = recorder.floats("patch_embed.proj.weight", width, 3, self.num_frames, side, side)
        weight = sum((frames[:, :, at] for at in range(1, self.num_frames)), frames[:, :, 0])
        bias = recorder.floats("patch_embed.proj.bias", width)
        x = self.embed_patches(recorder, convolution_kernel(recorder, weight, bias))
        for index in range(self.num_layers):
            self.layer.record(recorder.within(f"blocks.{index}"), x)
            if index in self.deepstack:
                recorder.stage.hidden_states(x)
        recorder.stage.hidden_states(x)
        table = recorder.floats("pos_embed.weight", self.table_side**2, width)
        return bilinear(table.reshape(self.table_side, -1, width), corners_aligned)

    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        recorder = recorder.within(self.find_scope(recorder.has) or "")
        x = recorder.buffer("joined", self.block**2 * self.width)
        mlp = replace(self.layer.mlp, size=x.width, activation="gelu", module="")
        # Each merger's input among the encoder's results, its name, and the columns of each norm.
        mergers = [(len(self.deepstack), "merger", self.width)]
        mergers += (
            (place, f"deepstack_merger_list.{self.deepstack.index(layer)}", x.width)
            for place, layer in enumerate(sorted(self.deepstack))
        )
        for place, name, norm_size in mergers:
            recorder.stage.place_given(x, place * x.width)
            recorder.within(name).norm(x, x, "norm", norm_size)
            mlp.record(recorder.within(name), out, x, False)
            recorder.stage.hidden_states(out)
        return joined


def qwen3_vl(config: Settings, given: ProcessorSettings) -> Tower:
    deepstack = config.section("vision_config").counts("deepstack_visual_indexes", [8, 16, 24])
    return _tower(config, given, deepstack, [24, 20, 20])


def qwen3_5(config: Settings, given: ProcessorSettings) -> Tower:
    return _tower(config, given, [], [11, 11, 10])


def _tower(
    config: Settings, given: ProcessorSettings, deepstack: list[int], sections: list[int]
) -> Tower:
    vision, own = (
        config.section("vision_config"),
        given.allowing("min_pixels", "max_pixels", "size"),
    )
    require_equal(vision, in_channels=3)
    width, block = vision.count("hidden_size", 1152), vision.count("spatial_merge_size", 2)
    patch_side = vision.count("patch_size", 16, most=MAX_SIDE)
    num_frames = vision.count("temporal_patch_size", 2)
    num_layers = vision.count("depth", 27, most=MAX_LAYERS)
    require_equal(own, patch_size=patch_side, merge_size=block, temporal_patch_size=num_frames)
    size = own.section("size")
    max_pixels = own.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280))
    processor = QwenProcessor(
        **pixel_fields(own, BICUBIC, _CLIP_MEAN, _CLIP_STD),
        row_side=block * patch_side,
        min_pixels=own.count("min_pixels", size.count("shortest_edge", 56 * 56)),
        max_pixels=max_pixels,
    )
    attention = full_attention(vision, width, "num_heads", 16)
    rotary = axial_rotary(vision, attention.head_size, 1e4, (0, 1))
    attention = replace(attention, rotary=rotary, module="attn", qkv=("qkv",), out="proj")
    mlp = Mlp(
        size=vision.count("intermediate_size", 4304),
        activation=vision.activation("hidden_act", "gelu_pytorch_tanh"),
        gated=False,
        bias=True,
        up=("linear_fc1",),
        down="linear_fc2",
    )
    rope = rope_settings(config.section("text_config"))
    if len(sections := rope.counts("mrope_section", sections)) < 3:
        rope.invalid("mrope_section", "three numbers")
    if len({layer for layer in deepstack if 0 <= layer < num_layers}) < len(deepstack):
        vision.invalid("deepstack_visual_indexes", "different layers of the tower")
    return _Qwen(
        processor=processor,
        patch_side=patch_side,
        block=block,
        width=width,
        norm_eps=1e-6,
        layer=PreNormLayer(attention, mlp, ("norm1", "norm2")),
        num_layers=num_layers,
        num_frames=num_frames,
        table_side=side_of_square(vision, "num_position_embeddings", 2304),
        deepstack=tuple(deepstack),
        sections=tuple(sections),
    )

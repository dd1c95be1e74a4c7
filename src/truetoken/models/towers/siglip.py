"""SigLIP's encoder, and its projectors in SmolVLM, Gemma 3 and LFM2-VL."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from truetoken.images.processors import Gemma3Processor, IdeficsProcessor, LfmProcessor
from truetoken.kernels.program import Buffer, Floats, Matrix
from truetoken.models.decoder import Decoder
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder
from truetoken.models.settings import MAX_LAYERS, Settings
from truetoken.models.towers.position_tables import antialiased, bilinear, nearest
from truetoken.models.towers.processor_settings import (
    BILINEAR,
    LANCZOS,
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
    averaged,
    convolution_kernel,
    full_attention,
    joined,
    side_of_square,
)

_MAX_TILES = 256


@dataclass(frozen=True, kw_only=True)
class _Siglip(Tower):
    scopes: ClassVar = ("vision_tower.vision_model", "vision_tower", "vision_model")
    first_tensor: ClassVar = ("embeddings.patch_embedding.weight",)

    layer: PreNormLayer
    num_layers: int
    table_side: int

    def record_encoder(self, recorder: Recorder) -> PositionTable:
        embeddings, side = recorder.within("embeddings"), self.table_side
        x = self.embed_patches(recorder, self._kernel(embeddings))
        for index in range(self.num_layers):
            self.layer.record(recorder.within(f"encoder.layers.{index}"), x)
        recorder.norm(x, x, "post_layernorm")
        recorder.stage.hidden_states(x)
        table = embeddings.floats("position_embedding.weight", side * side, self.width)
        return self._fitted(table.reshape(side, side, self.width))

    def _kernel(self, recorder: Recorder) -> Matrix:
        side = self.patch_side
        weight = recorder.floats("patch_embedding.weight", self.width, 3, side, side)
        return convolution_kernel(
            recorder, weight, recorder.floats("patch_embedding.bias", self.width)
        )

    def _fitted(self, table: Floats) -> PositionTable:
        return nearest(table)


@dataclass(frozen=True, kw_only=True)
class _Idefics(_Siglip):
    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        recorder.stage.place_given(x := recorder.buffer("joined", self.block**2 * self.width))
        recorder.linear(out, x, "connector.modality_projection.proj")
        recorder.stage.hidden_states(out)
        return joined


@dataclass(frozen=True, kw_only=True)
class _Gemma3(_Siglip):
    def adapted(self, text: Decoder) -> Decoder:
        joining = text.with_attention(lambda own: replace(own, joins_given=True))
        return replace(joining, num_given=1, joined_rows=(self.table_side // self.block) ** 2)

    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        recorder = replace(recorder, norm_kind="rms_plus_one").within("multi_modal_projector")
        recorder.stage.place_given(x := recorder.buffer("pooled", self.width))
        recorder.norm(x, x, "mm_soft_emb_norm")
        weight = recorder.read("mm_input_projection_weight", out.width, x.width, transposed=True)
        recorder.stage.matmul(out, x, recorder.program.matrix(weight))
        recorder.stage.hidden_states(out)
        return averaged


@dataclass(frozen=True, kw_only=True)
class _Lfm(_Siglip):
    projector: Mlp
    has_norm: bool

    def record_projector(self, recorder: Recorder, out: Buffer) -> Merge:
        recorder = replace(recorder, norm_eps=1e-5).within("multi_modal_projector")
        recorder.stage.place_given(x := recorder.buffer("joined", self.block**2 * self.width))
        if self.has_norm:
            recorder.norm(x, x, "layer_norm")
        self.projector.record(recorder, out, x, False)
        recorder.stage.hidden_states(out)
        return joined

    def _kernel(self, recorder: Recorder) -> Matrix:
        modules = {"patch_embedding": self.width}
        return recorder.matrix(modules, self.patch_width, bias=True, exact=True)

    def _fitted(self, table: Floats) -> PositionTable:
        return bilinear(table, antialiased)


def idefics3(config: Settings, given: ProcessorSettings) -> Tower:
    vision = config.section("vision_config").with_defaults(
        hidden_size=1152, num_attention_heads=16, patch_size=32
    )
    own = given.allowing("size", "do_image_splitting")
    fields, block = _encoder(vision), config.count("scale_factor", 2)
    tile_side = own.section("max_image_size").count("longest_edge", 364, most=MAX_SIDE)
    grid, rest = divmod(tile_side // fields["patch_side"], block)
    if rest or not grid:
        config.invalid("scale_factor", "a divisor of the patches on a tile's side")
    require_equal(own, image_seq_len=grid * grid)
    size = own.with_defaults(size={"longest_edge": 4 * 364}).section("size")
    processor = IdeficsProcessor(
        **pixel_fields(own, LANCZOS),
        longest_side=size.count("longest_edge", most=MAX_SIDE),
        tile_side=tile_side,
        tile_grid=grid,
        splits=own.flag("do_image_splitting", True),
    )
    table_side = vision.count("image_size", 224) // fields["patch_side"]
    return _Idefics(**fields, processor=processor, block=block, table_side=table_side)


def gemma3(config: Settings, given: ProcessorSettings) -> Tower:
    vision, own = config.section("vision_config"), given.allowing()
    fields, side = _encoder(vision), vision.count("image_size", 224, most=MAX_SIDE)
    table_side = side // fields["patch_side"]
    grid = side_of_square(config, "mm_tokens_per_image", 256)
    if table_side % grid or not table_side:
        config.unsupported("mm_tokens_per_image")
    own.unsupported_if_set("do_pan_and_scan")
    require_equal(own, image_seq_length=grid * grid)
    require_equal(own.section("size"), width=side, height=side)
    processor = Gemma3Processor(**pixel_fields(own, BILINEAR), side=side, grid=grid)
    return _Gemma3(**fields, processor=processor, block=table_side // grid, table_side=table_side)


def lfm2_vl(config: Settings, given: ProcessorSettings) -> Tower:
    own = given.allowing(
        *("min_image_tokens", "max_image_tokens", "do_image_splitting"),
        *("min_tiles", "max_tiles", "use_thumbnail"),
    )
    vision = config.section("vision_config")
    fields, block = _encoder(vision), config.count("downsample_factor", 2)
    if config.values.get("vision_feature_layer", -1) != -1:
        config.unsupported("vision_feature_layer")
    if not own.flag("use_image_special_tokens", True):
        own.unsupported("use_image_special_tokens")
    require_equal(own, downsample_factor=block, encoder_patch_size=fields["patch_side"])
    row_side, splits = block * fields["patch_side"], own.flag("do_image_splitting", True)
    if (tile_side := own.count("tile_size", 512, most=MAX_SIDE)) % row_side:
        own.invalid("tile_size", f"a multiple of {row_side}")
    max_tiles = own.count("max_tiles", 10, most=_MAX_TILES) if splits else 1
    max_rows = own.count("max_image_tokens", 256, most=MAX_SIDE)
    processor = LfmProcessor(
        **pixel_fields(own, BILINEAR),
        patch_side=fields["patch_side"],
        row_side=row_side,
        min_rows=own.count("min_image_tokens", min(64, max_rows), most=max_rows),
        max_rows=max_rows,
        tile_side=tile_side,
        min_tiles=own.count("min_tiles", 2, most=max_tiles) if splits else 1,
        max_tiles=max_tiles,
        tolerance=own.number("max_pixels_tolerance", 2),
        has_thumbnail=own.flag("use_thumbnail", True),
    )
    projector = Mlp(
        size=config.count("projector_hidden_size", 2560),
        activation=config.activation("projector_hidden_act", "gelu"),
        gated=False,
        bias=config.flag("projector_bias", True),
        module="",
        up=("linear_1",),
        down="linear_2",
    )
    return _Lfm(
        **fields,
        processor=processor,
        block=block,
        table_side=side_of_square(vision, "num_patches", 256),
        projector=projector,
        has_norm=config.flag("projector_use_layernorm", True),
    )


def _encoder(config: Settings) -> dict[str, Any]:
    """The fields that come from `vision_config` alike for all three."""
    require_equal(config, num_channels=3)
    width = config.count("hidden_size", 768)
    mlp = Mlp(
        size=config.count("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu_pytorch_tanh"),
        gated=False,
        bias=True,
        up=("fc1",),
        down="fc2",
    )
    attention = replace(full_attention(config, width, "num_attention_heads", 12), out="out_proj")
    return {
        "patch_side": config.count("patch_size", 16, most=MAX_SIDE),
        "width": width,
        "norm_eps": config.number("layer_norm_eps", 1e-6, zero=True),
        "layer": PreNormLayer(attention, mlp, ("layer_norm1", "layer_norm2")),
        "num_layers": config.count("num_hidden_layers", 12, most=MAX_LAYERS),
    }

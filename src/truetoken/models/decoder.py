"""The one decoder that every family shares. A family only describes itself, as a `Decoder`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from truetoken.kernels.program import (
    Activation,
    Buffer,
    HeadNorm,
    Matrix,
    Program,
)
from truetoken.kernels.weights import Floats, Weight
from truetoken.models.rotary import Rotary
from truetoken.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a family keeps its weights: module names, less `.weight`. The defaults are Llama's."""

    prefixes: tuple[str, ...] = ("model.", "")
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table
    final_norm: str = "norm"
    output: tuple[str, ...] = ("lm_head",)  # its spellings
    layers: str = "layers"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    head_norms: tuple[str, str] | None = None  # the queries' and the keys'
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or fused, or not gated
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    transposed: bool = False  # a layer's matrices are [inputs, outputs]
    qkv_by_head: bool = False  # the fused rows go q, k, v of head 0, then of head 1, and so on


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What may differ from one layer to the next."""

    scale: float
    rotary: Rotary | None = None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    layout: Layout
    layers: tuple[Attention, ...]
    vocab_size: int
    context: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    activation: Activation
    norm_eps: float
    tied: bool
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    gated: bool = True
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    parallel: bool = False  # attention and the MLP both read the layer's input
    embedding_scale: float = 1.0
    logit_softcap: float | None = None


def record_decoder(model: Decoder, program: Program, weights: Weights) -> None:
    _Recorder(model, program, weights).record()


class _Recorder:
    def __init__(self, model: Decoder, program: Program, weights: Weights) -> None:
        self.model = model
        self.layout = model.layout
        self.program = program
        self.weights = weights
        self.stage = program.decoder
        self.query_size = model.num_heads * model.head_size
        self.key_size = model.num_kv_heads * model.head_size
        self.residual = program.buffer(model.hidden_size)
        self.normed = program.buffer(model.hidden_size)
        self.qkv = program.buffer(self.query_size + 2 * self.key_size)
        self.attended = program.buffer(self.query_size)
        self.activated = program.buffer(model.mlp_size)
        self.branch = program.buffer(model.hidden_size) if self.layout.mlp_out_norm else None
        self.angles: dict[Rotary, Buffer] = {}

    def record(self) -> None:
        model, layout = self.model, self.layout
        # The largest tensors go first, while little else is in memory beside their mappings.
        embedding, output = self.tables()
        self.stage.embed(self.residual, embedding, scale=model.embedding_scale)
        if layout.positions:
            names = [f"{layout.positions}.weight"]
            positions = self.weights.table(names, model.context, model.hidden_size)
            self.stage.add_positions(self.residual, positions)
        for index in range(len(model.layers)):
            self.layer(index)
        self.norm(self.normed, self.residual, layout.final_norm)
        self.program.output(self.normed, output, softcap=model.logit_softcap)

    def tables(self) -> tuple[Matrix, Matrix]:
        inputs = [f"{self.layout.embedding}.weight"]
        outputs = [f"{name}.weight" for name in self.layout.output]
        if self.model.tied:
            inputs, outputs = inputs + outputs, outputs + inputs
        shape = self.model.vocab_size, self.model.hidden_size
        return self.weights.table(inputs, *shape), self.weights.table(outputs, *shape)

    def layer(self, index: int) -> None:
        model, layout = self.model, self.layout
        at = f"{layout.layers}.{index}."
        self.norm(self.normed, self.residual, at + layout.attention_norm)
        self.attention(index, at)
        if model.parallel:
            self.norm(self.normed, self.residual, at + layout.mlp_norm)
        matrix = self.projection(
            at + layout.attention_out, self.query_size, model.attention_out_bias
        )
        self.add(
            self.attended, matrix, layout.attention_out_norm and at + layout.attention_out_norm
        )
        if not model.parallel:
            self.norm(self.normed, self.residual, at + layout.mlp_norm)
        self.stage.matmul(self.activated, self.normed, self.mlp_in(at), activation=model.activation)
        matrix = self.projection(at + layout.mlp_out, model.mlp_size, model.mlp_bias)
        self.add(self.activated, matrix, layout.mlp_out_norm and at + layout.mlp_out_norm)

    def attention(self, index: int, at: str) -> None:
        model, attention = self.model, self.model.layers[index]
        angles = self.angles_of(attention.rotary) if attention.rotary else None
        head_norm = None
        if names := self.layout.head_norms:
            query, key = (self.norm_weight(at + name, model.head_size) for name in names)
            head_norm = HeadNorm(query, key, model.norm_eps)
        self.stage.matmul(self.qkv, self.normed, self.qkv_matrix(at))
        self.stage.store_heads(
            self.qkv, layer=index, num_heads=model.num_heads, angles=angles, norm=head_norm
        )
        self.stage.attend(
            self.attended,
            self.qkv,
            layer=index,
            num_heads=model.num_heads,
            scale=attention.scale,
            window=attention.window,
        )

    def angles_of(self, rotary: Rotary) -> Buffer:
        if rotary not in self.angles:
            self.angles[rotary] = self.program.buffer(2 * len(rotary.inv_freq))
            inv_freq = np.array(rotary.inv_freq, np.float32)
            self.stage.rotary_angles(self.angles[rotary], inv_freq, scale=rotary.scale)
        return self.angles[rotary]

    def add(self, x: Buffer, matrix: Matrix, norm: str | None) -> None:
        """Adds a branch's output to the residual, through a norm where the family has one."""
        if norm and self.branch is not None:
            self.stage.matmul(self.branch, x, matrix)
            self.norm(self.residual, self.branch, norm, accumulate=True)
        else:
            self.stage.matmul(self.residual, x, matrix, accumulate=True)

    def norm(self, out: Buffer, x: Buffer, name: str, *, accumulate: bool = False) -> None:
        size, center = self.model.hidden_size, self.model.norm == "layer"
        self.stage.norm(
            out,
            x,
            self.norm_weight(name, size),
            eps=self.model.norm_eps,
            bias=self.weights.read(f"{name}.bias", size) if center else None,
            center=center,
            accumulate=accumulate,
        )

    def norm_weight(self, name: str, size: int) -> Floats:
        weight = self.weights.read(f"{name}.weight", size).to_float32()
        return weight + 1 if self.model.norm == "rms_plus_one" else weight

    def qkv_matrix(self, at: str) -> Matrix:
        model, names = self.model, [at + name for name in self.layout.qkv]
        sizes = [self.query_size, self.key_size, self.key_size]
        parts, bias = self.linear(names, sizes, model.hidden_size, model.qkv_bias)
        if self.layout.qkv_by_head:
            heads = parts[0].split(3 * model.num_heads)
            parts = heads[0::3] + heads[1::3] + heads[2::3]
            if bias is not None:
                bias = bias.reshape(model.num_heads, 3, -1).swapaxes(0, 1).ravel()
        return self.program.matrix(*parts, bias=bias)

    def mlp_in(self, at: str) -> Matrix:
        model, names = self.model, [at + name for name in self.layout.mlp_in]
        sizes = [model.mlp_size] * (2 if model.gated else 1)
        parts, bias = self.linear(names, sizes, model.hidden_size, model.mlp_bias)
        if not model.gated:
            return self.program.matrix(*parts, bias=bias)
        gate, up = parts if len(parts) == 2 else parts[0].split(2)
        return self.program.gated_matrix(gate, up, bias=bias)

    def projection(self, name: str, num_inputs: int, has_bias: bool) -> Matrix:
        parts, bias = self.linear([name], [self.model.hidden_size], num_inputs, has_bias)
        return self.program.matrix(*parts, bias=bias)

    def linear(
        self, names: list[str], sizes: list[int], num_inputs: int, has_bias: bool
    ) -> tuple[list[Weight], Floats | None]:
        """The modules' [outputs, inputs] weights and joined bias. One may hold all `sizes`."""
        modules = list(zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True))
        read = self.weights.read
        if self.layout.transposed:
            parts = [read(f"{name}.weight", num_inputs, size).T for name, size in modules]
        else:
            parts = [read(f"{name}.weight", size, num_inputs) for name, size in modules]
        if not has_bias:
            return parts, None
        biases = [read(f"{name}.bias", size).to_float32() for name, size in modules]
        return parts, np.concatenate(biases)

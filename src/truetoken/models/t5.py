"""T5, T5 1.1 and FLAN-T5."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from truetoken.kernels.program import Activation, Matrix, Program, Stage
from truetoken.kernels.weights import Floats, Weight
from truetoken.models.settings import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Settings
from truetoken.models.weights import Weights

# Positions are relative, so the model sets no limit of its own.
MAX_CONTEXT = 16384
DEFAULT_CONTEXT = 2048

_TIED = (
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
)


@dataclass(frozen=True, kw_only=True)
class T5:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    head_size: int
    num_encoder_layers: int
    num_decoder_layers: int
    num_buckets: int
    max_distance: int
    activation: Activation
    gated: bool
    norm_eps: float
    output_scale: float


def read_t5(config: Settings) -> T5:
    hidden_size = config.count("hidden_size", config.count("d_model", 512))
    num_layers = config.count("num_layers", 6, most=MAX_LAYERS)
    head_size = config.count("d_kv", 64, most=MAX_HEAD_SIZE)
    num_buckets = config.count("relative_attention_num_buckets", 32, least=4)
    mlp = config.text("feed_forward_proj", "relu")
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    if not config.has("dense_act_fn") and activation not in ACTIVATIONS:
        config.unsupported("feed_forward_proj")
    # The older spelling: T5 scales its output and ties it, and T5 1.1 does neither.
    scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    return T5(
        vocab_size=config.count("vocab_size", 32128),
        hidden_size=hidden_size,
        mlp_size=config.count("d_ff", 2048),
        num_heads=config.count("num_attention_heads", config.count("num_heads", 8)),
        head_size=config.count("head_dim", head_size, most=MAX_HEAD_SIZE),
        num_encoder_layers=config.count("num_hidden_layers", num_layers, most=MAX_LAYERS),
        num_decoder_layers=config.count("num_decoder_layers", num_layers, most=MAX_LAYERS),
        num_buckets=num_buckets,
        max_distance=config.count(
            "relative_attention_max_distance", 128, least=num_buckets // 2 + 1
        ),
        activation=config.activation("dense_act_fn", activation),
        gated=config.flag("is_gated_act", mlp.startswith("gated-")),
        norm_eps=config.number("layer_norm_epsilon", 1e-6, zero=True),
        output_scale=1 / math.sqrt(hidden_size) if scaled else 1.0,
    )


def relative_buckets(num_buckets: int, max_distance: int, *, bidirectional: bool) -> list[int]:
    """The bucket of each key position less query position, from -reach to reach."""
    per_side = num_buckets // 2 if bidirectional else num_buckets
    num_exact = per_side // 2
    log_range = np.float32(math.log(max_distance / num_exact))

    def bucket(distance: int) -> int:
        if distance < num_exact:
            return distance
        # Some distances lie on an edge, so each step is rounded to float32 as transformers does.
        log = np.float32(math.log(np.float32(distance / num_exact)))
        return min(num_exact + int(log / log_range * (per_side - num_exact)), per_side - 1)

    buckets = [bucket(distance) for distance in range(1, min(max_distance, MAX_CONTEXT) + 1)]
    ahead = [per_side + b for b in buckets] if bidirectional else [0] * len(buckets)
    return [*reversed(buckets), 0, *ahead]


def record_t5(model: T5, program: Program, weights: Weights) -> None:
    def table(name: str) -> Matrix:
        return weights.table([name, *_TIED], model.vocab_size, model.hidden_size)

    source, target, output = map(table, _TIED[1:])
    encoder = _Stack(model, program, weights, "encoder")
    encoder.stage.embed(encoder.residual, source)
    for index in range(model.num_encoder_layers):
        encoder.self_attention(index)
        encoder.mlp(f"encoder.block.{index}.layer.1")
    encoder.norm("encoder.final_layer_norm")
    encoder.store_cross_attention()

    decoder = _Stack(model, program, weights, "decoder")
    decoder.stage.embed(decoder.residual, target)
    for index in range(model.num_decoder_layers):
        decoder.self_attention(index)
        decoder.cross_attention(index)
        decoder.mlp(f"decoder.block.{index}.layer.2")
    decoder.norm("decoder.final_layer_norm")
    program.output(decoder.normed, output, scale=model.output_scale)


class _Stack:
    """The encoder or the decoder. Attention scores are not scaled in either."""

    def __init__(
        self, model: T5, program: Program, weights: Weights, name: Literal["encoder", "decoder"]
    ) -> None:
        self.model = model
        self.program = program
        self.weights = weights
        self.name = name
        self.is_encoder = name == "encoder"
        self.stage: Stage = program.encoder if self.is_encoder else program.decoder
        self.inner_size = model.num_heads * model.head_size
        self.residual = program.buffer(model.hidden_size)
        self.normed = program.buffer(model.hidden_size)
        self.qkv = program.buffer(3 * self.inner_size)
        # Cross-attention's keys and values come from the encoder, its queries from the decoder.
        self.cross = program.buffer(self.inner_size * (2 if self.is_encoder else 1))
        self.attended = program.buffer(self.inner_size)
        self.activated = program.buffer(model.mlp_size)
        self.bias = self.relative_bias()

    def relative_bias(self) -> Floats:
        """[num_heads, 2 * reach + 1]. The first layer's table serves the whole stack."""
        model = self.model
        name = f"{self.name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = self.weights.read(name, model.num_buckets, model.num_heads).to_float32()
        buckets = relative_buckets(
            model.num_buckets, model.max_distance, bidirectional=self.is_encoder
        )
        return table[buckets].T

    def self_attention(self, index: int) -> None:
        at = f"{self.name}.block.{index}.layer.0"
        layer, num_heads = 0 if self.is_encoder else index, self.model.num_heads
        self.norm(f"{at}.layer_norm")
        self.stage.matmul(self.qkv, self.normed, self.heads(f"{at}.SelfAttention", "q", "k", "v"))
        self.stage.store_heads(self.qkv, layer=layer, num_heads=num_heads)
        self.stage.attend(
            self.attended,
            self.qkv,
            layer=layer,
            num_heads=num_heads,
            scale=1.0,
            keys="all" if self.is_encoder else "causal",
            relative_bias=self.bias,
        )
        self.add_attended(f"{at}.SelfAttention")

    def store_cross_attention(self) -> None:
        for index in range(self.model.num_decoder_layers):
            matrix = self.heads(f"decoder.block.{index}.layer.1.EncDecAttention", "k", "v")
            self.stage.matmul(self.cross, self.normed, matrix)
            self.stage.store_heads(self.cross, layer=index, num_heads=0)

    def cross_attention(self, index: int) -> None:
        at, num_heads = f"decoder.block.{index}.layer.1", self.model.num_heads
        self.norm(f"{at}.layer_norm")
        self.stage.matmul(self.cross, self.normed, self.heads(f"{at}.EncDecAttention", "q"))
        self.stage.attend(
            self.attended, self.cross, layer=index, num_heads=num_heads, scale=1.0, keys="source"
        )
        self.add_attended(f"{at}.EncDecAttention")

    def mlp(self, at: str) -> None:
        model = self.model

        def read(name: str, *shape: int) -> Weight:
            return self.weights.read(f"{at}.DenseReluDense.{name}.weight", *shape)

        shape = model.mlp_size, model.hidden_size
        if model.gated:
            matrix = self.program.gated_matrix(read("wi_0", *shape), read("wi_1", *shape))
        else:
            matrix = self.program.matrix(read("wi", *shape))
        self.norm(f"{at}.layer_norm")
        self.stage.matmul(self.activated, self.normed, matrix, activation=model.activation)
        matrix = self.program.matrix(read("wo", *reversed(shape)))
        self.stage.matmul(self.residual, self.activated, matrix, accumulate=True)

    def norm(self, name: str) -> None:
        weight = self.weights.read(f"{name}.weight", self.model.hidden_size)
        self.stage.norm(self.normed, self.residual, weight, eps=self.model.norm_eps)

    def heads(self, module: str, *parts: str) -> Matrix:
        shape = self.inner_size, self.model.hidden_size
        return self.program.matrix(
            *(self.weights.read(f"{module}.{p}.weight", *shape) for p in parts)
        )

    def add_attended(self, module: str) -> None:
        weight = self.weights.read(f"{module}.o.weight", self.model.hidden_size, self.inner_size)
        self.stage.matmul(
            self.residual, self.attended, self.program.matrix(weight), accumulate=True
        )

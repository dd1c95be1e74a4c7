"""T5, T5 1.1 and FLAN-T5: an encoder and a decoder, so it records itself."""

import math
from dataclasses import dataclass

import numpy as np

from truetoken.kernels.program import Buffer, Keys, KvLayer, Matrix, Program, split_columns
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder
from truetoken.models.settings import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Settings
from truetoken.models.weights import Weights

# Positions are relative, so the model sets no limit of its own.
DEFAULT_CONTEXT, MAX_CONTEXT = 2048, 16384

_TIED = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")


@dataclass(frozen=True, kw_only=True)
class T5:
    vocab_size: int
    hidden_size: int
    mlp: Mlp
    num_heads: int
    head_size: int
    num_encoder_layers: int
    num_decoder_layers: int
    num_buckets: int
    max_distance: int
    norm_eps: float
    output_scale: float

    def context_limits(self) -> tuple[int, int]:
        return DEFAULT_CONTEXT, MAX_CONTEXT

    def record(self, program: Program, weights: Weights) -> None:
        source, target, output = (
            weights.table([name, *_TIED], self.vocab_size, self.hidden_size) for name in _TIED[1:]
        )
        cached = [
            program.kv_layer(self.num_heads, self.head_size) for _ in range(self.num_decoder_layers)
        ]
        recorder = Recorder(program, program.encoder, weights, self.norm_eps)
        encoder = _Stack(self, recorder.within("encoder"), source, "all")
        for index in range(self.num_encoder_layers):
            encoder.self_attention(index, cached[0])  # borrowed, until the loop below
            encoder.feed_forward(f"block.{index}.layer.1")
        encoded = encoder.finish()
        pairs = recorder.buffer("kv", 2 * encoder.width)
        for index, layer in enumerate(cached):
            module = recorder.within(f"decoder.block.{index}.layer.1.EncDecAttention")
            matrix = module.matrix(dict.fromkeys("kv", encoder.width), self.hidden_size)
            program.encoder.matmul(pairs, encoded, matrix)
            program.encoder.store_kv(layer, *split_columns(pairs, encoder.width, encoder.width))

        recorder = Recorder(program, program.decoder, weights, self.norm_eps)
        decoder = _Stack(self, recorder.within("decoder"), target, "causal")
        for index, layer in enumerate(cached):
            decoder.self_attention(index, layer)
            decoder.cross_attention(index, layer)
            decoder.feed_forward(f"block.{index}.layer.2")
        program.output(decoder.finish(), output, scale=self.output_scale)


def t5(config: Settings) -> T5:
    hidden_size = config.count("hidden_size", config.count("d_model", 512))
    num_layers = config.count("num_layers", 6, most=MAX_LAYERS)
    head_size = config.count("d_kv", 64, most=MAX_HEAD_SIZE)
    num_buckets = config.count("relative_attention_num_buckets", 32, least=4)
    mlp = config.text("feed_forward_proj", "relu")
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    if not config.has("dense_act_fn") and activation not in ACTIVATIONS:
        config.unsupported("feed_forward_proj")
    gated = config.flag("is_gated_act", mlp.startswith("gated-"))
    # In older files, T5 scales its output and ties it, and T5 1.1 does neither.
    scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    return T5(
        vocab_size=config.count("vocab_size", 32128),
        hidden_size=hidden_size,
        mlp=Mlp(
            size=config.count("d_ff", 2048),
            activation=config.activation("dense_act_fn", activation),
            gated=gated,
            module="DenseReluDense",
            up=("wi_0", "wi_1") if gated else ("wi",),
            down="wo",
        ),
        num_heads=config.count("num_attention_heads", config.count("num_heads", 8)),
        head_size=config.count("head_dim", head_size, most=MAX_HEAD_SIZE),
        num_encoder_layers=config.count("num_hidden_layers", num_layers, most=MAX_LAYERS),
        num_decoder_layers=config.count("num_decoder_layers", num_layers, most=MAX_LAYERS),
        num_buckets=num_buckets,
        max_distance=config.count(
            "relative_attention_max_distance", 128, least=num_buckets // 2 + 1
        ),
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


class _Stack:
    """The encoder or the decoder. Attention scores are not scaled in either."""

    def __init__(self, model: T5, recorder: Recorder, table: Matrix, keys: Keys) -> None:
        self.model, self.recorder, self.stage, self.keys = model, recorder, recorder.stage, keys
        self.width = model.num_heads * model.head_size
        self.residual = recorder.buffer("residual", model.hidden_size)
        self.attended = recorder.buffer("mixed", self.width)
        self.stage.embed(self.residual, table)
        # The first layer's table serves the whole stack.
        name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        buckets = relative_buckets(
            model.num_buckets, model.max_distance, bidirectional=keys == "all"
        )
        self.bias = recorder.floats(name, model.num_buckets, model.num_heads)[buckets].T

    def self_attention(self, index: int, layer: KvLayer) -> None:
        self.stage.hidden_states(self.residual)
        x = self.normed(f"block.{index}.layer.0.layer_norm")
        module = self.recorder.within(f"block.{index}.layer.0.SelfAttention")
        qkv = module.buffer("qkv", 3 * self.width)
        self.stage.matmul(qkv, x, module.matrix(dict.fromkeys("qkv", self.width), x.width))
        queries, keys, values = split_columns(qkv, *[self.width] * 3)
        self.stage.store_kv(layer, keys, values)
        self.stage.attend(self.attended, queries, layer, keys=self.keys, relative_bias=self.bias)
        module.linear(self.residual, self.attended, "o", accumulate=True)

    def cross_attention(self, index: int, layer: KvLayer) -> None:
        module = self.recorder.within(f"block.{index}.layer.1.EncDecAttention")
        queries = module.buffer("queries", self.width)
        module.linear(queries, self.normed(f"block.{index}.layer.1.layer_norm"), "q")
        self.stage.attend(self.attended, queries, layer, keys="source")
        module.linear(self.residual, self.attended, "o", accumulate=True)

    def feed_forward(self, module: str) -> None:
        x = self.normed(f"{module}.layer_norm")
        self.model.mlp.record(self.recorder.within(module), self.residual, x, True)

    def finish(self) -> Buffer:
        self.stage.hidden_states(out := self.normed("final_layer_norm"))
        return out

    def normed(self, name: str) -> Buffer:
        out = self.recorder.buffer("normed", self.residual.width)
        self.recorder.norm(out, self.residual, name)
        return out

"""BERT and its kin: encoders that attend both ways, and norm after each part of a layer."""

from dataclasses import dataclass, replace

import numpy as np

from truetoken.kernels.program import Activation, Buffer, Floats, Program, split_columns
from truetoken.models.families.t5 import relative_buckets
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder
from truetoken.models.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from truetoken.models.weights import Weights

_NUM_BUCKETS, _MAX_DISTANCE = 32, 128  # MPNet's, whatever its config.json says
_WORDS = "embeddings.word_embeddings"


@dataclass(frozen=True, kw_only=True)
class MaskedHead:
    """The module names of a masked language model's head. The defaults are BERT's."""

    dense: str = "cls.predictions.transform.dense"
    norm: str = "cls.predictions.transform.LayerNorm"
    decoder: str = "cls.predictions.decoder"
    tied_bias: str = "cls.predictions.bias"  # stands in for the decoder's, if the file has none
    activation: Activation | None = None  # None: the same as in the layers


@dataclass(frozen=True, kw_only=True)
class EncoderLayout:
    """Module names. The defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    # A classifier's two linear modules, and the activation between them.
    head: tuple[str, str, str] = ("pooler.dense", "Tanh", "classifier")
    masked_head: MaskedHead = MaskedHead()


_ROBERTA = EncoderLayout(
    head=("classifier.dense", "Tanh", "classifier.out_proj"),
    masked_head=MaskedHead(
        dense="lm_head.dense",
        norm="lm_head.layer_norm",
        decoder="lm_head.decoder",
        tied_bias="lm_head.bias",
        activation="gelu",
    ),
)
_MPNET = replace(
    _ROBERTA,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = EncoderLayout(
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
    head=("pre_classifier", "ReLU", "classifier"),
    masked_head=MaskedHead(
        dense="vocab_transform",
        norm="vocab_layer_norm",
        decoder="vocab_projector",
        tied_bias="vocab_projector.bias",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    layout: EncoderLayout
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    mlp_size: int
    activation: Activation
    norm_eps: float
    num_positions: int
    first_position: int = 0  # the rows before it are for padding
    num_token_types: int = 0
    classifies: bool = False
    relative_bias: bool = False
    tied: bool = True  # a masked head may leave out its decoder, and use the word embeddings
    fills_masks: bool = False  # the masked head is recorded too

    @property
    def second_text_offset(self) -> int:
        """What is added to the ids of a pair's second text, to find their rows in the embedding."""
        return self.vocab_size if self.classifies and self.num_token_types > 1 else 0

    def context_limits(self) -> tuple[int, int]:
        context = self.num_positions - self.first_position
        return context, context

    def has_masked_head(self, weights: Weights) -> bool:
        head = self.layout.masked_head
        return (
            weights.has(f"{head.dense}.weight")
            and (weights.has(f"{head.decoder}.bias") or weights.has(head.tied_bias))
            and (self.tied or weights.has(f"{head.decoder}.weight"))
        )

    def record(self, program: Program, weights: Weights) -> None:
        stage, size, layout = program.decoder, self.hidden_size, self.layout
        if size % self.num_heads or (head_size := size // self.num_heads) > MAX_HEAD_SIZE:
            raise ValueError(f"{self.num_heads} heads cannot share a width of {size}")
        recorder = Recorder(program, stage, weights, self.norm_eps)
        x, summed = recorder.buffer("residual", size), recorder.buffer("summed", size)
        qkv, attended = recorder.buffer("qkv", 3 * size), recorder.buffer("mixed", size)
        queries, keys, values = split_columns(qkv, size, size, size)
        # No later step reads the keys and values, so each layer overwrites the last one's.
        cached = program.kv_layer(self.num_heads, head_size)
        mlp = Mlp(
            size=self.mlp_size,
            activation=self.activation,
            gated=False,
            bias=True,
            module="",
            up=(layout.up,),
            down=layout.down,
        )
        bias = None
        if self.relative_bias:
            name = "encoder.relative_attention_bias.weight"
            buckets = relative_buckets(_NUM_BUCKETS, _MAX_DISTANCE, bidirectional=True)
            bias = recorder.floats(name, _NUM_BUCKETS, self.num_heads)[buckets].T

        output_bias = self._output_bias(recorder) if self.fills_masks else None
        self._embed(recorder.within("embeddings"), summed, output_bias)
        _norm(recorder.within("embeddings.LayerNorm"), x, summed)
        for index in range(self.num_layers):
            stage.hidden_states(x)
            layer = recorder.within(f"{layout.layers}.{index}")
            stage.matmul(qkv, x, layer.matrix(dict.fromkeys(layout.qkv, size), size, bias=True))
            stage.store_kv(cached, keys, values)
            stage.attend(
                attended, queries, cached, scale=head_size**-0.5, keys="all", relative_bias=bias
            )
            layer.linear(x, attended, layout.out, bias=True, accumulate=True)
            _norm(layer.within(layout.attention_norm), summed, x)
            mlp.record(layer, summed, summed, True)
            _norm(layer.within(layout.mlp_norm), x, summed)
        stage.hidden_states(x)
        if output_bias is not None:
            self._record_masked_head(recorder, x, summed, output_bias)

    def _output_bias(self, recorder: Recorder) -> Floats:
        head = self.layout.masked_head
        name = recorder.either(f"{head.decoder}.bias", head.tied_bias)
        return recorder.floats(name, self.vocab_size)

    def _record_masked_head(
        self, recorder: Recorder, x: Buffer, scratch: Buffer, bias: Floats
    ) -> None:
        """Records the masked-LM head, overwriting `x`. Its decoder runs only for queried rows."""
        head, size = self.layout.masked_head, self.hidden_size
        dense = recorder.matrix({head.dense: size}, size, bias=True)
        recorder.stage.matmul(scratch, x, dense, activation=head.activation or self.activation)
        _norm(recorder.within(head.norm), x, scratch)
        decoder = recorder.weights.table([head.decoder, _WORDS], self.vocab_size, size, bias=bias)
        recorder.program.output(x, decoder)

    def _embed(self, recorder: Recorder, out: Buffer, output_bias: Floats | None) -> None:
        size, program, weights = self.hidden_size, recorder.program, recorder.weights
        positions = recorder.floats("position_embeddings.weight", self.num_positions, size)
        positions = positions[self.first_position :]
        types = np.zeros((1, size), np.float32)
        if self.num_token_types:
            types = recorder.floats("token_type_embeddings.weight", self.num_token_types, size)
        if self.second_text_offset:  # each token has a row for each of the two types
            floats = weights.read(f"{_WORDS}.weight", self.vocab_size, size).to_float32()
            table = program.matrix(floats + types[0], floats + types[1], exact=True)
        else:
            table = weights.table([_WORDS], self.vocab_size, size, bias=output_bias)
            positions = positions + types[0]
        recorder.stage.embed(out, table)
        recorder.stage.add_positions(out, program.matrix(positions, exact=True))


def _norm(recorder: Recorder, out: Buffer, x: Buffer) -> None:
    """Records a layer norm, whose tensors the oldest checkpoints name as TensorFlow does."""
    weight = recorder.floats(recorder.either("weight", "gamma"), x.width)
    bias = recorder.floats(recorder.either("bias", "beta"), x.width)
    recorder.stage.norm(out, x, weight, bias=bias, eps=recorder.norm_eps, center=True)


def bert(config: Settings) -> Encoder:
    config.unsupported_if_set("is_decoder", "add_cross_attention")
    if config.text("position_embedding_type", "absolute") != "absolute":
        config.unsupported("position_embedding_type")
    return Encoder(
        layout=EncoderLayout(),
        vocab_size=config.count("vocab_size", 30522, most=2**30),
        hidden_size=config.count("hidden_size", 768),
        num_layers=config.count("num_hidden_layers", 12, most=MAX_LAYERS),
        num_heads=config.count("num_attention_heads", 12),
        mlp_size=config.count("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        norm_eps=config.number("layer_norm_eps", 1e-12, zero=True),
        num_positions=config.count("max_position_embeddings", 512, least=3),
        num_token_types=config.count("type_vocab_size", 2),
        classifies="ForSequenceClassification" in str(config.values.get("architectures")),
        tied=config.flag("tie_word_embeddings", True),
    )


def roberta(config: Settings) -> Encoder:
    model = bert(config.with_defaults(vocab_size=50265))
    padding = config.count("pad_token_id", 1, least=0, most=model.num_positions - 2)
    return replace(model, layout=_ROBERTA, first_position=padding + 1)


def mpnet(config: Settings) -> Encoder:
    model = bert(config.with_defaults(vocab_size=30527))
    return replace(model, layout=_MPNET, first_position=2, num_token_types=0, relative_bias=True)


def distilbert(config: Settings) -> Encoder:
    return replace(
        bert(config),
        layout=_DISTILBERT,
        hidden_size=config.count("dim", 768),
        num_layers=config.count("n_layers", 6, most=MAX_LAYERS),
        num_heads=config.count("n_heads", 12),
        mlp_size=config.count("hidden_dim", 3072),
        activation=config.activation("activation", "gelu"),
        norm_eps=1e-12,
        num_token_types=0,
    )


ENCODERS = {
    "bert": bert,
    "camembert": roberta,
    "distilbert": distilbert,
    "mpnet": mpnet,
    "roberta": roberta,
    "xlm-roberta": roberta,
}

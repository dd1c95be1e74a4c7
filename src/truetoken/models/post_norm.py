"""BERT's stack of layers, which norms after each part of a layer."""

from dataclasses import dataclass, replace

import numpy as np

from truetoken.kernels.program import Buffer, Floats, Matrix
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.mlp import Mlp
from truetoken.models.limits import context_limits
from truetoken.models.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class PostNormLayout:
    """Module names. The defaults are BERT's."""

    embedding: str = "embeddings.word_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: tuple[str, ...] = ("intermediate.dense",)
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True, kw_only=True)
class PostNormStack:
    layout: PostNormLayout
    other_layout: PostNormLayout | None = None  # which the family's checkpoints may have instead
    vocab_size: int
    hidden_size: int
    num_layers: int
    attention: Attention  # the layout names its modules, and the MLP's
    mlp: Mlp
    norm_eps: float
    tied: bool
    num_positions: int
    max_positions: int = 0  # with rotary positions, the context may be raised this far
    first_position: int = 0  # the rows before it are for padding
    num_token_types: int = 0
    reads_pairs: bool = False  # a pair's second text has the second token type
    relative_buckets: tuple[int, ...] = ()  # of a relative bias, for each distance
    num_buckets: int = 0

    @property
    def second_text_offset(self) -> int:
        """What is added to the ids of a pair's second text, to find their rows in the embedding."""
        return self.vocab_size if self.reads_pairs and self.num_token_types > 1 else 0

    def context_limits(self) -> tuple[int, int]:
        context, rotary = self.num_positions - self.first_position, self.attention.rotary
        default, most = context_limits(context, [rotary.settings] if rotary else [])
        return default, max(most, self.max_positions)

    def embedding(self, recorder: Recorder, output_bias: Floats | None) -> Matrix:
        """Packs the word embeddings. For pairs, each token has a row for each of the two types."""
        name, shape = self.layout.embedding, (self.vocab_size, self.hidden_size)
        if not self.second_text_offset:
            return recorder.weights.table([name], *shape, bias=output_bias)
        words, types = recorder.floats(f"{name}.weight", *shape), self._token_types(recorder)
        return recorder.program.matrix(words + types[0], words + types[1], exact=True)

    def record_layers(self, recorder: Recorder, embedding: Matrix) -> Buffer:
        """Records everything up to the final hidden states, and returns those."""
        stage, size, layout = recorder.stage, self.hidden_size, self.layout
        if self.other_layout and recorder.has(f"{self.other_layout.embedding_norm}.weight"):
            layout = self.other_layout
        attention = replace(self.attention, module="", qkv=layout.qkv, out=layout.out)
        mlp = replace(self.mlp, module="", up=layout.up, down=layout.down)
        if self.relative_buckets:
            name = "encoder.relative_attention_bias.weight"
            bias = recorder.floats(name, self.num_buckets, attention.num_heads)
            attention = replace(attention, relative_bias=bias[list(self.relative_buckets)].T)

        x, summed = recorder.buffer("residual", size), recorder.buffer("summed", size)
        stage.embed(summed, embedding)
        stage.add_positions(summed, recorder.program.matrix(self._positions(recorder), exact=True))
        recorder.norm(x, summed, layout.embedding_norm)
        for index in range(self.num_layers):
            stage.hidden_states(x)
            layer = recorder.within(f"{layout.layers}.{index}")
            attention.record(layer, x, x, True)
            layer.norm(summed, x, layout.attention_norm)
            mlp.record(layer, summed, summed, True)
            layer.norm(x, summed, layout.mlp_norm)
        stage.hidden_states(x)
        return x

    def _positions(self, recorder: Recorder) -> Floats:
        """What each position adds to its token's row, with the token type if the row lacks it."""
        if self.attention.rotary:
            positions = np.zeros((self.context_limits()[1], self.hidden_size), np.float32)
        else:
            name = "embeddings.position_embeddings.weight"
            positions = recorder.floats(name, self.num_positions, self.hidden_size)
            positions = positions[self.first_position :]
        return positions if self.second_text_offset else positions + self._token_types(recorder)[0]

    def _token_types(self, recorder: Recorder) -> Floats:
        if not self.num_token_types:
            return np.zeros((1, self.hidden_size), np.float32)
        name = "embeddings.token_type_embeddings.weight"
        return recorder.floats(name, self.num_token_types, self.hidden_size)

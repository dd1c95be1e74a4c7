"""Gemma 4's second embedding, which hands each layer a small input of its own."""

import math
from dataclasses import dataclass

from truetoken.kernels.program import Activation, Buffer, Columns, split_columns
from truetoken.models.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class PerLayerInputs:
    size: int
    vocab_size: int
    activation: Activation

    def embed(self, recorder: Recorder, embeddings: Buffer, num_layers: int) -> list[Columns]:
        """Each layer's input: its part of the table, mixed with a projection of `embeddings`."""
        stage, width = recorder.stage, num_layers * self.size
        inputs, rows = recorder.buffer("per layer", width), recorder.buffer("table rows", width)
        table = recorder.weights.table(["embed_tokens_per_layer"], self.vocab_size, width)
        recorder.linear(inputs, embeddings, "per_layer_model_projection")
        stage.scale(inputs, 1 / math.sqrt(embeddings.width))
        recorder.norm(inputs, inputs, "per_layer_projection_norm", self.size)
        stage.embed(rows, table, scale=math.sqrt(self.size))
        stage.add(inputs, rows)
        stage.scale(inputs, math.sqrt(0.5))
        return split_columns(inputs, *[self.size] * num_layers)

    def add(self, recorder: Recorder, residual: Buffer, inputs: Columns) -> None:
        gate, branch = recorder.buffer("mlp", self.size), recorder.buffer("branch", residual.width)
        matrix = recorder.matrix({"per_layer_input_gate": self.size}, residual.width)
        recorder.stage.matmul(gate, residual, matrix, activation=self.activation)
        recorder.stage.multiply(gate, inputs)
        recorder.linear(branch, gate, "per_layer_projection")
        recorder.norm(residual, branch, "post_per_layer_input_norm", accumulate=True)

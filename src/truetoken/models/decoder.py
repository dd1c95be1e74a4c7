"""The one decoder that every family shares. A family only describes itself, as a `Decoder`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from truetoken.kernels.program import Buffer, Program
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.per_layer_inputs import PerLayerInputs
from truetoken.models.limits import context_limits
from truetoken.models.recorder import NormKind, Recorder, Sublayer
from truetoken.models.weights import Weights


class Layer(NamedTuple):
    mixer: Sublayer  # mixes positions
    feed_forward: Sublayer


@dataclass(frozen=True, kw_only=True)
class DecoderLayout:
    """Where a family keeps its weights: module names, less `.weight`. The defaults are Llama's."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table
    final_norm: str = "norm"
    output: tuple[str, ...] = ("lm_head",)  # the names that it may have
    layers: str = "layers"
    # The norms before and after each part of a layer, where there are any.
    mixer_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    feed_forward_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    transposed: bool = False  # a layer's matrices are [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    layers: tuple[Layer, ...]
    vocab_size: int
    context: int
    hidden_size: int
    norm_eps: float
    tied: bool
    layout: DecoderLayout = DecoderLayout()
    norm: NormKind = "rms"
    parallel: bool = False  # both parts of a layer read its input
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each part's output, where no norm follows it
    layer_scalars: bool = False  # each layer ends by multiplying by a learned number
    per_layer_inputs: PerLayerInputs | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    def context_limits(self) -> tuple[int, int]:
        rotaries = [mixer.rotary for mixer, _ in self.layers if isinstance(mixer, Attention)]
        return context_limits(self.context, [rotary.settings for rotary in rotaries if rotary])

    def record(self, program: Program, weights: Weights) -> None:
        layout, stage, size = self.layout, program.decoder, self.hidden_size
        recorder = Recorder(program, stage, weights, self.norm_eps, self.norm)
        residual, normed = recorder.buffer("residual", size), recorder.buffer("normed", size)
        inputs, outputs = [layout.embedding], list(layout.output)
        if self.tied:
            inputs, outputs = inputs + outputs, outputs + inputs
        # The largest tensors go first, while little else is in memory beside their unpacked copies.
        embedding, output = (weights.table(n, self.vocab_size, size) for n in (inputs, outputs))
        stage.embed(residual, embedding, scale=self.embedding_scale)
        if layout.positions:
            stage.add_positions(residual, weights.table([layout.positions], self.context, size))
        layers = replace(recorder, transposed=layout.transposed).within(layout.layers)
        extra = self.per_layer_inputs
        extra_inputs = extra.embed(recorder, residual, len(self.layers)) if extra else []
        for index, layer in enumerate(self.layers):
            stage.hidden_states(residual)
            self._record_layer(within := layers.within(str(index)), layer, residual)
            if extra:
                extra.add(within, residual, extra_inputs[index])
            if self.layer_scalars:
                stage.scale(residual, within.floats("layer_scalar", 1)[0])
        recorder.norm(normed, residual, layout.final_norm)
        stage.hidden_states(normed)
        program.output(normed, output, scale=self.logit_scale, softcap=self.logit_softcap)

    def _record_layer(self, recorder: Recorder, layer: Layer, residual: Buffer) -> None:
        def normed(name: str | None, role: str) -> Buffer:
            if not name:
                return residual
            recorder.norm(out := recorder.buffer(role, residual.width), residual, name)
            return out

        def add(part: Sublayer, x: Buffer, norm: str | None) -> None:
            # The part's last matmul adds to the residual, unless that is also what the part reads.
            if not norm and self.residual_scale == 1 and x is not residual:
                part.record(recorder, residual, x, True)
                return
            part.record(recorder, branch := recorder.buffer("branch", residual.width), x, False)
            if norm:
                recorder.norm(residual, branch, norm, accumulate=True)
            else:
                recorder.stage.add(residual, branch, scale=self.residual_scale)

        mixer_in, mixer_out = self.layout.mixer_norms
        feed_forward_in, feed_forward_out = self.layout.feed_forward_norms
        early = normed(feed_forward_in, "parallel") if self.parallel else None
        add(layer.mixer, normed(mixer_in, "normed"), mixer_out)
        add(layer.feed_forward, early or normed(feed_forward_in, "normed"), feed_forward_out)

"""The one decoder that every family shares. A family only describes itself, as a `Decoder`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from truetoken.kernels.program import Buffer, Matrix, Program
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.per_layer_inputs import PerLayerInputs
from truetoken.models.limits import context_limits
from truetoken.models.recorder import NormKind, Recorder, Sublayer
from truetoken.models.rotary import Rotary
from truetoken.models.weights import Weights


class Layer(NamedTuple):
    mixer: Sublayer  # mixes positions
    feed_forward: Sublayer


@dataclass(frozen=True, kw_only=True)
class DecoderLayout:
    """Where a family keeps its weights: module names, less `.weight`. The defaults are Llama's."""

    embedding: str = "embed_tokens"
    embedding_norm: str | None = None  # which also stands in for the first layer's first norm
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
    has_long_rotary: bool = False  # `longrope`'s long factors hold, at every position
    # A row that is given has so many vectors: its embedding, and then what each first layer gains.
    num_given: int = 0
    joined_rows: int = 0  # the most that are given together, if they see each other

    def context_limits(self) -> tuple[int, int]:
        return context_limits(self.context, [rotary.settings for rotary in self._rotaries()])

    @property
    def long_rotary_from(self) -> int | None:
        """The shortest context that needs `longrope`'s long factors, if the model has any."""
        starts = [rotary.long.first_context for rotary in self._rotaries() if rotary.long]
        return min((start for start in starts if start <= self.context), default=None)

    def for_context(self, max_model_len: int | None) -> "Decoder":
        """The model itself, or with `longrope`'s long factors if such a context needs them."""
        if self.long_rotary_from is None or (max_model_len or 0) < self.long_rotary_from:
            return self

        def lengthened(own: Attention) -> Attention:
            long = own.rotary and own.rotary.long
            return replace(own, rotary=long.rotary) if long else own

        return replace(self.with_attention(lengthened), has_long_rotary=True)

    def with_attention(self, change: Callable[[Attention], Attention]) -> "Decoder":
        layers = (
            Layer(change(mixer) if isinstance(mixer, Attention) else mixer, rest)
            for mixer, rest in self.layers
        )
        return replace(self, layers=tuple(layers))

    def _rotaries(self) -> list[Rotary]:
        return [m.rotary for m, _ in self.layers if isinstance(m, Attention) and m.rotary]

    def record(self, program: Program, weights: Weights) -> None:
        inputs = [self.layout.embedding, *self.layout.output * self.tied]
        # The largest tensors go first, while little else is in memory beside their unpacked copies.
        embedding, output = (
            weights.table(names, self.vocab_size, self.hidden_size)
            for names in (inputs, self.output_modules)
        )
        recorder = Recorder(program, program.decoder, weights, self.norm_eps, self.norm)
        states = self.record_layers(recorder, embedding)
        program.output(states, output, scale=self.logit_scale, softcap=self.logit_softcap)

    @property
    def output_modules(self) -> list[str]:
        """The modules that may hold the output layer's weight, the likeliest first."""
        return [*self.layout.output, *[self.layout.embedding] * self.tied]

    def record_layers(self, recorder: Recorder, embedding: Matrix) -> Buffer:
        """Records everything up to the final hidden states, and returns those."""
        layout, size = self.layout, self.hidden_size
        stage, weights = recorder.stage, recorder.weights
        residual, normed = recorder.buffer("residual", size), recorder.buffer("normed", size)
        stage.embed(residual, embedding, scale=self.embedding_scale)
        if self.num_given:
            stage.place_given(residual)
        if layout.embedding_norm:
            recorder.norm(residual, residual, layout.embedding_norm)
        if layout.positions:
            stage.add_positions(residual, weights.table([layout.positions], self.context, size))
        layers = replace(recorder, transposed=layout.transposed).within(layout.layers)
        extra = self.per_layer_inputs
        extra_inputs = extra.embed(recorder, residual, len(self.layers)) if extra else []
        for index, layer in enumerate(self.layers):
            stage.hidden_states(residual)
            within = layers.within(str(index))
            is_normed = index == 0 and bool(layout.embedding_norm)
            self._record_layer(within, layer, residual, is_normed)
            if index + 1 < self.num_given:
                stage.place_given(residual, (index + 1) * size, accumulate=True)
            if extra:
                extra.add(within, residual, extra_inputs[index])
            if self.layer_scalars:
                stage.scale(residual, within.floats("layer_scalar", 1)[0])
        recorder.norm(normed, residual, layout.final_norm)
        stage.hidden_states(normed)
        return normed

    def _record_layer(
        self, recorder: Recorder, layer: Layer, residual: Buffer, is_normed: bool
    ) -> None:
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
        add(layer.mixer, residual if is_normed else normed(mixer_in, "normed"), mixer_out)
        add(layer.feed_forward, early or normed(feed_forward_in, "normed"), feed_forward_out)

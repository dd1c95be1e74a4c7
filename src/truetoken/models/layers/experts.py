"""A mixture of experts: gated MLPs, of which a router chooses a few for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from truetoken.kernels.program import Activation, Buffer, ExpertRouter, Floats, Matrix
from truetoken.kernels.weights import LazyWeight
from truetoken.models.layers.mlp import Mlp
from truetoken.models.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class Experts:
    num_experts: int
    top_k: int
    size: int
    activation: Activation
    limit: float = 0.0  # of clamped_swiglu
    bias: bool = False  # in the router and in each expert
    sigmoid: bool = False  # the router's scores, in place of a softmax
    normalize: bool = True
    scale: float = 1.0
    shared: Mlp | None = None  # sees every token, behind a sigmoid gate
    module: str = "mlp"
    router: tuple[str, ...] = ("gate",)  # the names that it may have
    choice_bias: str | None = None
    expert_scales: str | None = None
    # A checkpoint has a module for each expert, or two tensors that stack them all.
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked_up: tuple[str, ...] = ("experts.gate_up_proj",)
    stacked_down: tuple[str, ...] = ("experts.down_proj",)
    interleaved: bool = False  # stacked as [inputs, outputs], with gate and up rows alternating
    may_be_transposed: bool = False  # a stack's shape tells, as in transformers

    def record(
        self,
        recorder: Recorder,
        out: Buffer,
        x: Buffer,
        accumulate: bool,
        router_input: Buffer | None = None,
    ) -> None:
        recorder, stage, count = recorder.within(self.module), recorder.stage, self.num_experts
        scores = recorder.buffer("router", count)
        # A rounded score would choose other experts, so the router always runs in float32.
        modules = {recorder.either(*self.router): count}
        matrix = recorder.matrix(modules, x.width, bias=self.bias, exact=True)
        stage.matmul(scores, router_input or x, matrix)
        scales = np.full(count, self.scale, np.float32)
        router = ExpertRouter(
            top_k=self.top_k,
            sigmoid=self.sigmoid,
            normalize=self.normalize,
            bias=recorder.floats(self.choice_bias, count) if self.choice_bias else None,
            scales=recorder.floats(self.expert_scales, count) if self.expert_scales else scales,
        )
        apart = recorder.has(f"experts.0.{self.names[0]}.weight")
        experts = list((self._separate if apart else self._stacked)(recorder, x.width))
        stage.experts(out, x, scores, router, experts, self.activation, self.limit, accumulate)
        if self.shared:
            shared, gate = recorder.buffer("shared", x.width), recorder.buffer("gates", 1)
            self.shared.record(recorder, shared, x, False)
            stage.matmul(gate, x, recorder.matrix({"shared_expert_gate": 1}, x.width, exact=True))
            stage.multiply(shared, gate, activation="sigmoid")
            stage.add(out, shared)

    def _separate(self, recorder: Recorder, width: int) -> Iterator[tuple[Matrix, Matrix]]:
        gate, up, down = self.names
        for index in range(self.num_experts):
            expert, halves = recorder.within(f"experts.{index}"), {gate: self.size, up: self.size}
            yield (
                expert.matrix(halves, width, bias=self.bias, gated=True, named=False),
                expert.matrix({down: width}, self.size, bias=self.bias, named=False),
            )

    def _stacked(self, recorder: Recorder, width: int) -> Iterator[tuple[Matrix, Matrix]]:
        count, size, program = self.num_experts, self.size, recorder.program
        up_name, down_name = recorder.either(*self.stacked_up), recorder.either(*self.stacked_down)

        def stack(name: str, *shape: int) -> LazyWeight:
            is_usual = recorder.weights.has_shape(recorder.scope + name, count, *shape)
            transposed = self.interleaved or (self.may_be_transposed and not is_usual)
            return recorder.read(name, count, *shape, transposed=transposed)

        ups, downs = stack(up_name, 2 * size, width), stack(down_name, width, size)
        gate, up = np.s_[0::2, 1::2] if self.interleaved else np.s_[:size, size:]
        up_biases: Sequence[Floats | None] = [None] * count
        down_biases = up_biases
        if self.bias:
            both = recorder.floats(f"{up_name}_bias", count, 2 * size)
            up_biases = list(np.concatenate([both[:, gate], both[:, up]], axis=1))
            down_biases = list(recorder.floats(f"{down_name}_bias", count, width))
        for index in range(count):
            yield (
                program.gated_matrix(ups[index][gate], ups[index][up], bias=up_biases[index]),
                program.matrix(downs[index], bias=down_biases[index]),
            )

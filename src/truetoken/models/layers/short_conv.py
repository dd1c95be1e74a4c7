"""A gated short convolution, whose state is its last few inputs."""

from dataclasses import dataclass

from truetoken.kernels.program import Buffer, split_columns
from truetoken.models.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    num_taps: int
    bias: bool

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        recorder, stage, size = recorder.within("conv"), recorder.stage, x.width
        projected, mixed = recorder.buffer("qkv", 3 * size), recorder.buffer("mixed", size)
        recorder.linear(projected, x, "in_proj", bias=self.bias)
        input_gate, output_gate, inputs = split_columns(projected, size, size, size)
        stage.multiply(inputs, input_gate)
        taps = recorder.floats("conv.weight", size, 1, self.num_taps)[:, 0]
        bias = recorder.floats("conv.bias", size) if self.bias else None
        stage.convolve(mixed, inputs, taps, bias=bias)
        stage.multiply(mixed, output_gate)
        recorder.linear(out, mixed, "out_proj", bias=self.bias, accumulate=accumulate)

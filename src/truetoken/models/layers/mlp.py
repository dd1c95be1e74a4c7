"""The dense feed-forward part."""

from dataclasses import dataclass

from truetoken.kernels.program import Activation, Buffer
from truetoken.models.recorder import Recorder


@dataclass(frozen=True, kw_only=True)
class Mlp:
    size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    module: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # one name if fused, or not gated
    down: str = "down_proj"

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        recorder, activated = recorder.within(self.module), recorder.buffer("mlp", self.size)
        modules = dict.fromkeys(self.up, self.size * (1 + self.gated) // len(self.up))
        up = recorder.matrix(modules, x.width, bias=self.bias, gated=self.gated)
        recorder.stage.matmul(activated, x, up, activation=self.activation)
        recorder.linear(out, activated, self.down, bias=self.bias, accumulate=accumulate)

"""What every kind of layer is recorded with: named weights, norms and shared buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from truetoken.kernels.program import Buffer, Columns, Floats, KvLayer, Matrix, Program, Stage
from truetoken.kernels.weights import LazyWeight
from truetoken.models.rotary import Rotary
from truetoken.models.weights import Weights

NormKind = Literal["rms", "rms_plus_one", "layer", "layer_without_bias"]


class Sublayer(Protocol):
    """A layer's mixer or its feed-forward part. It declares its state to `recorder.program`."""

    def record(self, recorder: "Recorder", out: Buffer, x: Buffer, accumulate: bool) -> None:
        """out = part(x), or with `accumulate`, out += part(x)."""


@dataclass(frozen=True)
class Recorder:
    """Records one stack of layers. Names are relative to `scope`."""

    program: Program
    stage: Stage
    weights: Weights
    norm_eps: float
    norm_kind: NormKind = "rms"
    transposed: bool = False  # the checkpoint's matrices are [inputs, outputs]
    scope: str = ""
    _buffers: dict[object, Buffer] = field(default_factory=dict)
    _kv_layers: dict[tuple[int, int], KvLayer] = field(default_factory=dict)

    def within(self, module: str) -> "Recorder":
        return replace(self, scope=f"{self.scope}{module}.") if module else self

    def buffer(self, role: str, width: int) -> Buffer:
        """The buffer of this role and width, which all layers share."""
        return self._buffers.setdefault((role, width), self.program.buffer(width))

    def shared_kv_layer(self, num_heads: int, head_size: int) -> KvLayer:
        """Room for keys and values that no later step reads, which each layer overwrites."""
        if (num_heads, head_size) not in self._kv_layers:
            self._kv_layers[num_heads, head_size] = self.program.kv_layer(num_heads, head_size)
        return self._kv_layers[num_heads, head_size]

    def has(self, name: str) -> bool:
        return self.weights.has(self.scope + name)

    def either(self, *names: str) -> str:
        """The first of `names` that the checkpoint has as a tensor or module, or else the first."""
        return next((n for n in names if self.has(n) or self.has(f"{n}.weight")), names[0])

    def read(self, name: str, *shape: int, transposed: bool = False) -> LazyWeight:
        return self.weights.read(self.scope + name, *shape, transposed=transposed)

    def floats(self, name: str, *shape: int) -> Floats:
        return self.read(name, *shape).to_float32()

    def matrix(
        self,
        modules: Mapping[str, int],
        num_inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        order: NDArray[np.intp] | None = None,
        exact: bool = False,
        named: bool = True,
    ) -> Matrix:
        """Packs linear modules, each with so many outputs, as one matrix that knows their names.

        With `gated`, the first half of the rows is the gate. `order` permutes the first module's.
        Adapters can target only a `named` matrix, which must be given to Stage.matmul.
        """
        parts, biases, rows, start = [], [], {}, 0
        for name, size in modules.items():
            part = self.read(f"{name}.weight", size, num_inputs, transposed=self.transposed)
            taken = slice(None) if start or order is None else order
            parts.append(part[taken])
            biases += [self.floats(f"{name}.bias", size)[taken]] if bias else []
            rows[self.scope + name] = start + np.argsort(np.arange(size)[taken])
            start += size
        joined = np.concatenate(biases) if bias else None
        if gated:
            gate, up = (
                parts if len(parts) == 2 else (parts[0][: start // 2], parts[0][start // 2 :])
            )
            matrix = self.program.gated_matrix(gate, up, bias=joined)
        else:
            matrix = self.program.matrix(*parts, bias=joined, exact=exact)
        if named:
            self.program.modules.update({name: (matrix, at) for name, at in rows.items()})
        return matrix

    def linear(
        self, out: Buffer, x: Buffer, name: str, *, bias: bool = False, accumulate: bool = False
    ) -> None:
        matrix = self.matrix({name: out.width}, x.width, bias=bias)
        self.stage.matmul(out, x, matrix, accumulate=accumulate)

    def norm(
        self, out: Columns, x: Columns, name: str, size: int = 0, *, accumulate: bool = False
    ) -> None:
        """Norms each group of `size` columns, or by default the whole row."""
        size, module = size or x.width, self.within(name)
        # The oldest checkpoints name these tensors as TensorFlow does.
        weight, bias = module.floats(module.either("weight", "gamma"), size), None
        if self.norm_kind == "layer":
            bias = module.floats(module.either("bias", "beta"), size)
        self.stage.norm(
            out,
            x,
            weight + 1 if self.norm_kind == "rms_plus_one" else weight,
            eps=self.norm_eps,
            bias=bias,
            center=self.norm_kind.startswith("layer"),
            accumulate=accumulate,
        )

    def angles(self, rotary: Rotary) -> Buffer:
        """The buffer of rotary angles, computed once in a step for all layers that rotate alike."""
        if rotary not in self._buffers:
            out = self._buffers[rotary] = self.program.buffer(2 * len(rotary.inv_freq))
            inv_freq = np.array(rotary.inv_freq, np.float32)
            self.stage.rotary_angles(out, inv_freq, axes=rotary.axes, scale=rotary.scale)
        return self._buffers[rotary]

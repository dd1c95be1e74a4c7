"""Self-attention, which keeps keys and values in blocks."""

from dataclasses import dataclass

import numpy as np

from truetoken.kernels.program import Buffer, split
from truetoken.models.recorder import Recorder
from truetoken.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    module: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if fused
    qkv_by_head: bool = False  # the fused rows go q, k, v of head 0, then of head 1, and so on
    qk_norms: tuple[str, ...] = ()  # of each query head and each key head
    out: str = "o_proj"

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        recorder, stage, size = recorder.within(self.module), recorder.stage, self.head_size
        widths = [self.num_heads * size, *[self.num_kv_heads * size] * 2]
        modules = dict(zip(self.qkv, widths if len(self.qkv) > 1 else [sum(widths)], strict=True))
        order = None
        if self.qkv_by_head:
            order = np.arange(sum(widths)).reshape(-1, 3, size).swapaxes(0, 1).ravel()
        qkv, attended = recorder.buffer("qkv", sum(widths)), recorder.buffer("mixed", widths[0])
        stage.matmul(qkv, x, recorder.matrix(modules, x.width, bias=self.qkv_bias, order=order))
        queries, keys, values = split(qkv, *widths)
        for index, heads in enumerate((queries, keys)):
            if self.qk_norms:
                recorder.norm(heads, heads, self.qk_norms[index], size)
            if self.rotary:
                stage.rotate(heads, recorder.angles(self.rotary), head_size=size)
        cached = recorder.program.kv_layer(self.num_kv_heads, size, window=self.window)
        stage.store_kv(cached, keys, values)
        stage.attend(attended, queries, cached, scale=self.scale)
        recorder.linear(out, attended, self.out, bias=self.out_bias, accumulate=accumulate)

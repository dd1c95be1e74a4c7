"""Self-attention, which keeps keys and values in blocks."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from truetoken.kernels.program import Buffer, Columns, Floats, KvLayer, split_columns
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
    bidirectional: bool = False  # an encoder's: a query sees its whole input
    radius: int | None = None  # or only the keys so many positions away, on either side
    joins_given: bool = False  # these two are Stage.attend's
    given_reach: int = 0
    relative_bias: Floats | None = field(default=None, compare=False)  # see Stage.attend
    qkv_bias: bool = False
    out_bias: bool = False
    module: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if fused
    qkv_by_head: bool = False  # the fused rows go q, k, v of head 0, then of head 1, and so on
    out: str = "o_proj"
    qk_norms: tuple[str, ...] = ()  # of each query head and each key head
    qk_norms_span_heads: bool = False  # one norm covers all the heads
    # "normed": an RMS norm without weights. "normed_keys": the same, of the keys' projection.
    values: Literal["plain", "normed", "normed_keys"] = "plain"
    kv_of: int | None = None  # the earlier layer whose keys and values this one reads
    # A sigmoid gate on the output: projected beside each query head, or one number for each head.
    gate: Literal["in_queries", "per_head"] | None = None
    sinks: bool = False  # each head's softmax has a learned score that belongs to no key
    query_growth: tuple[float, int] | None = None  # see Stage.scale_by_position

    def record(self, recorder: Recorder, out: Buffer, x: Buffer, accumulate: bool) -> None:
        recorder, stage = recorder.within(self.module), recorder.stage
        queries, *projected = self._project(recorder, x)
        gate = projected.pop(0) if self.gate == "in_queries" else None
        self._norm_and_rotate(recorder, queries, 0)
        if self.query_growth:
            stage.scale_by_position(queries, *self.query_growth)
        if self.kv_of is None:
            cached = self._store(recorder, projected[0], projected[-1])
        else:
            cached = recorder.program.kv_layers[self.kv_of]
        attended = recorder.buffer("mixed", queries.width)
        sinks = recorder.floats("sinks", self.num_heads) if self.sinks else None
        stage.attend(
            attended,
            queries,
            cached,
            scale=self.scale,
            keys="all" if self.bidirectional else "causal",
            radius=self.radius,
            joins_given=self.joins_given,
            given_reach=self.given_reach,
            relative_bias=self.relative_bias,
            sinks=sinks,
        )
        if self.gate == "per_head":
            gate = per_head = recorder.buffer("gates", self.num_heads)
            recorder.linear(per_head, x, recorder.either("g_proj", "gate_proj"))
        if gate:
            stage.multiply(attended, gate, activation="sigmoid")
        recorder.linear(out, attended, self.out, bias=self.out_bias, accumulate=accumulate)

    def _project(self, recorder: Recorder, x: Buffer) -> list[Columns]:
        """Queries, gates, keys and values: those that the layer has, from one matmul."""
        size = self.head_size
        queries = [self.num_heads * size] * (2 if self.gate == "in_queries" else 1)
        num_kv = 0 if self.kv_of is not None else 1 if self.values == "normed_keys" else 2
        kv = [self.num_kv_heads * size] * num_kv
        sizes = [sum(queries), *kv] if len(self.qkv) > 1 else [sum(queries + kv)]
        order = None
        if (kinds := 3 if self.qkv_by_head else len(queries)) > 1:
            order = np.arange(sizes[0]).reshape(-1, kinds, size).swapaxes(0, 1).ravel()
        qkv, modules = recorder.buffer("qkv", sum(sizes)), dict(zip(self.qkv, sizes, strict=False))
        matrix = recorder.matrix(modules, x.width, bias=self.qkv_bias, order=order)
        recorder.stage.matmul(qkv, x, matrix)
        return split_columns(qkv, *queries, *kv)

    def _store(self, recorder: Recorder, keys: Columns, values: Columns) -> KvLayer:
        if self.values != "plain":
            projected, values = values, recorder.buffer("values", values.width)
            ones = np.ones(self.head_size, np.float32)
            recorder.stage.norm(values, projected, ones, eps=recorder.norm_eps)
        self._norm_and_rotate(recorder, keys, 1)
        heads = self.num_kv_heads, self.head_size
        if self.bidirectional:
            cached = recorder.shared_kv_layer(*heads)
        else:
            cached = recorder.program.kv_layer(*heads, window=self.window)
        recorder.stage.store_kv(cached, keys, values)
        return cached

    def _norm_and_rotate(self, recorder: Recorder, heads: Columns, which: int) -> None:
        if self.qk_norms:
            size = heads.width if self.qk_norms_span_heads else self.head_size
            recorder.norm(heads, heads, self.qk_norms[which], size)
        if self.rotary:
            recorder.stage.rotate(heads, recorder.angles(self.rotary), head_size=self.head_size)

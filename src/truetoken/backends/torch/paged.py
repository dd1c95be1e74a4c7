"""One forward pass for a whole step, with keys, values and final hidden states kept in blocks."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from truetoken.backends.torch.attention import Group, Visibility, attend, plan_groups
from truetoken.backends.torch.executor import Outcome, positions_of, slots_of
from truetoken.backends.torch.failures import report_step_failure
from truetoken.backends.torch.network import Network
from truetoken.batch import BLOCK_SIZE, Batch, Copy, Span

_IMPLEMENTATION = "truetoken"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_IGNORED_TENSORS = {"position_ids", "cache_position"}


class UnpageableError(Exception):
    """The model's attention does something that ours does not."""


class _Tables:
    """Tensors with a row for each slot. Each takes its shape from the first rows written."""

    def __init__(self) -> None:
        self._num_slots = 0
        self._tables: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    @property
    def slot_bytes(self) -> int:
        return sum(table[0].nbytes for table in self._tables.values())

    def resize(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._tables = {name: self._table_like(old) for name, old in self._tables.items()}

    def write(self, name: str, slots: Tensor, rows: Tensor) -> Tensor:
        if name not in self._tables:
            self._tables[name] = self._table_like(rows)
        return self._tables[name].index_copy_(0, slots, rows)

    def copy(self, copy: Copy) -> None:
        source, target = copy.source * BLOCK_SIZE, copy.target * BLOCK_SIZE
        if source != target:
            for table in self._tables.values():
                table[target : target + copy.num_rows] = table[source : source + copy.num_rows]

    def _table_like(self, rows: Tensor) -> Tensor:
        """An uninitialised table for such rows. On a CPU, its pages take memory only once used."""
        return rows.new_empty((self._num_slots, *rows.shape[1:]))


class _Step:
    """A forward pass in progress. Layers are known by the order in which they call."""

    def __init__(self, spans: Sequence[Span], tables: _Tables, device: torch.device) -> None:
        slots = np.concatenate([slots_of(span.blocks, positions_of(span)) for span in spans])
        self.slots = torch.from_numpy(slots).to(device)
        self.num_calls = 0
        self._spans = spans
        self._tables = tables
        self._groups: dict[Visibility, list[Group]] = {}

    def store(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the next layer's rows, and returns its whole tables."""
        self.num_calls += 1
        keys = self._tables.write(f"keys {self.num_calls}", self.slots, key)
        return keys, self._tables.write(f"values {self.num_calls}", self.slots, value)

    def groups(self, visibility: Visibility) -> list[Group]:
        if visibility not in self._groups:
            self._groups[visibility] = plan_groups(self._spans, visibility, self.slots.device)
        return self._groups[visibility]


# Not every model hands extra arguments down to its attention.
_current_step: ContextVar[_Step] = ContextVar("step")


class PagedExecutor:
    """Takes over the model's attention, until `give_back` is called."""

    paged = True
    description = "packed batches on paged KV"

    def __init__(self, network: Network, *, recovers: bool = True) -> None:
        self._network = network
        self._recovers = recovers
        self._tables = _Tables()
        config = network.model.config
        parts = {"": config, **{name: getattr(config, name, None) for name in config.sub_configs}}
        self._own_attention = {
            name: part._attn_implementation or "eager"
            for name, part in parts.items()
            if part is not None
        }
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, _visibility)
        network.model.set_attn_implementation(_IMPLEMENTATION)

    def give_back(self) -> None:
        self._network.model.set_attn_implementation(self._own_attention)

    def measure_block(self) -> int:
        self.allocate(1)
        self._compute([Span(0, [0], 0, [0])])
        return self._tables.slot_bytes * BLOCK_SIZE

    def allocate(self, num_blocks: int) -> None:
        self._tables.resize(num_blocks * BLOCK_SIZE)

    def run(self, batch: Batch) -> Outcome:
        for copy in batch.copies:
            self._tables.copy(copy)
        if batch.spans:
            self._compute_in_parts(batch.spans, batch.failed)
        slots = self._network.row([query.slot for query in batch.queries])[0]
        return Outcome(self._tables["hidden"].index_select(0, slots), [])

    def forget(self, sequence: int) -> None:
        """Does nothing, since all state is in blocks."""

    def _compute_in_parts(self, spans: Sequence[Span], failed: dict[int, str]) -> None:
        """Runs the spans. A pass that fails is halved, until it fits or one token is to blame."""
        if spans[0].sequence in failed:
            return
        try:
            with self._network.filling_hidden_out(spans):
                self._compute(spans)
            return
        except Exception as error:
            if not self._recovers:
                raise
            if len(spans) == len(spans[0].token_ids) == 1:
                failed[spans[0].sequence] = report_step_failure(error)
                return
        # Outside the handler, whose traceback holds the failed pass's tensors.
        for half in _halves(spans):
            self._compute_in_parts(half, failed)

    def _compute(self, spans: Sequence[Span]) -> None:
        network = self._network
        positions = network.row(np.concatenate([positions_of(span) for span in spans]).tolist())
        step = _Step(spans, self._tables, network.device)
        token = _current_step.set(step)
        try:
            hidden, _ = network.hidden_states(
                [token_id for span in spans for token_id in span.token_ids],
                position_ids=positions,
                # With no mask, transformers would add its own rule for packed rows to the model's.
                attention_mask=torch.ones_like(positions),
                use_cache=False,
            )
        finally:
            _current_step.reset(token)
        if not step.num_calls:
            raise UnpageableError("its attention cannot be replaced")
        self._tables.write("hidden", step.slots, hidden)


def _halves(spans: Sequence[Span]) -> list[Sequence[Span]]:
    if len(spans) > 1:
        return [spans[: len(spans) // 2], spans[len(spans) // 2 :]]
    (span,), middle = spans, len(spans[0].token_ids) // 2
    return [
        [
            span._replace(
                token_ids=span.token_ids[rows],
                start=span.start + rows.start,
                hidden_out=None if span.hidden_out is None else span.hidden_out[:, rows],
            )
        ]
        for rows in (slice(0, middle), slice(middle, None))
    ]


def obstacle_to_paging(network: Network) -> str | None:
    """Why the model cannot be paged, for reasons that a short trial might miss. None if none."""
    config = network.model.config.get_text_config(decoder=True)
    if network.is_encoder_decoder:
        return "it has an encoder"
    if not set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS:
        return "it has layers other than plain attention"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention reads positions from its own cache"
    if network.backbone is None:
        return "its head cannot run alone"
    return None


def _visibility(
    *, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: object
) -> Visibility:
    if use_vmap:
        raise UnpageableError("it adds masks of its own")
    return Visibility(mask_function, local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Our attention, as transformers calls it: [1, heads, rows, size] to [1, rows, heads, size]."""
    step = _current_step.get()
    if not isinstance(attention_mask, Visibility):
        raise UnpageableError("it makes its own masks")
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _IGNORED_TENSORS:
            raise UnpageableError(f"its attention takes {name}")
    if any(part.shape[::2] != (1, len(step.slots)) for part in (query, key, value)):
        raise UnpageableError("its attention does not have one key for each token")
    keys, values = step.store(key[0].transpose(0, 1), value[0].transpose(0, 1))
    output = attend(
        query[0].transpose(0, 1),
        keys,
        values,
        step.groups(attention_mask),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        softcap=softcap,
        sinks=s_aux,
    )
    return output[None], None

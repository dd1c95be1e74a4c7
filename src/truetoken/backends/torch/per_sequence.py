"""A forward pass for each sequence, on a cache of the model's own kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from truetoken.backends.torch.executor import Outcome, positions_of, slots_of
from truetoken.backends.torch.failures import report_step_failure
from truetoken.backends.torch.network import Network
from truetoken.batch import BLOCK_SIZE, Batch, Span

# What `forward` may call its cache. Its output uses the same name.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Feeding(Enum):
    """How a model can be given the tokens that follow its first. The fastest way comes first."""

    CHUNKS = "a cache per sequence"
    SINGLY = "a cache per sequence, fed one token at a time"
    AFRESH = "no cache, so every step computes the whole sequence again"


@dataclass
class _State:
    source: Sequence[int] = ()
    encoded: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    num_cached: int = 0
    cache: object = None


class PerSequenceExecutor:
    """Runs each sequence alone. If it `recovers`, an error in a pass ends only that sequence.

    `prepared` is for models that rely on their caller for an empty cache, positions and a mask.
    """

    paged = False

    def __init__(
        self,
        network: Network,
        feeding: Feeding,
        *,
        prepared: bool,
        recovers: bool = True,
    ) -> None:
        self.description = feeding.value
        self._network = network
        self._feeding = feeding
        self._prepared = prepared
        self._recovers = recovers
        names = (name for name in _CACHE_NAMES if name in network.parameter_names)
        self._cache_name = next(names, _CACHE_NAMES[0])
        self._states: dict[int, _State] = {}

    def measure_block(self) -> int:
        """What a sequence's state grows by. A recurrent state has a fixed size, and no share."""

        def held(num_source: int, num_tokens: int) -> int:
            source = [0] * num_source if self._network.is_encoder_decoder else []
            state = _State(source, tokens=[0] * num_tokens)
            hidden = self._advance(state)
            kept = hidden if self._network.backbone else None
            return _tensor_bytes([state.cache, state.encoded, kept], set())

        growth = held(2, 4)
        if self._network.is_encoder_decoder:
            growth = max(growth, held(4, 2))
        return max(1024, (growth - held(2, 2)) * BLOCK_SIZE // 2)

    def allocate(self, num_blocks: int) -> None:
        self._states.clear()

    def run(self, batch: Batch) -> Outcome:
        for source in batch.sources:
            self._states[source.sequence] = _State(source.token_ids)
        wanted = {query.slot for query in batch.queries}
        found: dict[int, Tensor] = {}
        for span in batch.spans:
            try:
                found |= self._read(span, wanted)
            except Exception as error:
                if not self._recovers:
                    raise
                batch.failed[span.sequence] = report_step_failure(error)
        rows = [found[query.slot] for query in batch.queries if query.slot in found]
        lost = [index for index, query in enumerate(batch.queries) if query.slot not in found]
        return Outcome(torch.stack(rows) if rows else torch.empty(0), lost)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def _read(self, span: Span, wanted: set[int]) -> dict[int, Tensor]:
        """The hidden state for each wanted slot of the span."""
        state = self._states.setdefault(span.sequence, _State())
        state.tokens += span.token_ids
        slots = slots_of(span.blocks, positions_of(span)).tolist()
        rows = {slot: row - len(slots) for row, slot in enumerate(slots) if slot in wanted}
        # Where only the first pass can take many tokens, it waits for as many as it can get.
        if not rows and span.hidden_out is None and self._feeding is not Feeding.CHUNKS:
            return {}
        with self._network.filling_hidden_out([span]):
            hidden = self._advance(state)
        return {slot: hidden[row].clone() for slot, row in rows.items()}

    def _advance(self, state: _State) -> Tensor:
        """Catches up with the tokens. The result ends with the hidden states of the new ones."""
        if state.source and not state.encoded:
            state.encoded = self._network.encode(state.source)
        if self._feeding is Feeding.AFRESH:
            return self._network.hidden_states(state.tokens, use_cache=False, **state.encoded)[0]
        end = len(state.tokens)
        if self._feeding is Feeding.SINGLY and state.num_cached:
            return torch.cat([self._feed(state, at + 1) for at in range(state.num_cached, end)])
        return self._feed(state, end)

    def _feed(self, state: _State, end: int) -> Tensor:
        network, start = self._network, state.num_cached
        inputs = {**state.encoded, self._cache_name: state.cache, "use_cache": True}
        if self._prepared:
            if state.cache is None and not network.is_encoder_decoder:
                config = network.model.config.get_text_config(decoder=True)
                inputs[self._cache_name] = state.cache = DynamicCache(config=config)
            inputs[network.decoder_input("attention_mask")] = network.row([1] * end)
            if (name := network.decoder_input("position_ids")) in network.parameter_names:
                inputs[name] = network.row(range(start, end))
        hidden, output = network.hidden_states(state.tokens[start:end], **inputs)
        state.cache, state.num_cached = dict(output).get(self._cache_name, state.cache), end
        if state.cache is None:
            raise RuntimeError("the model returns no cache")
        return hidden


def _tensor_bytes(value: object, seen: set[int]) -> int:
    """The bytes of all the tensors that `value` holds, however deep."""
    if id(value) in seen or isinstance(value, type | torch.nn.Module | Enum):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = list(
            (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        )
    return sum(_tensor_bytes(part, seen) for part in value)

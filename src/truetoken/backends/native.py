"""Runs a batch on our own kernels, in one call without the GIL."""

from collections.abc import Sequence

from truetoken.backends.prepared.finding import PreparedWeights
from truetoken.backends.vision import NativeVision
from truetoken.backends.weight_memory import check_mapped_fit, check_weights_fit
from truetoken.batch import Batch, CacheStore, LogitsResult, ModelShape, PageAccess, Span, StepCost
from truetoken.checkpoints.adapter import PeftAdapter
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.config import EngineConfig, LoraDtype
from truetoken.errors import DeviceMemoryError
from truetoken.kernels.analysis import row_work, stage_needs
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import Device
from truetoken.models.adapters import lora_updates
from truetoken.models.native import check_supported, record


class NativeBackend:
    name = "native"

    def __init__(self, checkpoint: Checkpoint, device: Device, config: EngineConfig) -> None:
        check_supported(checkpoint)  # before any weights are fetched
        arithmetic, mapped = config.arithmetic, None
        if isinstance(device, CpuDevice):
            mapped = PreparedWeights(checkpoint, device.kernels, arithmetic).open()
        if not mapped:
            check_weights_fit(checkpoint, device, arithmetic)
        model = record(
            checkpoint, device, arithmetic, mapped, config.max_model_len, config.mm_processor_kwargs
        )
        self.is_mapped = mapped is not None
        self.program, self._executor = model.program, model.executor
        self.pages: PageAccess = model.executor
        self.weight_bytes = self.program.weight_bytes
        self._config = checkpoint.config
        self._own_adapter = None
        if isinstance(checkpoint, AdapterCheckpoint):
            self._own_adapter = self.pack_adapter(checkpoint.adapter, "auto")
        # Each further row brings experts of its own to read.
        work, page_bytes = row_work(self.program), self._executor.page_bytes
        experts = work.expert_bytes / work.weight_bytes
        # Every token reads these, whereas mapped experts may stay on the disk until one is chosen.
        self.essential_bytes = self.weight_bytes - work.all_expert_bytes * self.is_mapped
        if self.is_mapped:
            check_mapped_fit(checkpoint, self.essential_bytes)
        self.sight, self.why_no_images, self.vision = model.sight, model.why_no_images, None
        if self.sight:
            self.vision = NativeVision(self.sight, CpuDevice(device.host), arithmetic)
        self.shape = ModelShape(
            vocab_size=model.vocab_size,
            max_context=model.max_context,
            default_context=model.default_context,
            hidden_size=model.hidden_size,
            num_layers=self.program.decoder.num_hidden_states - 1,
            block_bytes=page_bytes[CacheStore.BLOCKS],
            window_block_bytes=page_bytes[CacheStore.WINDOW_BLOCKS],
            state_bytes=page_bytes[CacheStore.STATES],
            window=stage_needs(self.program.decoder).window,
            decoder_start_id=model.decoder_start_id,
            paged=model.encoder is None,
            is_encoder=model.encoder is not None,
            generates=model.generates,
            fills_masks=model.encoder is not None and model.encoder.masked_head is not None,
            pooler=model.pooler,
            vision=self.vision,
            joined_rows=model.joined_rows,
            batch_invariant=True,
            step_cost=StepCost(work.weight_bytes, 4, max(0.06, experts), row=max(0.19, experts)),
        )
        own_rounding = arithmetic == "bfloat16" and device.bf16_dot
        self.fingerprint = f"native-{arithmetic}" + ("-dot" if own_rounding else "")
        if model.has_long_rotary:
            self.fingerprint += "-long"
        if model.pooler:
            self.fingerprint += f"-{model.pooler.identity}"
        self._second_text_offset = model.encoder.second_text_offset if model.encoder else 0

    def pack_adapter(self, adapter: PeftAdapter, dtype: LoraDtype) -> object:
        """Packs an adapter's weights for `Span.adapter`."""
        updates = lora_updates(adapter, self.program, self._config, dtype)
        try:
            return self._executor.pack_adapter(updates)
        except DeviceMemoryError as error:
            adapter.fail(str(error))

    def reserve_step(self, max_rows: int) -> None:
        """Takes the memory for a step of so many rows, so that the cache is sized without it."""
        self._executor.reserve_step(max_rows)

    def free_memory(self) -> int:
        free = self.program.device.free_memory()
        if self.vision and not self.program.device.is_gpu:  # the tower is not loaded yet
            free = max(free - self.vision.weight_bytes, free // 2)
        if not self.is_mapped:
            return free
        # The system counts mapped weights as free. Experts that overflow leave a part to the cache.
        return max(free - self.weight_bytes, (free - self.essential_bytes) // 4)

    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None:
        self._executor.allocate(num_pages, max_rows=max_rows)

    def run(self, batch: Batch) -> list[LogitsResult]:
        if self._own_adapter:
            for spans in (batch.sources, batch.spans):
                spans[:] = [span._replace(adapter=self._own_adapter) for span in spans]
        if self._second_text_offset:
            batch.spans[:] = map(self._with_token_types, batch.spans)
        if self.sight:
            batch.spans[:] = (_with_row_token(s, self.sight.tower.row_token) for s in batch.spans)
        return self._executor.run(batch)

    def discard(self, store: CacheStore, pages: Sequence[int]) -> None:
        self._executor.discard(store, pages)

    def forget(self, sequence: int) -> None:
        """Does nothing, since all state is in the cache's stores."""

    def _with_token_types(self, span: Span) -> Span:
        if (at := span.second_text_at) is None:
            return span
        second = (token_id + self._second_text_offset for token_id in span.token_ids[at:])
        return span._replace(token_ids=[*span.token_ids[:at], *second])


def _with_row_token(span: Span, token_id: int) -> Span:
    if not span.given:
        return span
    ids = list(span.token_ids)
    for start, vectors in span.given:
        first, end = max(start - span.start, 0), min(start + len(vectors) - span.start, len(ids))
        ids[first:end] = [token_id] * (end - first)
    return span._replace(token_ids=ids)

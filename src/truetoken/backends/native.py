"""Runs a batch on our own kernels, in one call without the GIL."""

from truetoken.batch import Batch, LogitsResult, ModelShape
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError
from truetoken.kernels._native import Kernels
from truetoken.kernels.logits import typed_results
from truetoken.kernels.program import Arithmetic
from truetoken.machine import available_memory
from truetoken.models.native import check_supported, record


class NativeBackend:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, arithmetic: Arithmetic) -> None:
        check_supported(checkpoint)  # before any weights are fetched
        # Packing shrinks a weight to a byte at the least.
        needed = checkpoint.weight_bytes // {"float32": 1, "bfloat16": 2, "int8": 4}[arithmetic]
        if needed > (available := available_memory()):
            raise LoadError(
                f"too little memory for {checkpoint.name}: its weights need at least "
                f"{needed >> 20:,} MiB, and {available >> 20:,} MiB are available"
            )
        model = record(checkpoint, kernels, arithmetic)
        self.program = model.program.native
        self.shape = ModelShape(
            vocab_size=model.vocab_size,
            max_context=model.max_context,
            default_context=model.default_context,
            block_bytes=self.program.block_bytes,
            decoder_start_id=model.decoder_start_id,
        )
        own_rounding = arithmetic == "bfloat16" and kernels.bf16_dot
        self.fingerprint = f"native-{arithmetic}" + ("-dot" if own_rounding else "")

    def free_memory(self) -> int:
        return available_memory()

    def allocate(self, *, num_blocks: int, max_rows: int) -> None:
        self.program.allocate(num_blocks)

    def run(self, batch: Batch) -> list[LogitsResult]:
        return typed_results(batch.queries, self.program.run(batch))

    def forget(self, sequence: int) -> None:
        """All state is in blocks."""

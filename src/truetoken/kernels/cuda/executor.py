"""Runs a program's steps on a GPU."""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from truetoken.batch import Batch, CacheStore, LogitsResult, PageBytes, Span
from truetoken.errors import DeviceMemoryError
from truetoken.kernels._native import Kernels
from truetoken.kernels.analysis import batch_limits, stage_needs
from truetoken.kernels.cuda.gpu import Gpu
from truetoken.kernels.cuda.logits import LogitsReader
from truetoken.kernels.cuda.matmul import Matmuls, TilingRule
from truetoken.kernels.cuda.matrices import MatrixPacker
from truetoken.kernels.cuda.pages import OUT_OF_MEMORY, GpuPages, PageLayout
from truetoken.kernels.cuda.planner import Planner, StepLaunches
from truetoken.kernels.cuda.saved_pages import SavedLayout
from truetoken.kernels.cuda.tables import TILE_TOKENS, StepShape, in_row_order, upload_tables
from truetoken.kernels.cuda.workspace import Workspace
from truetoken.kernels.operations import Matrix
from truetoken.kernels.program import LoraUpdate, Program, Stage

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 256
_MOST_RESERVED = 0.9  # of the free memory


class CudaExecutor:
    def __init__(
        self,
        program: Program,
        gpu: Gpu,
        packer: MatrixPacker,
        host: Kernels,
        rule: TilingRule,
        uses_graphs: bool,
    ) -> None:
        self._program, self._gpu, self._packer, self._host = program, gpu, packer, host
        self._workspace, self._uses_graphs = Workspace(gpu), uses_graphs
        self._matmuls, self._layout = Matmuls(self._workspace, rule), PageLayout(program)
        self._needs = {stage: stage_needs(stage) for stage in (program.encoder, program.decoder)}
        self._saved = SavedLayout(program, self._layout)
        self.page_bytes, self.saved_page_bytes = self._layout.page_bytes, self._saved.page_bytes
        self._limits = batch_limits(program, [0] * len(CacheStore))
        self._stores: list[GpuPages] = []
        self._logits: LogitsReader | None = None
        self._unencoded: dict[int, Span] = {}  # sources that failed, by their first block
        # Least recently used first. None marks a shape that has come only once.
        self._graphs: OrderedDict[Hashable, Callable[[], None] | None] = OrderedDict()

    def reserve_step(self, max_rows: int) -> None:
        """Compiles the step's kernels too."""
        for stage in self._needs:
            for num_rows, tile_tokens in ((max_rows, TILE_TOKENS), (1, 1)):
                shape = StepShape(num_rows, num_rows, num_rows, tile_tokens)
                self._gpu.load(launch.kernel for launch in self._plan(stage, shape).launches)
        if (output := self._program.output_layer) and not self._logits:
            offset = self._layout.offsets[output]
            self._logits = LogitsReader(self._matmuls, output, offset, self._host)

    def allocate(self, num_pages: Sequence[int], *, max_rows: int) -> None:
        """Reserves the whole cache, so that no other process can leave it short."""
        self.reserve_step(max_rows)
        sizes = [
            (size, n if size else 0) for size, n in zip(self.page_bytes, num_pages, strict=True)
        ]
        self._stores = [GpuPages(self._gpu, size, count) for size, count in sizes]
        self._limits = batch_limits(self._program, [count for _, count in sizes])
        # The stores share one budget, which each alone could fill.
        wanted = max(size * count for size, count in sizes)
        # On demand, the budget also counts weights, which have their memory already.
        self._gpu.reserve(min(wanted, int(self._gpu.free_memory() * _MOST_RESERVED)))

    def run(self, batch: Batch) -> list[LogitsResult]:
        self._limits.check(batch)
        self._stores[CacheStore.BLOCKS].copy(batch.copies)
        self._stores[CacheStore.WINDOW_BLOCKS].copy(batch.window_copies)
        self._encode(batch)
        spans = [span for span in batch.spans if span.sequence not in batch.failed]
        self._run_spans(self._program.decoder, spans, batch.failed)
        blocks = self._stores[CacheStore.BLOCKS]
        return self._logits.read(batch.queries, blocks) if self._logits else []

    def discard(self, store: CacheStore, pages: Sequence[int]) -> None:
        self._stores[store].discard(pages)

    def read_page(self, store: CacheStore, page: int, out: PageBytes) -> None:
        on_gpu = np.empty(self.page_bytes[store], np.uint8)
        self._gpu.download(on_gpu, int(self._stores[store].addresses([page], 1)[0]))
        self._saved.save(store, on_gpu, out)

    def write_page(self, store: CacheStore, page: int, data: PageBytes) -> None:
        address = int(self._stores[store].addresses([page], 0)[0])
        self._gpu.upload(address, self._saved.restore(store, data))

    def pack_adapter(self, updates: Mapping[Matrix, LoraUpdate]) -> object:
        return self._packer.pack_adapter(updates)

    def _encode(self, batch: Batch) -> None:
        """Runs the sources. The engine caches even one that fails, so its next reader redoes it."""
        for source in batch.sources:
            self._unencoded.pop(source.blocks[0], None)
        self._run_sources(batch.sources, batch.failed)
        for span in batch.spans if self._unencoded else ():
            if span.sequence not in batch.failed and span.source_blocks[0] in self._unencoded:
                source = self._unencoded.pop(span.source_blocks[0])
                self._run_sources([source._replace(sequence=span.sequence)], batch.failed)

    def _run_sources(self, sources: list[Span], failed: dict[int, str]) -> None:
        self._run_spans(self._program.encoder, sources, failed)
        for source in sources:
            if source.sequence in failed:
                self._unencoded[source.blocks[0]] = source._replace(blocks=list(source.blocks))

    def _run_spans(self, stage: Stage, spans: list[Span], failed: dict[int, str]) -> None:
        """Runs the spans together or, if memory is short, in halves. One that fits no way fails."""
        if not spans:
            return
        ordered = in_row_order(spans)
        try:
            shape = upload_tables(self._workspace, ordered, self._stores, self._needs[stage])
            step = self._prepare(stage, shape, ordered)
        except DeviceMemoryError as error:
            if len(spans) > 1:
                self._run_spans(stage, spans[: len(spans) // 2], failed)
                self._run_spans(stage, spans[len(spans) // 2 :], failed)
            else:
                logger.error("A sequence has failed, since %s", error)
                failed[spans[0].sequence] = OUT_OF_MEMORY
        else:
            step()

    def _prepare(self, stage: Stage, shape: StepShape, spans: list[Span]) -> Callable[[], None]:
        """Takes all that a step needs, and returns what runs it, which is a graph if it can be."""
        may_replay = self._uses_graphs and not any(span.hidden_layers for span in spans)
        key = stage, shape.key, self._workspace.version
        if may_replay and (graph := self._graphs.get(key)):
            self._graphs.move_to_end(key)
            return graph
        plan = self._plan(stage, shape)
        self._gpu.load(launch.kernel for launch in plan.launches)
        if may_replay and key[-1] == self._workspace.version:
            # A capture takes longer than the launches, so it waits until a shape comes again.
            with contextlib.suppress(DeviceMemoryError):
                self._graphs[key] = self._gpu.graph(plan.launches) if key in self._graphs else None
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
            if graph := self._graphs.get(key):
                return graph
        return lambda: self._launch(plan, spans)

    def _plan(self, stage: Stage, shape: StepShape) -> StepLaunches:
        output = self._program.output_layer if stage is self._program.decoder else None
        return self._workspace.settled(
            lambda: Planner(self._matmuls, self._layout, shape).plan(stage.operations, output)
        )

    def _launch(self, plan: StepLaunches, spans: list[Span]) -> None:
        """Launches the plan, and stops to copy out the hidden states that the spans ask for."""
        num_done, num_rows = 0, sum(len(span.token_ids) for span in spans)
        for layer in sorted({layer for span in spans for layer in span.hidden_layers}):
            end, (address, stride) = plan.taps[layer]
            self._gpu.launch(plan.launches[num_done:end])
            self._gpu.download(rows := np.empty((num_rows, stride), np.float32), address)
            num_done = end
            for span in spans:
                own, rows = np.split(rows, [len(span.token_ids)])
                if span.hidden_out is not None:
                    wanted = np.equal(span.hidden_layers, layer)
                    span.hidden_out[wanted] = own[:, : span.hidden_out.shape[-1]]
        self._gpu.launch(plan.launches[num_done:])

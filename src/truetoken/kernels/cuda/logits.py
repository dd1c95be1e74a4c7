"""Answers queries about logits. A score is made on the GPU, and a sample by the host's sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import BLOCK_SIZE, LogitsQuery, LogitsResult
from truetoken.kernels._native import Kernels
from truetoken.kernels.cuda.gpu import Launch, launch_of
from truetoken.kernels.cuda.matmul import Matmuls
from truetoken.kernels.cuda.matrices import GpuMatrix
from truetoken.kernels.cuda.pages import OUT_OF_MEMORY, GpuPages
from truetoken.kernels.cuda.planner import along_rows
from truetoken.kernels.cuda.source import Kernel
from truetoken.kernels.cuda.structs import record_type
from truetoken.kernels.cuda.workspace import GpuRows
from truetoken.kernels.logits import read_logits, typed_results
from truetoken.kernels.operations import OutputLayer

if TYPE_CHECKING:
    from truetoken.kernels._native import RawLogitsResult

_ROWS = 128  # of logits exist at a time
# Each token in a score costs a pass over its row, so a longer list is left to the host.
_MOST_ENTRIES = 128
_CHUNK = 512  # kLogitsChunk in csrc/common/numbers.h
_GATHER_HIDDEN, _SOFTCAP, _SCORE = (
    Kernel("logits.cu", name, "LogitsArgs") for name in ("gather_hidden", "softcap", "score")
)


def _is_scored_on_gpu(query: LogitsQuery) -> bool:
    is_short = len(query.listed) + (query.num_top or 0) < _MOST_ENTRIES
    return isinstance(query.token, int) and query.distribution_out is None and is_short


class LogitsReader:
    """All its memory is taken when it is made."""

    def __init__(self, matmuls: Matmuls, output: OutputLayer, offset: int, host: Kernels) -> None:
        """`offset` is that of the hidden states in a block."""
        self._matmuls, self._workspace = matmuls, matmuls.workspace
        self._gpu = self._workspace.gpu
        self._output, self._offset, self._host = output, offset, host
        self._vocab_size = size = output.matrix.outputs
        self._host_logits = self._gpu.host_floats(_ROWS * size).reshape(_ROWS, size)
        self._logits = self._workspace.reserve("logits", 4 * _ROWS * size)
        self._queries, self._entries = (
            self._workspace.reserve(name, count * record_type(name).itemsize)
            for name, count in (("ScoreQuery", _ROWS), ("ScoreEntry", _ROWS * _MOST_ENTRIES))
        )
        self._gpu.load(launch.kernel for launch in self._launches(_ROWS, scores=True))

    def read(self, queries: Sequence[LogitsQuery], blocks: GpuPages) -> list[LogitsResult]:
        results = [LogitsResult(0, None, OUT_OF_MEMORY)] * len(queries)
        table = np.zeros(len(queries), record_type("ScoreQuery"))
        kinds: dict[bool, list[int]] = {False: [], True: []}
        for index, query in enumerate(queries):
            block, row = divmod(query.slot, BLOCK_SIZE)
            if page := blocks.address(block):
                table["hidden"][index] = page + 4 * (self._offset + row * self._output.hidden.width)
                kinds[_is_scored_on_gpu(query)].append(index)
        for scores, indices in kinds.items():
            answer = self._score if scores else self._read_on_host
            for first in range(0, len(indices), _ROWS):
                chunk = indices[first : first + _ROWS]
                answers = answer([queries[index] for index in chunk], table[chunk])
                for index, result in zip(chunk, answers, strict=True):
                    results[index] = result
        return results

    def _launches(self, count: int, *, scores: bool) -> list[Launch]:
        output, size, width = self._output, self._vocab_size, self._output.hidden.width
        hidden, logits = self._workspace.rows("final", count, width), GpuRows(self._logits, size)
        fields = {
            "hidden": hidden,
            "logits": logits,
            "queries": self._queries,
            "entries": self._entries,
            "chunk_sums": self._workspace.reserve("chunk sums", 4 * count * -(-size // _CHUNK)),
            "hidden_size": width,
            "vocab_size": size,
            "softcap": output.softcap,
        }
        return [
            along_rows(_GATHER_HIDDEN, count, width, **fields),
            *self._matmuls.launches(logits, hidden, count, (cast(GpuMatrix, output.matrix),)),
            *([along_rows(_SOFTCAP, count, size, **fields)] if output.softcap else []),
            *([launch_of(_SCORE, count, **fields)] if scores else []),
        ]

    def _read_on_host(self, queries: list[LogitsQuery], table: NDArray[Any]) -> list[LogitsResult]:
        """`table` has a ScoreQuery for each query, which says only where its hidden state is."""
        self._gpu.upload(self._queries, table)
        self._gpu.launch(self._launches(len(queries), scores=False))
        self._gpu.download(logits := self._host_logits[: len(queries)], self._logits)
        return read_logits(self._host, logits, queries)

    def _score(self, queries: list[LogitsQuery], table: NDArray[Any]) -> list[LogitsResult]:
        ranges = []
        ids: list[object] = []
        for query in queries:
            given, num_top = [query.token, *query.listed], min(query.num_top or 0, self._vocab_size)
            ranges.append((len(ids), len(given), num_top))
            ids += given + [0] * num_top
        table["first_entry"], table["num_given"], table["num_top"] = zip(*ranges, strict=True)
        table["temperature"] = [query.temperature for query in queries]
        table["wants_entropy"] = [query.entropy for query in queries]
        entries = np.zeros(len(ids), record_type("ScoreEntry"))
        entries["id"] = ids
        self._gpu.upload(self._queries, table)
        self._gpu.upload(self._entries, entries)
        self._gpu.launch(self._launches(len(queries), scores=True))
        self._gpu.download(table, self._queries)
        self._gpu.download(entries, self._entries)
        if not table["is_finite"].all():  # the sampler says what is wrong
            return self._read_on_host(queries, table)

        ranked = entries[["id", "logprob", "rank"]].tolist()
        raw: list[RawLogitsResult] = []
        for (first, num_given, num_top), entropy in zip(
            ranges, table["entropy"].tolist(), strict=True
        ):
            (token_id, logprob, rank), *listed = ranked[first : first + num_given]
            top = ranked[first + num_given : first + num_given + num_top]
            raw.append((token_id, logprob, rank, top, listed, entropy, None))
        return typed_results(queries, raw)

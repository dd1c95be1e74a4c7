"""A step's spans as tables on the GPU, so that its launches depend only on its shape."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import BLOCK_SIZE, CacheStore, Span, blocks_for
from truetoken.kernels.analysis import StageNeeds
from truetoken.kernels.cuda.matrices import GpuAdapter
from truetoken.kernels.cuda.pages import GpuPages
from truetoken.kernels.cuda.structs import record_type
from truetoken.kernels.cuda.workspace import Workspace

TILE_TOKENS = 16
_SEGMENT = 256  # keys, as in csrc/common/heads.h
_MOST_SPLIT_TOKENS = 256  # a longer span has tiles enough
SPARE_STATES = 4096  # running softmaxes, beyond one for each row
_LEAST_TABLE_BYTES = 1 << 20


class AdaptedRows(NamedTuple):
    adapter: GpuAdapter
    first_row: int
    num_rows: int


class StepShape(NamedTuple):
    """All that a step's launches depend on, besides the workspace."""

    num_rows: int
    num_spans: int
    num_tiles: int
    tile_tokens: int  # in the longest tile
    adapted: tuple[AdaptedRows, ...] = ()

    @property
    def key(self) -> Hashable:
        """The shape, without the references that would keep its adapters in memory."""
        return self[:-1], tuple((rows.adapter.serial, *rows[1:]) for rows in self.adapted)


class TableAddresses(NamedTuple):
    rows: int
    spans: int
    tiles: int
    end: int


def table_addresses(workspace: Workspace, shape: StepShape, more_bytes: int = 0) -> TableAddresses:
    counts = {"RowInfo": shape.num_rows, "SpanInfo": shape.num_spans, "TokenTile": shape.num_tiles}
    sizes = [count * record_type(name).itemsize for name, count in counts.items()]
    # A power of two, since graphs are captured anew whenever this grows.
    room = max(_LEAST_TABLE_BYTES, 1 << (sum(sizes) + more_bytes).bit_length())
    return TableAddresses(*itertools.accumulate(sizes, initial=workspace.reserve("tables", room)))


def in_row_order(spans: Sequence[Span]) -> list[Span]:
    """Those of one adapter become neighbours."""
    return sorted(spans, key=lambda span: getattr(span.adapter, "serial", 0))


def upload_tables(
    workspace: Workspace, spans: Sequence[Span], stores: Sequence[GpuPages], needs: StageNeeds
) -> StepShape:
    """Gives the spans' new pages their memory, and uploads the tables. Raises DeviceMemoryError."""
    lengths = [len(span.token_ids) for span in spans]
    first_rows = [0, *itertools.accumulate(lengths)]
    parts = _count_parts(spans)
    tiles = [
        (first_row + at, min(TILE_TOKENS, length - at), segment)
        for first_row, length, count in zip(first_rows, lengths, parts, strict=False)
        for at in range(0, length, TILE_TOKENS)
        for segment in range(count)
    ]
    # Powers of two keep the shapes few.
    tiles += [(0, 0, 0)] * (_power_of_two(len(tiles)) - len(tiles))
    longest = min(TILE_TOKENS, _power_of_two(max(lengths)))
    adapted = _adapted_rows(spans, first_rows)
    shape = StepShape(first_rows[-1], len(spans), len(tiles), longest, adapted)
    lists = [_page_lists(span, stores, needs) for span in spans]
    words = np.concatenate([items for of_span in lists for _, items in of_span.lists])
    at = table_addresses(workspace, shape, words.nbytes)

    infos, address = [], at.end
    for span, first_row, length, of_span in zip(spans, first_rows, lengths, lists, strict=False):
        pointers = []
        for first_index, items in of_span.lists:
            pointers.append(address - 8 * first_index)
            address += items.nbytes
        *blocks, saves = pointers
        sizes = first_row, length, span.start, span.source_len
        infos.append((*sizes, *blocks, of_span.state, saves, len(of_span.lists[-1][1]) // 2))
    span_table = np.array(infos, record_type("SpanInfo"))
    rows = np.zeros(shape.num_rows, record_type("RowInfo"))
    rows["span"] = np.repeat(at.spans + span_table.itemsize * np.arange(len(spans)), lengths)
    rows["token"] = [token for span in spans for token in span.token_ids]
    shifts = span_table["start"] - span_table["first_row"]
    rows["position"] = np.arange(shape.num_rows) + np.repeat(shifts, lengths)
    _describe_given(workspace, rows, spans, first_rows)
    row_parts = np.repeat(parts, lengths)
    rows["first_state"], rows["is_split"] = row_parts.cumsum() - row_parts, row_parts > 1
    tables = rows, span_table, np.array(tiles, record_type("TokenTile")), words
    workspace.gpu.upload(at.rows, np.concatenate([table.view(np.uint8) for table in tables]))
    return shape


def _describe_given(
    workspace: Workspace, rows: NDArray[Any], spans: Sequence[Span], first_rows: list[int]
) -> None:
    """Uploads the rows that are given as vectors, and fills in those and the rotary positions."""
    rotary = np.repeat(rows["position"][:, None], 3, axis=1)
    found = []  # a run's part of `rows`, with the vectors of that part
    for span, first, end in zip(spans, first_rows, first_rows[1:], strict=False):
        if span.rotary_positions is not None:
            rotary[first:end] = span.rotary_positions
        for start, vectors in span.given:
            own = rows[first:end][max(0, start - span.start) :]
            own = own[: max(0, start + len(vectors) - max(start, span.start))]
            own["given_start"], own["given_end"] = start, start + len(vectors)
            found.append((own, vectors[own["position"] - start]))
    rows["rotary_0"], rows["rotary_1"], rows["rotary_2"] = rotary.T
    if found:
        joined = np.concatenate([vectors for _, vectors in found])
        address = workspace.reserve("given", _power_of_two(joined.nbytes))
        workspace.gpu.upload(address, joined)
        for own, vectors in found:
            own["given"] = address + vectors.strides[0] * np.arange(len(own))
            address += vectors.nbytes


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _count_parts(spans: Sequence[Span]) -> list[int]:
    """For each span, its number of segments if each gets blocks of its own, and otherwise 1.

    A block that took all of a long sequence's segments in turn would keep the GPU waiting. While
    there are spare states, spans are split: decoding ones first, and the longest among them.
    """
    lengths = [len(span.token_ids) for span in spans]
    counts = [
        -(-max(span.start + length, span.source_len) // _SEGMENT)
        for span, length in zip(spans, lengths, strict=True)
    ]
    spare = SPARE_STATES
    for i in sorted(range(len(spans)), key=lambda i: (lengths[i] > TILE_TOKENS, -counts[i])):
        if lengths[i] <= _MOST_SPLIT_TOKENS and (needed := lengths[i] * (counts[i] - 1)) <= spare:
            spare -= needed
        else:
            counts[i] = 1
    return counts


def _adapted_rows(spans: Sequence[Span], first_rows: list[int]) -> tuple[AdaptedRows, ...]:
    adapted, end = [], 0
    for adapter, group in itertools.groupby(spans, key=lambda span: span.adapter):
        first, end = end, end + len(list(group))
        if adapter is not None:
            count = first_rows[end] - first_rows[first]
            adapted.append(AdaptedRows(cast(GpuAdapter, adapter), first_rows[first], count))
    return tuple(adapted)


class _PageLists(NamedTuple):
    state: int
    # The blocks, window blocks, source blocks and saves, each with the index of its first item.
    lists: list[tuple[int, NDArray[np.int64]]]


_NONE: tuple[int, NDArray[np.int64]] = (0, np.empty(0, np.int64))


def _page_lists(span: Span, stores: Sequence[GpuPages], needs: StageNeeds) -> _PageLists:
    def blocks(store: CacheStore, ids: Sequence[int], seen: int, written: int, end: int) -> Any:
        """Those of positions `seen` to `end`, of which the ones from `written` on are new."""
        first, num_read, count = seen // BLOCK_SIZE, blocks_for(written), blocks_for(end)
        return first, stores[store].addresses(ids[first:count], num_read - first)

    start, end, source_len = span.start, span.start + len(span.token_ids), span.source_len
    state, windows, sources, saves = 0, _NONE, _NONE, _NONE
    if needs.window:
        seen = max(0, start + 1 - needs.window)
        windows = blocks(CacheStore.WINDOW_BLOCKS, span.window_blocks, seen, start, end)
    if needs.reads_source:
        sources = blocks(CacheStore.BLOCKS, span.source_blocks, 0, source_len, source_len)
    if needs.recurrent:
        read = [] if span.state is None else [span.state]
        pages = stores[CacheStore.STATES].addresses(read + [p for _, p in span.saves], len(read))
        state = int(pages[0]) if read else 0
        pairs = zip((count for count, _ in span.saves), pages[len(read) :], strict=True)
        saves = 0, np.array(list(pairs), np.int64).ravel()
    own = blocks(CacheStore.BLOCKS, span.blocks, 0, start, end)
    return _PageLists(state, [own, windows, sources, saves])

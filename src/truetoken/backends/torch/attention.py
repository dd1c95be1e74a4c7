"""Attention for a packed batch: the rows of many sequences, each reading its own blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetoken.backends.torch.executor import slots_of
from truetoken.batch import Span


class _Limits(NamedTuple):
    """The bounds on the memory of one attention call."""

    scores: int  # for each head
    keys: int  # gathered in one call
    height: int  # the queries in a tile


# A CPU does best with what fits its caches, and a GPU with few calls.
_CPU_LIMITS, _GPU_LIMITS = _Limits(1 << 20, 1 << 14, 512), _Limits(1 << 23, 1 << 17, 2048)


@dataclass(frozen=True)
class Visibility:
    """A layer's mask as the model's own rule, which holds at any position."""

    rule: Callable[[int, int, Tensor, Tensor], Tensor]  # batch, head, query and key position
    reach: int | None  # no query sees a key this far back


class _Tile(NamedTuple):
    """Consecutive queries of one sequence."""

    num_rows: int
    end: int  # the position after the last
    first_row: int
    blocks: Sequence[int]


class Group(NamedTuple):
    """Tiles of one height that are attended in one call, padded to the same number of keys."""

    rows: Tensor  # [tiles, queries]
    key_slots: Tensor  # [tiles, keys]
    mask: Tensor  # [tiles, 1, queries, keys]; True where the key is seen


def plan_groups(spans: Sequence[Span], visibility: Visibility, device: torch.device) -> list[Group]:
    limits = _CPU_LIMITS if device.type == "cpu" else _GPU_LIMITS
    members: list[list[_Tile]] = []
    for tile in sorted(_tiles(spans, limits), key=lambda tile: (tile.num_rows, tile.end)):
        if members and _may_join(members[-1], tile, limits):
            members[-1].append(tile)
        else:
            members.append([tile])
    return [_group(tiles, visibility, device) for tiles in members]


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    groups: Sequence[Group],
    *,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Computes attention. `query` and the result are [rows, heads, size].

    `keys` and `values` are [slots, kv heads, size].
    """
    output = query.new_empty((*query.shape[:2], values.shape[-1]))
    for group in groups:
        q = _gather(query, group.rows)
        k, v = _gather(keys, group.key_slots), _gather(values, group.key_slots)
        if softcap is None and sinks is None:
            attended = _fused(q, k, v, group.mask, scale)
        else:
            attended = _stepwise(q, k, v, group.mask, scale, softcap, sinks)
        output.index_copy_(0, group.rows.flatten(), attended.transpose(1, 2).flatten(0, 1))
    return output


def _tiles(spans: Sequence[Span], limits: _Limits) -> Iterator[_Tile]:
    row = 0
    for span in spans:
        length = len(span.token_ids)
        height = min(limits.height, max(16, limits.scores // (span.start + length)))
        for first in range(0, length, height):
            end = min(length, first + height)
            yield _Tile(end - first, span.start + end, row + first, span.blocks)
        row += length


def _may_join(tiles: list[_Tile], tile: _Tile, limits: _Limits) -> bool:
    num_keys = (len(tiles) + 1) * tile.end
    return (
        tile.num_rows == tiles[0].num_rows
        and tile.end <= tiles[0].end * 3 // 2 + 32  # little of the work is padding
        and num_keys <= min(limits.keys, limits.scores // tile.num_rows)
    )


def _group(tiles: list[_Tile], visibility: Visibility, device: torch.device) -> Group:
    offsets = np.arange(tiles[0].num_rows)
    rows = np.stack([tile.first_row + offsets for tile in tiles])
    queries = np.stack([tile.end - tile.num_rows + offsets for tile in tiles])
    first_key = max(0, int(queries.min()) - visibility.reach) if visibility.reach else 0
    keys = np.arange(first_key, tiles[-1].end, dtype=np.int64)
    # Padding repeats the tile's own last key: a slot that was never written may hold NaN, which
    # no mask removes.
    slots = np.stack([slots_of(tile.blocks, np.minimum(keys, tile.end - 1)) for tile in tiles])

    query_at = torch.from_numpy(queries).to(device)[:, None, :, None]
    key_at = torch.from_numpy(keys).to(device)[None, None, None, :]
    mask = (key_at <= query_at) & visibility.rule(0, 0, query_at, key_at)
    return Group(torch.from_numpy(rows).to(device), torch.from_numpy(slots).to(device), mask)


def _gather(table: Tensor, index: Tensor) -> Tensor:
    """Gathers keys or values as [tiles, heads, positions, size]."""
    picked = table.index_select(0, index.flatten())
    return picked.view(*index.shape, *table.shape[1:]).transpose(1, 2)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    num_tiles, num_heads, num_queries, size = q.shape
    if num_queries == 1:
        # The heads that share keys pose as queries of one head, so that no key is copied.
        q = q.reshape(num_tiles, k.shape[1], -1, size)
    elif (sharing := num_heads // k.shape[1]) > 1:
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return attended.reshape(num_tiles, num_heads, num_queries, -1)


def _stepwise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    by_head, by_kv_head = q.shape[:3], (*k.shape[:2], -1)
    scores = (q.reshape(*by_kv_head, q.shape[-1]) @ k.mT).reshape(*by_head, -1).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:  # a sink is one more key for each head, whose value is zero
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*by_head, 1)], -1)
    num_keys = k.shape[2]
    weights = scores.softmax(-1)[..., :num_keys].to(v.dtype)
    return (weights.reshape(*by_kv_head, num_keys) @ v).reshape(*by_head, -1)

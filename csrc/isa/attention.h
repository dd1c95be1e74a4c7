// Paged attention. Each segment of keys gets a softmax of its own, and segments are merged in
// order. A query therefore meets the same arithmetic alone or among many, on one thread or several.
#pragma once

#include "functions.h"

namespace tt {
namespace {

constexpr int kScoreStride = kSegment + kPanel + 16;  // a tile may reach past the last block
constexpr int kBlocksPerTile = kPanel / kBlock;
constexpr int kValueColumns = 64;  // weighted values are merged this many at a time

// One head's blocks within a segment. Keys are counted from the segment's start.
struct SegmentBlocks {
  const float* heads[kSegment / kBlock + kBlocksPerTile];  // the last one repeats
  int first_key, end_key;                                  // those that any query of the tile sees
};

// With `Cold`, the blocks come from memory: fetch the next keys and these values on the way.
template <int Rows, bool Cold>
[[gnu::noinline]] void score_keys(const SegmentBlocks& blocks, const float* queries, int head_size,
                                  float* scores) {
  for (int b = blocks.first_key / kBlock; b * kBlock < blocks.end_key; b += kBlocksPerTile) {
    Floats sums[Rows][kVectors] = {};
    const float *heads[kBlocksPerTile], *next[kBlocksPerTile];
    TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
      heads[i] = blocks.heads[b + i];
      next[i] = blocks.heads[least(b + i + kBlocksPerTile, kSegment / kBlock)];
    }
    RowCursor<Rows> rows(queries, head_size);
    for (int d = 0; d < head_size; d++, rows.advance()) {
      Floats keys[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        keys[v] = load(heads[v / kParts] + d * kBlock + v % kParts * kLanes);
      }
      if constexpr (Cold) {
        TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
          prefetch(next[i] + d * kBlock);
          prefetch(heads[i] + (head_size + d) * kBlock);
        }
      }
      add_products(sums, keys, rows);
    }
    store_tile(scores + b * kBlock, kScoreStride, sums);
  }
}

// A key that a query does not see has weight 0, which changes no sum.
template <int Rows>
[[gnu::noinline]] void weigh_values(const SegmentBlocks& blocks, const AttentionJob& job,
                                    int column, const float* weights, float* out) {
  int offsets[kBlocksPerTile];
  TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
    offsets[i] = (job.head_size + least(column + i * 16, job.padded_size - 16)) * kBlock;
  }
  Floats sums[Rows][kVectors] = {};
  RowCursor<Rows> rows(weights + blocks.first_key, kScoreStride);
  for (int key = blocks.first_key; key < blocks.end_key;) {
    const float* row = blocks.heads[key / kBlock] + key % kBlock * 16;
    const int end = least(blocks.end_key, (key / kBlock + 1) * kBlock);
    for (; rows.first < weights + end; rows.advance(), row += 16) {
      Floats values[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        values[v] = load(row + offsets[v / kParts] + v % kParts * kLanes);
      }
      add_products(sums, values, rows);
    }
    key = end;
  }
  store_tile(out, kValueColumns, sums);
}

// The factors that put a running softmax and the next segment's on one scale.
struct Rescale {
  Floats kept, added;
};

TT_INLINE Rescale merge_totals(float* tail, float peak, float sum) {
  const bool rises = !(peak <= tail[0]);
  const Floats shrink = exponential(splat(rises ? tail[0] - peak : peak - tail[0])), one = splat(1);
  const Rescale by = rises ? Rescale{shrink, one} : Rescale{one, shrink};
  if (rises) tail[0] = peak;
  tail[1] = tail[1] * by.kept[0] + sum * by.added[0];
  return by;
}

TT_INLINE void merge_values(float* state, const float* next, int n, Rescale by) {
  for (int i = 0; i < n; i += kLanes) {
    store(state + i, load(state + i) * by.kept + load(next + i) * by.added);
  }
}

void merge_state(float* state, const float* next, int padded_size) {
  const float* tail = next + padded_size;
  if (tail[1] == 0) return;  // the query saw no key there
  merge_values(state, next, padded_size, merge_totals(state + padded_size, tail[0], tail[1]));
}

// Turns one query's scores of keys [first, end) into weights, and zeroes the tile's other keys.
TT_INLINE Rescale soften(float* scores, const SegmentBlocks& blocks, int first, int end,
                         float* tail) {
  const int from = blocks.first_key / kBlock * kBlock;
  const int to = (blocks.end_key + kBlock - 1) / kBlock * kBlock;
  for (int key = from; key < first; key++) scores[key] = -kInfinity;
  for (int key = end; key < to; key++) scores[key] = -kInfinity;
  Floats peaks[kParts], sums[kParts] = {};
  TT_UNROLL for (int p = 0; p < kParts; p++) peaks[p] = splat(-kInfinity);
  for (int key = from; key < to; key += kBlock) {
    TT_UNROLL for (int p = 0; p < kParts; p++) {
      peaks[p] = greater(peaks[p], load(scores + key + p * kLanes));
    }
  }
  TT_UNROLL for (int p = 1; p < kParts; p++) peaks[0] = greater(peaks[0], peaks[p]);
  const float peak = greatest(peaks[0]);
  for (int key = from; key < to; key += kBlock) {
    TT_UNROLL for (int p = 0; p < kParts; p++) {
      Floats weights = exponential(load(scores + key + p * kLanes) - peak);
      store(scores + key + p * kLanes, weights);
      sums[p] += weights;
    }
  }
  return merge_totals(tail, peak, total(sums));
}

// `distance` is that of the segment's first key from the query.
TT_INLINE void add_relative_bias(const AttentionJob& job, float* scores, int first, int end,
                                 int head, int distance) {
  const float* bias = job.relative_bias + size_t(head) * (2 * job.reach + 1) + job.reach;
  const float behind = bias[-job.reach], ahead = bias[job.reach];
  int key = first;
  for (int stop = least(end, -job.reach - distance); key < stop; key++) scores[key] += behind;
  for (int stop = least(end, job.reach - distance); key < stop; key++) {
    scores[key] += bias[distance + key];
  }
  for (; key < end; key++) scores[key] += ahead;
}

// Queries [query, query + rows) of the task against the segment that begins at key `origin`.
void attend_tile(const AttentionJob& job, const AttentionTask& task, SegmentBlocks& blocks,
                 int origin, int query, int rows, const float* queries, float* states) {
  int first[kTileRows] = {}, end[kTileRows] = {};
  for (int r = 0; r < rows; r++) {
    const int seen = job.causal ? task.position + (query + r) / job.group + 1 : task.num_keys;
    first[r] = job.window ? most(0, seen - job.window - origin) : 0;
    end[r] = least(kSegment, seen - origin);
  }
  blocks.first_key = first[0], blocks.end_key = end[rows - 1];
  if (blocks.first_key >= blocks.end_key) return;

  alignas(64) float scores[kTileRows * kScoreStride], values[kTileRows * kValueColumns];
  with_rows(rows, [&]<int Rows>() {
    (query == 0 ? score_keys<Rows, true> : score_keys<Rows, false>)(blocks,
                                                                    queries + query * job.head_size,
                                                                    job.head_size, scores);
  });

  const int state_size = job.padded_size + kStateTail;
  states += query * state_size;
  Rescale by[kTileRows];
  for (int r = 0; r < rows; r++) {
    float* row = scores + r * kScoreStride;
    if (first[r] >= end[r]) {
      __builtin_memset(row, 0, kSegment * sizeof(float));
      continue;
    }
    if (job.relative_bias) {
      const int head = task.kv_head * job.group + (query + r) % job.group;
      const int position = task.position + (query + r) / job.group;
      add_relative_bias(job, row, first[r], end[r], head, origin - position);
    }
    by[r] = soften(row, blocks, first[r], end[r], states + r * state_size + job.padded_size);
  }

  for (int column = 0; column < job.padded_size; column += kValueColumns) {
    const int width = least(kValueColumns, job.padded_size - column);
    for (int c = 0; c < width; c += kPanel) {
      with_rows(rows, [&]<int Rows>() {
        weigh_values<Rows>(blocks, job, column + c, scores, values + c);
      });
    }
    for (int r = 0; r < rows; r++) {
      if (first[r] >= end[r]) continue;
      merge_values(states + r * state_size + column, values + r * kValueColumns, width, by[r]);
    }
  }
}

void attend(const AttentionJob& job, const AttentionTask& task, float* queries, float* states) {
  const int num_queries = task.num_tokens * job.group, width = job.group * job.head_size;
  const int state_size = job.padded_size + kStateTail;
  for (int t = 0; t < task.num_tokens; t++) {
    const float* from = job.queries + (task.row + t) * job.query_stride + task.kv_head * width;
    for (int i = 0; i < width; i++) queries[t * width + i] = from[i] * job.scale;
  }
  __builtin_memset(states, 0, num_queries * state_size * sizeof(float));
  for (int q = 0; q < num_queries; q++) states[q * state_size + job.padded_size] = -kInfinity;

  const int last_block = (task.num_keys - 1) / kBlock;
  const int num_tiles = (num_queries + kTileRows - 1) / kTileRows;
  for (int segment = task.first_segment; segment < task.end_segment; segment++) {
    SegmentBlocks blocks;
    int block = segment * (kSegment / kBlock);
    for (const float*& head : blocks.heads) {
      head = job.cache + task.blocks[least(block++, last_block)] * job.block_stride +
             task.kv_head * job.head_stride;
    }
    for (int t = 0, query = 0; t < num_tiles; t++) {
      const int rows = (num_queries + t) / num_tiles;
      attend_tile(job, task, blocks, segment * kSegment, query, rows, queries, states);
      query += rows;
    }
  }
}

void write_attention(const AttentionJob& job, const AttentionTask& task, const float* states) {
  for (int t = 0; t < task.num_tokens; t++) {
    float* out =
        job.out + (task.row + t) * job.out_stride + task.kv_head * job.group * job.head_size;
    for (int g = 0; g < job.group; g++, out += job.head_size) {
      const float inverse = 1 / states[job.padded_size + 1];
      for (int i = 0; i < job.head_size; i += kLanes) {
        store_some(out + i, load(states + i) * inverse, job.head_size - i);
      }
      states += job.padded_size + kStateTail;
    }
  }
}

}  // namespace
}  // namespace tt

// Paged attention. Each segment of keys gets a softmax of its own, and segments are merged in
// order. A query therefore meets the same arithmetic alone or among many, on one thread or several.
#pragma once

#include "kernel_set.h"
#include "narrowing.h"
#include "tile.h"

namespace tt {
namespace {

constexpr int kScoreStride = kSegment + kTileWidth + 16;  // a tile may reach past the last block
constexpr int kBlocksPerTile = kTileWidth / kBlock;
constexpr int kValueColumns = 64;  // weighted values are merged this many at a time

// One head's blocks within a segment. Keys are counted from the segment's start.
struct SegmentBlocks {
  const float* heads[kSegment / kBlock + kBlocksPerTile];  // the last one repeats
  int first_key, end_key;                                  // those that any query of the tile sees
};

// A prepared query is its words, and then its scale.
TT_INLINE int query_stride(const HeadLayout& head) { return head.key_lines + 1; }

// With `Cold`, the blocks come from memory: fetch the next keys and these values on the way.
template <Input I, int Rows, bool Cold>
[[gnu::noinline]] void score_keys(const SegmentBlocks& blocks, const HeadLayout& head,
                                  const float* queries, float* scores) {
  const int lines = head.key_lines, stride = query_stride(head);
  for (int b = blocks.first_key / kBlock; b * kBlock < blocks.end_key; b += kBlocksPerTile) {
    Floats sums[Rows][kVectors] = {};
    const float *heads[kBlocksPerTile], *next[kBlocksPerTile];
    TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
      heads[i] = blocks.heads[b + i];
      next[i] = blocks.heads[least(b + i + kBlocksPerTile, kSegment / kBlock)];
      if (Cold && is_integer(I))
        prefetch(next[i] + head.scales), prefetch(next[i] + head.scales + kBlock);
    }
    RowCursor<Rows> rows(queries, stride);
    for (int d = 0; d < lines; d++, rows.advance()) {
      Words keys[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        keys[v] = load<Words>(heads[v / kParts] + d * kBlock + v % kParts * kLanes);
      }
      if constexpr (Cold) {
        TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
          prefetch(next[i] + d * kBlock);
          prefetch(heads[i] + (lines + d) * kBlock);
        }
      }
      add_products<I>(sums, keys, rows);
    }
    if constexpr (is_integer(I)) {
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        const Floats scales = load(heads[v / kParts] + head.scales + v % kParts * kLanes);
        TT_UNROLL for (int r = 0; r < Rows; r++) {
          sums[r][v] = to_floats((Words)sums[r][v]) * scales * *rows.row(r);
        }
      }
    }
    store_tile(scores + b * kBlock, kScoreStride, sums);
  }
}

// A key that a query does not see has weight 0, which changes no sum.
template <Input I, int Rows>
[[gnu::noinline]] void weigh_values(const SegmentBlocks& blocks, const HeadLayout& head, int column,
                                    const float* weights, const float* scales, float* out) {
  constexpr int kKeysPerLine = is_integer(I) ? 2 : 1, kLines = kBlock / kKeysPerLine;
  int offsets[kBlocksPerTile];
  TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
    offsets[i] = head.key_lines * kBlock + least(column + i * 16, head.padded_size - 16) * kLines;
  }
  const int first_line = blocks.first_key / kKeysPerLine;
  const int end_line = (blocks.end_key + kKeysPerLine - 1) / kKeysPerLine;
  Floats sums[Rows][kVectors] = {};
  RowCursor<Rows> rows(weights + first_line, kScoreStride);
  for (unsigned line = first_line; int(line) < end_line;) {
    const float* words = blocks.heads[line / kLines] + line % kLines * 16;
    line = least(end_line, (line / kLines + 1) * kLines);
    for (; rows.first < weights + line; rows.advance(), words += 16) {
      Words values[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        values[v] = load<Words>(words + offsets[v / kParts] + v % kParts * kLanes);
      }
      add_products<I>(sums, values, rows);
    }
  }
  if constexpr (is_integer(I)) {
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      TT_UNROLL for (Floats& sum : sums[r]) sum = to_floats((Words)sum) * scales[r];
    }
  }
  store_tile(out, kValueColumns, sums);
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
// Integer weights take in their values' scales, and share one `scale`.
template <Input I>
TT_INLINE Rescale soften(float* scores, const SegmentBlocks& blocks, const HeadLayout& head,
                         int first, int end, float* tail, float& scale) {
  const int from = blocks.first_key / kBlock * kBlock;
  const int to = (blocks.end_key + kBlock - 1) / kBlock * kBlock;
  for (int key = from; key < first; key++) scores[key] = -kInfinity;
  for (int key = end; key < to; key++) scores[key] = -kInfinity;
  Floats peaks[kParts], sums[kParts] = {}, squares[kParts] = {};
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
      sums[p] += weights;
      if constexpr (is_integer(I)) {
        // An unseen key's scale may be anything.
        const Floats scales = load(blocks.heads[key / kBlock] + head.scales + kBlock + p * kLanes);
        weights = weights > kLeastWeight ? weights * scales : Floats{};
        squares[p] = fused(weights, weights, squares[p]);
      }
      store(scores + key + p * kLanes, weights);
    }
  }
  if constexpr (is_integer(I)) {
    scale =
        scale_to_int16(scores + from, to - from, total(squares), kWeightLength, scores + from / 2);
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
template <Input I>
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
  const HeadLayout& head = job.head;
  with_rows(rows, [&]<int Rows>() {
    const auto score = query == 0 ? score_keys<I, Rows, true> : score_keys<I, Rows, false>;
    score(blocks, head, queries + query * query_stride(head), scores);
  });

  const int state_size = job.head.padded_size + kStateTail;
  states += query * state_size;
  Rescale by[kTileRows];
  float scales[kTileRows] = {};
  for (int r = 0; r < rows; r++) {
    float* row = scores + r * kScoreStride;
    if (first[r] >= end[r]) {
      __builtin_memset(row, 0, kSegment * sizeof(float));
      continue;
    }
    if (job.relative_bias) {
      const int query_head = task.kv_head * job.group + (query + r) % job.group;
      const int position = task.position + (query + r) / job.group;
      add_relative_bias(job, row, first[r], end[r], query_head, origin - position);
    }
    by[r] = soften<I>(row, blocks, head, first[r], end[r],
                      states + r * state_size + job.head.padded_size, scales[r]);
  }

  for (int column = 0; column < job.head.padded_size; column += kValueColumns) {
    const int width = least(kValueColumns, job.head.padded_size - column);
    for (int c = 0; c < width; c += kTileWidth) {
      with_rows(rows, [&]<int Rows>() {
        weigh_values<I, Rows>(blocks, head, column + c, scores, scales, values + c);
      });
    }
    for (int r = 0; r < rows; r++) {
      if (first[r] >= end[r]) continue;
      merge_values(states + r * state_size + column, values + r * kValueColumns, width, by[r]);
    }
  }
}

void prepare_queries(const AttentionJob& job, const AttentionTask& task, float* to) {
  const HeadLayout& head = job.head;
  for (int t = 0; t < task.num_tokens; t++) {
    const float* from =
        job.queries + (task.row + t) * job.query_stride + task.kv_head * job.group * head.size;
    for (int g = 0; g < job.group; g++, from += head.size, to += query_stride(head)) {
      if (is_integer(head.input)) {
        to[head.key_lines] = to_int16(from, head.size, kIntLength, to) * job.scale;
      } else {
        for (int i = 0; i < head.size; i++) to[i] = from[i] * job.scale;
      }
    }
  }
}

void attend(const AttentionJob& job, const AttentionTask& task, float* queries, float* states) {
  const int num_queries = task.num_tokens * job.group;
  const int state_size = job.head.padded_size + kStateTail;
  prepare_queries(job, task, queries);
  __builtin_memset(states, 0, num_queries * state_size * sizeof(float));
  for (int q = 0; q < num_queries; q++) states[q * state_size + job.head.padded_size] = -kInfinity;

  const int last_block = (task.num_keys - 1) / kBlock;
  const int num_tiles = (num_queries + kTileRows - 1) / kTileRows;
  for (int segment = task.first_segment; segment < task.end_segment; segment++) {
    SegmentBlocks blocks;
    int block = segment * (kSegment / kBlock);
    for (const float*& head : blocks.heads) {
      head = job.cache + task.blocks[least(block++, last_block)] * job.block_stride +
             task.kv_head * job.head.stride;
    }
    for (int t = 0, query = 0; t < num_tiles; t++) {
      const int rows = (num_queries + t) / num_tiles;
      with_input(job.head.input, [&]<Input I>() {
        if constexpr (I != Input::kBf16Pairs) {
          attend_tile<I>(job, task, blocks, segment * kSegment, query, rows, queries, states);
        }
      });
      query += rows;
    }
  }
}

void write_attention(const AttentionJob& job, const AttentionTask& task, const float* states) {
  for (int t = 0; t < task.num_tokens; t++) {
    float* out =
        job.out + (task.row + t) * job.out_stride + task.kv_head * job.group * job.head.size;
    for (int g = 0; g < job.group; g++, out += job.head.size) {
      float tail[] = {states[job.head.padded_size], states[job.head.padded_size + 1]}, kept = 1;
      if (job.sinks) kept = merge_totals(tail, job.sinks[task.kv_head * job.group + g], 1).kept[0];
      const float inverse = kept / tail[1];
      for (int i = 0; i < job.head.size; i += kLanes) {
        store_some(out + i, load(states + i) * inverse, job.head.size - i);
      }
      states += job.head.padded_size + kStateTail;
    }
  }
}

}  // namespace
}  // namespace tt

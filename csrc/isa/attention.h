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

constexpr int kSegmentBlocks = kSegment / kBlock;

// Fetches the same lines of several blocks, a few lines at a time. Memory gives its full speed only
// to several streams at once, so four blocks take turns.
class BlockFetcher {
 public:
  // `heads` has kSegmentBlocks items, and then any kStreams more.
  TT_INLINE BlockFetcher(const float* const* heads, int first_line, int end_line)
      : heads_(heads),
        last_(heads + kSegmentBlocks),
        first_(first_line * 16),
        end_(end_line * 16) {}

  // Fetches as many lines as a step of a tile reads.
  TT_INLINE void step() {
    TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) prefetch(heads_[stream_ + i] + at_);
    if (kBlocksPerTile < kStreams && (stream_ = (stream_ + kBlocksPerTile) % kStreams)) return;
    if ((at_ += 16) < end_) return;
    at_ = first_;
    if (heads_ != last_) heads_ += kStreams;
  }

  static constexpr int kStreams = 4;

 private:
  const float *const *heads_, *const *last_;
  int first_, end_, at_ = first_, stream_ = 0;
};

// One head's blocks within a segment. Keys are counted from the segment's start.
struct SegmentBlocks {
  const float* heads[kSegmentBlocks + BlockFetcher::kStreams];  // the last one repeats
  int first_key, end_key;  // those that any query of the tile sees

  void find(const AttentionJob& job, const AttentionTask& task, int segment) {
    const int last_block = (task.num_keys - 1) / kBlock;
    int block = segment * kSegmentBlocks;
    for (const float*& head : heads) {
      head = job.cache + task.blocks[least(block++, last_block)] * job.block_stride +
             task.kv_head * job.head.stride;
    }
  }
};

// A prepared query is its words, and then its scale.
TT_INLINE int query_stride(const HeadLayout& head) { return head.key_lines + 1; }

// With `Cold`, the blocks come from memory, and their values are fetched on the way.
template <Input I, int Rows, bool Cold>
[[gnu::noinline]] void score_keys(const SegmentBlocks& blocks, const HeadLayout& head,
                                  const float* queries, float* scores) {
  const int lines = head.key_lines, stride = query_stride(head);
  BlockFetcher values(blocks.heads, lines, head.scales / 16);
  for (int b = blocks.first_key / kBlock; b * kBlock < blocks.end_key; b += kBlocksPerTile) {
    Floats sums[Rows][kVectors] = {};
    const float* heads[kBlocksPerTile];
    TT_UNROLL for (int i = 0; i < kBlocksPerTile; i++) {
      heads[i] = blocks.heads[b + i];
      if (Cold && is_integer(I)) prefetch(heads[i] + head.scales + kBlock);
    }
    RowCursor<Rows> rows(queries, stride);
    for (int d = 0; d < lines; d++, rows.advance()) {
      Words keys[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        keys[v] = load<Words>(heads[v / kParts] + d * kBlock + v % kParts * kLanes);
      }
      if constexpr (Cold) values.step();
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

// A key that a query does not see has weight 0, which changes no sum. With `Cold`, the `next_keys`
// are fetched on the way, so that memory never rests.
template <Input I, int Rows, bool Cold>
[[gnu::noinline]] void weigh_values(const SegmentBlocks& blocks, const HeadLayout& head, int column,
                                    const float* weights, const float* scales, float* out,
                                    BlockFetcher& next_keys) {
  BlockFetcher keys = next_keys;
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
      if constexpr (Cold) keys.step();
      add_products<I>(sums, values, rows);
    }
  }
  next_keys = keys;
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

// The keys of a segment that each query of a tile sees. The range is empty for one that sees none.
struct SeenKeys {
  int first[kTileRows], end[kTileRows];
  bool any(int row) const { return first[row] < end[row]; }
};

// The greatest of one query's scores of keys [first, end), which hides the others in [from, to).
TT_INLINE float hide_and_find_peak(float* scores, int from, int first, int end, int to) {
  for (int key = from; key < first; key++) scores[key] = -kInfinity;
  for (int key = end; key < to; key++) scores[key] = -kInfinity;
  Floats peaks[2] = {splat(-kInfinity), splat(-kInfinity)};  // two chains overlap
  for (int key = from; key < to; key += 2 * kLanes) {
    peaks[0] = greater(peaks[0], load(scores + key));
    peaks[1] = greater(peaks[1], load(scores + least(key + kLanes, to - kLanes)));
  }
  return greatest(greater(peaks[0], peaks[1]));
}

// Turns scores into weights, and returns their sum. Integer weights take in their values' scales,
// and `squares` gets the sum of their squares.
template <Input I>
TT_INLINE float exponentiate(float* scores, int from, int to, float peak, const float* value_scales,
                             float& squares) {
  Floats sums[kParts] = {}, squared[kParts] = {};
  for (int key = from; key < to; key += kBlock) {
    TT_UNROLL for (int p = 0; p < kParts; p++) {
      const int at = key + p * kLanes;
      Floats weights = exponential(load(scores + at) - peak);
      sums[p] += weights;
      if constexpr (is_integer(I)) {
        // An unseen key's scale may be anything.
        weights = weights > kLeastWeight ? weights * load(value_scales + at) : Floats{};
        squared[p] = fused(weights, weights, squared[p]);
      }
      store(scores + at, weights);
    }
  }
  if constexpr (is_integer(I)) squares = total(squared);
  return total(sums);
}

// Turns a tile's scores into weights, and merges their totals into the queries' `tails`. Each
// query's integer weights share one of `scales`.
//
// Each stage ends in a long chain of scalar steps. So every query goes through a stage before the
// next begins, and the chains overlap.
template <Input I>
TT_INLINE void soften(float* scores, int rows, const SegmentBlocks& blocks, const HeadLayout& head,
                      const SeenKeys& seen, float* tails, Rescale* by, float* scales) {
  const int from = blocks.first_key / kBlock * kBlock;
  const int to = (blocks.end_key + kBlock - 1) / kBlock * kBlock;
  auto for_each_query = [&](auto body) TT_LAMBDA {
    for (int r = 0; r < rows; r++) {
      if (seen.any(r)) body(r, scores + r * kScoreStride);
    }
  };
  alignas(64) float value_scales[kSegment];
  for (int key = from; is_integer(I) && key < to; key += kBlock) {
    __builtin_memcpy(value_scales + key, blocks.heads[key / kBlock] + head.scales + kBlock,
                     kBlock * sizeof(float));
  }
  float peaks[kTileRows], sums[kTileRows], squares[kTileRows];
  for_each_query([&](int r, float* row) TT_LAMBDA {
    peaks[r] = hide_and_find_peak(row, from, seen.first[r], seen.end[r], to);
  });
  for_each_query([&](int r, float* row) TT_LAMBDA {
    sums[r] = exponentiate<I>(row, from, to, peaks[r], value_scales, squares[r]);
  });
  Int16Scale narrowing[kTileRows];
  for_each_query([&](int r, float*) TT_LAMBDA {
    if constexpr (is_integer(I)) narrowing[r] = int16_scale(squares[r], kWeightLength);
    by[r] = merge_totals(tails + r * (head.padded_size + kStateTail), peaks[r], sums[r]);
  });
  if constexpr (is_integer(I)) {
    for_each_query([&](int r, float* row) TT_LAMBDA {
      scales[r] = narrowing[r].scale;
      round_to_int16(row + from, to - from, narrowing[r].inverse, row + from / 2);
    });
  }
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
                 const SegmentBlocks& next, int origin, int query, int rows, const float* queries,
                 float* states) {
  SeenKeys seen = {};
  for (int r = 0, token = query / job.group, in_group = query % job.group; r < rows; r++) {
    const int position = task.position + token;
    int end = job.causal ? position + 1 : task.num_keys, first = job.window ? end - job.window : 0;
    if (job.radius) first = position - job.radius, end = least(end, position + job.radius + 1);
    if (task.joined_end) {
      first = least(first, most(task.joined_start, position + 1 - job.given_reach));
      end = task.joined_end;
    }
    seen.first[r] = most(0, first - origin);
    seen.end[r] = least(kSegment, end - origin);
    if (++in_group == job.group) token++, in_group = 0;
  }
  blocks.first_key = seen.first[0], blocks.end_key = seen.end[rows - 1];
  if (blocks.first_key >= blocks.end_key) return;

  alignas(64) float scores[kTileRows * kScoreStride], values[kTileRows * kValueColumns];
  const HeadLayout& head = job.head;
  with_rows(rows, [&]<int Rows>() {
    const auto score = query == 0 ? score_keys<I, Rows, true> : score_keys<I, Rows, false>;
    score(blocks, head, queries + query * query_stride(head), scores);
  });

  const int state_size = job.head.padded_size + kStateTail;
  states += query * state_size;
  for (int r = 0; r < rows; r++) {
    float* row = scores + r * kScoreStride;
    if (!seen.any(r)) {
      __builtin_memset(row, 0, kSegment * sizeof(float));
    } else if (job.relative_bias) {
      const int query_head = task.kv_head * job.group + (query + r) % job.group;
      const int position = task.position + (query + r) / job.group;
      add_relative_bias(job, row, seen.first[r], seen.end[r], query_head, origin - position);
    }
  }
  Rescale by[kTileRows];
  float scales[kTileRows] = {};
  soften<I>(scores, rows, blocks, head, seen, states + head.padded_size, by, scales);

  BlockFetcher next_keys(next.heads, 0, head.key_lines);
  for (int b = 0; is_integer(I) && query == 0 && b < kSegmentBlocks; b++) {
    prefetch(next.heads[b] + head.scales);
  }
  for (int column = 0; column < job.head.padded_size; column += kValueColumns) {
    const int width = least(kValueColumns, job.head.padded_size - column);
    for (int c = 0; c < width; c += kTileWidth) {
      with_rows(rows, [&]<int Rows>() {
        const auto weigh = query == 0 ? weigh_values<I, Rows, true> : weigh_values<I, Rows, false>;
        weigh(blocks, head, column + c, scores, scales, values + c, next_keys);
      });
    }
    for (int r = 0; r < rows; r++) {
      if (!seen.any(r)) continue;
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

void attend(const AttentionJob& job, const AttentionTask& task, const AttentionTask& next_task,
            float* queries, float* states) {
  const int num_queries = task.num_tokens * job.group;
  const int state_size = job.head.padded_size + kStateTail;
  prepare_queries(job, task, queries);
  __builtin_memset(states, 0, num_queries * state_size * sizeof(float));
  for (int q = 0; q < num_queries; q++) states[q * state_size + job.head.padded_size] = -kInfinity;

  SegmentBlocks blocks, next;
  next.find(job, task, task.first_segment);
  const int num_tiles = (num_queries + kTileRows - 1) / kTileRows;
  for (int segment = task.first_segment; segment < task.end_segment; segment++) {
    const bool is_last = segment + 1 == task.end_segment;
    blocks = next;
    next.find(job, is_last ? next_task : task, is_last ? next_task.first_segment : segment + 1);
    for (int t = 0, query = 0; t < num_tiles; t++) {
      const int rows = (num_queries + t) / num_tiles;
      with_input(job.head.input, [&]<Input I>() {
        if constexpr (I != Input::kBf16Pairs) {
          attend_tile<I>(job, task, blocks, next, segment * kSegment, query, rows, queries, states);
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

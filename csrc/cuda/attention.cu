// Paged attention, in the order of isa/attention.h: each segment of keys gets a softmax of its own,
// and segments are merged from first to last. `Integer` means that the cache holds int16.
#include "cuda/views.h"

namespace tt {
namespace {

constexpr int kSegmentBlocks = kSegment / kBlock;
constexpr int kStagedSize = 128;  // of a query's numbers are in shared memory at a time
static_assert(kRowThreads == kSegment);

TT_INLINE float* head_in(float* page, const CachedHeads& cache, int head) {
  return page + cache.offset + head * cache.layout.stride;
}

TT_INLINE float* const* own_pages(const SpanInfo& span, const CachedHeads& cache) {
  return cache.window ? span.window_blocks : span.blocks;
}

// Half a warp takes a head.
template <bool Integer>
TT_INLINE void store_kv(const StoreKvArgs& a) {
  const HeadLayout& layout = a.cache.layout;
  const RowInfo row = a.rows[block_index().x];
  const int lane = thread_index() % kBlock, slot = row.position % kBlock;
  // A half past the last head has nothing to store, but must join its warp's shuffles.
  const int head = least(own_column() / kBlock, a.cache.num_heads - 1);
  const int size = head == own_column() / kBlock ? layout.size : 0;
  const float *key = own_row(a.keys) + head * size, *value = own_row(a.values) + head * size;
  float* keys = head_in(own_pages(*row.span, a.cache)[row.position / kBlock], a.cache, head);
  float* values = keys + layout.key_lines * kBlock;
  if constexpr (Integer) {
    const Int16Scale of_key = int16_scale_of(key, size, kIntLength);
    const Int16Scale of_value = int16_scale_of(value, size, kValueLength);
    if (size && lane == 0) {
      keys[layout.scales + slot] = of_key.scale,
                           keys[layout.scales + kBlock + slot] = of_value.scale;
    }
    for (int d = lane; d < size + size % 2; d += kBlock) {
      int16_t* key_pair = reinterpret_cast<int16_t*>(keys + d / 2 * kBlock + slot);
      key_pair[d % 2] = d < size ? round_to_int16(key[d], of_key.inverse) : 0;
      int16_t* value_pair =
          reinterpret_cast<int16_t*>(values + (d / 16 * 8 + slot / 2) * 16 + lane);
      if (d < size) value_pair[slot % 2] = round_to_int16(value[d], of_value.inverse);
    }
  } else {
    for (int d = lane; d < size; d += kBlock) {
      keys[d * kBlock + slot] = key[d], values[(d / 16 * kBlock + slot) * 16 + lane] = value[d];
    }
  }
}

struct Range {
  int first, end;

  TT_INLINE bool has(int key) const { return key >= first && key < end; }
  TT_INLINE int first_segment() const { return first / kSegment; }
  TT_INLINE int end_segment() const { return divide_up(end, kSegment); }
};

TT_INLINE Range keys_seen(const AttendArgs& a, const RowInfo& row) {
  const SpanInfo& span = *row.span;
  const int position = row.position;
  const int end = a.keys == Keys::kCausal ? position + 1
                  : a.keys == Keys::kAll  ? span.start + span.num_tokens
                                          : span.source_len;
  if (a.radius) return {most(0, position - a.radius), least(end, position + a.radius + 1)};
  const int first = a.cache.window ? most(0, end - a.cache.window) : 0;
  if (!a.joins_given || !row.given) return {first, end};
  return {least(first, most(row.given_start, end - a.given_reach)), row.given_end};
}

TT_INLINE float* state_of(const AttendArgs& a, int index, int head) {
  return a.states +
         (int64_t(index) * a.cache.num_heads * a.group + head) * (a.cache.layout.size + 2);
}

// Numbers are the bits of floats, or integers.
template <bool Integer>
TT_INLINE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t sum) {
  return Integer ? a * b + sum : to_bits(fused(from_bits(a), from_bits(b), from_bits(sum)));
}

// 16 numbers from neighbouring lines. Those outside `wanted` may be anything and are multiplied by
// 0, so floats there become 0 in case they are NaNs.
template <bool Integer>
TT_INLINE void read_lines(const float* line, Range wanted, uint32_t (&numbers)[16]) {
  TT_UNROLL for (int i = 0; i < 16; i++) {
    const uint32_t word = load<uint32_t>(line + i / (1 + Integer) * 16);
    numbers[i] = !Integer ? word : i % 2 ? int32_t(word) >> 16 : int16_t(word);
  }
  if (wanted.first <= 0 && wanted.end >= 16) return;
  TT_UNROLL for (int i = 0; i < 16; i++) numbers[i] = Integer || wanted.has(i) ? numbers[i] : 0;
}

// A block's work: up to `Queries` of a tile's [token][head of the group], against one key head.
template <bool Integer, int Queries>
struct AttentionBlock {
  using Four = Vector<uint32_t, 4>;
  struct Query {
    const float* numbers;
    float* state;  // for this segment, or null if it sees no key there
    Range keys;
    int first_state, head, position;
    Int16Scale rounding;
    float weight_scale;
    Rescale by;
    bool is_fresh;  // the state holds nothing yet
  };
  struct Shared {
    Four staged[Queries][kStagedSize / 4];
    Four scores[Queries][kSegment / 4];  // and then the weights
    const float* heads[kSegmentBlocks];
    Query queries[Queries];
  };

  const AttendArgs& a;
  Shared& shared;
  Range keys;  // that any of the queries sees
  bool is_split;

  // A thread takes a key.
  TT_INLINE void score(int origin) {
    const HeadLayout& layout = a.cache.layout;
    const int key = laundered(thread_index());
    uint32_t sums[Queries] = {};
    for (int first = 0; first < layout.size; first += kStagedSize) {
      if (first > 0) sync_block();
      for (int item = key; item < Queries * kStagedSize; item += kSegment) {
        const Query& query = shared.queries[item / kStagedSize];
        const int d = item % kStagedSize;
        const float x = first + d < layout.size ? query.numbers[first + d] : 0;
        shared.staged[item / kStagedSize][d / 4].at[d % 4] =
            Integer ? round_to_int16(x, query.rounding.inverse) : to_bits(x * a.scale);
      }
      sync_block();
      if (!keys.has(origin + key)) continue;
      const float* lines = shared.heads[key / kBlock] + key % kBlock;
      TT_UNROLL_BY(1) for (int d = 0; d < least(kStagedSize, layout.size - first); d += 16) {
        uint32_t numbers[16];
        read_lines<Integer>(lines + (first + d) / (1 + Integer) * kBlock,
                            {0, layout.size - first - d}, numbers);
        TT_UNROLL for (int i = 0; i < 16; i += 4) {
          TT_UNROLL for (int q = 0; q < Queries; q++) {
            const Four query = shared.staged[q][(d + i) / 4];
            TT_UNROLL for (int j = 0; j < 4; j++) {
              sums[q] = multiply_add<Integer>(numbers[i + j], query.at[j], sums[q]);
            }
          }
        }
      }
    }
    if (!keys.has(origin + key)) return;
    const float key_scale = Integer ? shared.heads[key / kBlock][layout.scales + key % kBlock] : 0;
    TT_UNROLL for (int q = 0; q < Queries; q++) {
      const float query_scale = shared.queries[q].rounding.scale * a.scale;
      shared.scores[q][key / 4].at[key % 4] =
          Integer ? to_bits(float(int32_t(sums[q])) * key_scale * query_scale) : sums[q];
    }
  }

  // Half a warp turns one query's scores into weights. A key that it does not see gets 0.
  TT_INLINE void soften(int origin, int q, bool is_real) {
    Query& query = shared.queries[q];
    const int lane = laundered(thread_index()) % kBlock, segment = origin / kSegment;
    const Range seen = query.keys;
    const bool sees = is_real && seen.first < origin + kSegment && seen.end > origin;
    const auto cell = [&](int block) -> uint32_t& {
      return shared.scores[q][4 * block + lane / 4].at[lane % 4];
    };
    float weights[kSegmentBlocks], peak = -kInfinity;
    TT_UNROLL for (int b = 0; b < kSegmentBlocks; b++) {
      const int key = origin + b * kBlock + lane;
      weights[b] = seen.has(key) ? from_bits(cell(b)) : -kInfinity;
      if (a.relative_bias && seen.has(key)) {
        const int distance = most(-a.reach, least(key - query.position, a.reach));
        weights[b] += a.relative_bias[int64_t(query.head) * (2 * a.reach + 1) + a.reach + distance];
      }
      peak = greater(peak, weights[b]);
    }
    peak = greatest(peak);
    float sum = 0, squares = 0;
    TT_UNROLL for (int b = 0; b < kSegmentBlocks; b++) {
      sum += weights[b] = sees ? exponential(weights[b] - peak) : 0;
      if constexpr (Integer) {
        const int64_t at = a.cache.layout.scales + kBlock + lane;
        weights[b] = weights[b] > kLeastWeight ? weights[b] * shared.heads[b][at] : 0;
        squares = fused(weights[b], weights[b], squares);
      }
    }
    sum = total(sum);
    const Int16Scale rounding = Integer ? int16_scale(total(squares), kWeightLength) : Int16Scale{};
    TT_UNROLL for (int b = 0; b < kSegmentBlocks; b++) {
      cell(b) = Integer ? round_to_int16(weights[b], rounding.inverse) : to_bits(weights[b]);
    }

    if (lane != 0) return;
    query.state = sees ? state_of(a, query.first_state + is_split * segment, query.head) : nullptr;
    if (!sees) return;
    float* tail = query.state + a.cache.layout.size;
    query.is_fresh = is_split || segment == seen.first_segment();
    if (query.is_fresh) tail[0] = -kInfinity, tail[1] = 0;
    query.by = merge_totals(tail, peak, sum), query.weight_scale = rounding.scale;
  }

  // A thread takes one column of the values, for up to 8 queries.
  TT_INLINE void weigh_values(int origin) {
    constexpr int kTogether = Queries < 8 ? Queries : 8, kLines = kBlock / (1 + Integer);
    // With few queries the loads' latency is all that counts, and there are registers to spare.
    [[maybe_unused]] constexpr int kBlocksAtOnce = Queries < 8 ? 2 : 1;
    const HeadLayout& layout = a.cache.layout;
    const int first_block = most(0, keys.first - origin) / kBlock;
    const int end_block = divide_up(least(kSegment, keys.end - origin), kBlock);
    for (int item = laundered(thread_index()); item < layout.size * (Queries / kTogether);
         item += kSegment) {
      const int column = item % layout.size, first_query = item / layout.size * kTogether;
      const int offset = layout.key_lines * kBlock + column / 16 * 16 * kLines + column % 16;
      uint32_t sums[kTogether] = {};
      TT_UNROLL_BY(kBlocksAtOnce) for (int b = first_block; b < end_block; b++) {
        const int first_key = origin + b * kBlock;
        uint32_t numbers[kBlock];
        read_lines<Integer>(shared.heads[b] + offset,
                            {keys.first - first_key, keys.end - first_key}, numbers);
        TT_UNROLL for (int i = 0; i < kBlock; i += 4) {
          TT_UNROLL for (int q = 0; q < kTogether; q++) {
            const Four weights = shared.scores[first_query + q][4 * b + i / 4];
            TT_UNROLL for (int j = 0; j < 4; j++) {
              sums[q] = multiply_add<Integer>(numbers[i + j], weights.at[j], sums[q]);
            }
          }
        }
      }
      TT_UNROLL for (int q = 0; q < kTogether; q++) {
        const Query& query = shared.queries[first_query + q];
        if (!query.state) continue;
        const float sum =
            Integer ? float(int32_t(sums[q])) * query.weight_scale : from_bits(sums[q]);
        const float before = query.is_fresh ? 0 : query.state[column];
        query.state[column] = before * query.by.kept + sum * query.by.added;
      }
    }
  }
};

// A block's x chooses a tile, and its y a key head and some queries.
template <bool Integer, int Queries>
TT_INLINE void attend(const AttendArgs& a) {
  using Block = AttentionBlock<Integer, Queries>;
  using Shared = typename Block::Shared;
  TT_SHARED(Shared, shared);
  const TokenTile tile = a.tiles[block_index().x];
  const int kv_head = block_index().y % a.cache.num_heads;
  const int first_query = block_index().y / a.cache.num_heads * Queries;
  const int num_queries = least(Queries, tile.num_tokens * a.group - first_query);
  if (num_queries <= 0) return;
  const RowInfo first_row = a.rows[tile.first_row];
  const SpanInfo& span = *first_row.span;
  // Queries past the last one repeat it, and their results are dropped.
  const auto index_of = [&](int q) { return first_query + least(q, num_queries - 1); };
  const auto keys_of = [&](int q) {
    return keys_seen(a, a.rows[tile.first_row + index_of(q) / a.group]);
  };
  Block block = {a, shared, {keys_of(0).first, keys_of(Queries).end}, first_row.is_split};
  Range segments = {block.keys.first_segment(), block.keys.end_segment()};
  if (block.is_split) {
    const int own = tile.segment;
    if (!segments.has(own)) return;
    segments = {own, own + 1};
  }

  const int q = thread_index() / kBlock;
  if (q < Queries) {
    const int token = index_of(q) / a.group, head = kv_head * a.group + index_of(q) % a.group;
    const float* numbers = row_of(a.queries, tile.first_row + token) + head * a.cache.layout.size;
    const Int16Scale rounding =
        Integer ? int16_scale_of(numbers, a.cache.layout.size, kIntLength) : Int16Scale{};
    if (thread_index() % kBlock == 0) {
      auto& query = shared.queries[q];
      query.numbers = numbers, query.keys = keys_of(q), query.rounding = rounding;
      query.first_state = a.rows[tile.first_row + token].first_state;
      query.head = head, query.position = first_row.position + token;
    }
  }

  float* const* pages = a.keys == Keys::kSource ? span.source_blocks : own_pages(span, a.cache);
  for (int segment = segments.first; segment < segments.end; segment++) {
    const int origin = segment * kSegment, first_key = origin + thread_index() * kBlock;
    if (thread_index() < kSegmentBlocks && first_key + kBlock > block.keys.first &&
        first_key < block.keys.end) {
      shared.heads[thread_index()] = head_in(pages[first_key / kBlock], a.cache, kv_head);
    }
    sync_block();
    block.score(origin);
    sync_block();
    if (q < Queries) block.soften(origin, q, q < num_queries);
    sync_block();
    block.weigh_values(origin);
    sync_block();
  }
}

// Merges a query's segments in order if it is split, and divides by the sum of its weights. A
// thread takes a column.
TT_INLINE void finish_attention(const AttendArgs& a) {
  const int size = a.cache.layout.size, head = own_column() / size, column = own_column() % size;
  if (head >= a.cache.num_heads * a.group) return;
  const RowInfo row = a.rows[block_index().x];
  const Range keys = keys_seen(a, row);
  const Range segments =
      row.is_split ? Range{keys.first_segment(), keys.end_segment()} : Range{0, 1};
  const float* state = state_of(a, row.first_state + segments.first, head);
  float value = state[column], tail[2] = {state[size], state[size + 1]};
  TT_UNROLL_BY(4) for (int segment = segments.first + 1; segment < segments.end; segment++) {
    state = state_of(a, row.first_state + segment, head);
    const Rescale by = merge_totals(tail, state[size], state[size + 1]);
    value = value * by.kept + state[column] * by.added;
  }
  const float kept = a.sinks ? merge_totals(tail, a.sinks[head], 1).kept : 1;
  own_row(a.out)[own_column()] = value * (kept / tail[1]);
}

}  // namespace
}  // namespace tt

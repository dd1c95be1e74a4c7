// Rows of floats, or of 16-bit pairs, times one panel. The sums are [row][kPanelWidth].
//
// A few rows take the weights straight from the codec's registers. For more, a chunk of inputs is
// decoded once into the nearest cache, and every tile passes over it. A sum goes on from chunk to
// chunk, so both ways add the same products in the same order.
#pragma once

#include "codecs.h"

namespace tt {
namespace {

constexpr int kChunkWords = (16 << 10) / kLineBytes;  // half of the nearest cache
constexpr int kTileStep = 4;                          // words
constexpr int kFetchesPerStep = 2;
// AVX2 has registers for the sums of only two rows across a whole panel.
constexpr int kMostDirectRows = kVectors == kPanelVectors ? kTileRows : 2;

// One word of each of a chunk's rows.
struct ChunkRows {
  const float* first;
  TT_INLINE const float* row(int r) const { return first + r * kChunkWords; }
};

template <class Codec, Input I, int Rows>
[[gnu::noinline]] void direct_tile(const Panel& panel, const float* x, int words, float* out) {
  Floats sums[Rows][kPanelVectors] = {};
  Cursor<Codec> cursor(panel);
  Codec codec = cursor.codec;
  const int step = Rows == 1 ? words : kChunkWords;  // one row's chunks lie end to end
  for (; words > 0; words -= step, x += Rows * step) {
    ChunkRows rows = {x};
    codec.template feed<I>(least(words, step), [&](const Line& line) TT_LAMBDA {
      add_products<I>(sums, line, rows);
      rows.first++;
    });
  }
  store_tile(out, kPanelWidth, sums);
}

// The stored weights that are decoded next. The tiles of a chunk fetch them a little at a time, so
// that memory and arithmetic overlap.
struct Lookahead {
  const char* next;
  size_t step;
};

template <Input I, int Rows>
[[gnu::noinline]] void chunk_tile(const float* w, const float* x, int words, bool is_first,
                                  Lookahead& lookahead, float* out) {
  static constexpr float kZeros[kTileRows * kPanelWidth] = {};
  const float* start = is_first ? kZeros : out;
  Floats sums[Rows][kVectors];
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    TT_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] =
        load(start + r * kPanelWidth + v * kLanes);
  }
  auto [next, step] = lookahead;
  ChunkRows rows = {x};
  const float* next_rows = x + Rows * kChunkWords;
  do {
    TT_UNROLL for (int i = 0; i < Rows * kTileStep; i += 16) __builtin_prefetch(next_rows + i);
    next_rows += Rows * kTileStep;
    launder(rows.first);
    TT_UNROLL for (int i = 0; i < kTileStep; i++, w += kTileWidth, rows.first++) {
      if (i < kFetchesPerStep) prefetch(next), next += step;
      Words weights[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Words>(w + v * kLanes);
      add_products<I>(sums, weights, rows);
    }
  } while (rows.first < x + words);
  store_tile(out, kPanelWidth, sums);
  lookahead.next = next;
}

// Every tile against one decoded chunk, which took `stored_bytes` up to `stored_end`.
template <Input I>
[[gnu::noinline]] void multiply_chunk(const float* chunk, int words, const char* stored_end,
                                      size_t stored_bytes, const float* x, int num_rows,
                                      bool is_first, float* sums) {
  constexpr int kAcross = kPanelWidth / kTileWidth;
  const int num_tiles = (num_rows + kTileRows - 1) / kTileRows;
  const int num_fetches = num_tiles * kAcross * words / kTileStep * kFetchesPerStep;
  Lookahead lookahead = {stored_end + kStreamAhead,
                         size_t(least(64, stored_bytes / num_fetches + 1))};
  for (int t = 0; t < num_tiles; t++) {
    const int rows = (num_rows + t) / num_tiles;
    with_rows(rows, [&]<int Rows>() {
      for (int c = 0; c < kPanelWidth; c += kTileWidth) {
        chunk_tile<I, Rows>(chunk + c * words, x, words, is_first, lookahead, sums + c);
      }
    });
    x += rows * kChunkWords, sums += rows * kPanelWidth;
  }
}

template <class Codec, Input I>
void multiply_words(const Panel& panel, const float* x, int num_rows, float* chunk, float* sums) {
  constexpr int kDirectRows =
      Codec::kDirectRows < kMostDirectRows ? Codec::kDirectRows : kMostDirectRows;
  const int words = I == Input::kFloat ? panel.inputs : panel.inputs / 2;
  if (num_rows <= kDirectRows) {
    return with_rows<kDirectRows>(
        num_rows, [&]<int Rows>() { direct_tile<Codec, I, Rows>(panel, x, words, sums); });
  }
  Cursor<Codec> cursor(panel);
  for (int first = 0; first < words; first += kChunkWords) {
    const int count = least(kChunkWords, words - first);
    const char* start = cursor.codec.w;
    expand<I>(cursor.codec, count, chunk);
    multiply_chunk<I>(chunk, count, cursor.codec.w, cursor.codec.w - start,
                      x + size_t(first) * num_rows, num_rows, first == 0, sums);
  }
}

}  // namespace
}  // namespace tt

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
static_assert(kSegmentInputs % kChunkWords == 0);
constexpr int kTileStep = 4;  // words
constexpr int kFetchesPerStep = 2;
constexpr size_t kSumsFloats = kMostRows * kPanelWidth;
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
  if constexpr (Rows == 1 && requires { requires Codec::kHasOneRow; }) {
    codec.multiply_one_row(x, words, sums[0]);
    return store_tile(out, kPanelWidth, sums);
  }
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

// A chunk of weights, [word][kPanelWidth], and how far its tiles have come.
struct ChunkPass {
  const float* weights;
  int words;
  bool is_first;
  const float* x;
  float* sums;
  // The tiles fetch the next chunk's stored weights a little at a time, so that memory and
  // arithmetic overlap.
  const char* next_stored;
  size_t fetch_step;
};

template <Input I, int Rows>
[[gnu::noinline]] void chunk_tile(ChunkPass& pass, int column) {
  static constexpr float kZeros[kTileRows * kPanelWidth] = {};
  float* const out = pass.sums + column;
  const float* start = pass.is_first ? kZeros : out;
  launder(start);  // or GCC moves the sums between registers in the loop
  Floats sums[Rows][kVectors];
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    TT_UNROLL for (int v = 0; v < kVectors; v++) {
      sums[r][v] = load(start + r * kPanelWidth + v * kLanes);
    }
  }
  const float *w = pass.weights + column, *end = pass.x + pass.words;
  const float* next_rows = pass.x + Rows * kChunkWords;
  const char* next_stored = pass.next_stored;
  const size_t fetch_step = pass.fetch_step;
  ChunkRows rows = {pass.x};
  do {
    TT_UNROLL for (int i = 0; i < Rows * kTileStep; i += 16) __builtin_prefetch(next_rows + i);
    next_rows += Rows * kTileStep;
    launder(rows.first);
    TT_UNROLL for (int i = 0; i < kTileStep; i++, w += kPanelWidth, rows.first++) {
      if (i < kFetchesPerStep) prefetch(next_stored), next_stored += fetch_step;
      Words weights[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Words>(w + v * kLanes);
      add_products<I>(sums, weights, rows);
    }
  } while (rows.first < end);
  store_tile(out, kPanelWidth, sums);
  pass.next_stored = next_stored;
}

// Rows are shared evenly among the fewest tiles: the first `num_tall` have one row more.
struct Tiling {
  int num_tiles, rows, num_tall;

  explicit Tiling(int num_rows)
      : num_tiles((num_rows + kTileRows - 1) / kTileRows),
        rows(num_rows / num_tiles),
        num_tall(num_rows % num_tiles) {}

  int fetches(int words) const {
    return num_tiles * (kPanelWidth / kTileWidth) * words / kTileStep * kFetchesPerStep;
  }
};

template <Input I>
[[gnu::noinline]] void multiply_chunk(ChunkPass pass, const Tiling& tiling, Destination& out) {
  auto run = [&](int num_tiles, int rows) {
    with_rows(rows, [&]<int Rows>() {
      for (; num_tiles > 0; num_tiles--) {
        out.fetch_row();
        for (int c = 0; c < kPanelWidth; c += kTileWidth) chunk_tile<I, Rows>(pass, c);
        pass.x += Rows * kChunkWords, pass.sums += Rows * kPanelWidth;
      }
    });
  };
  run(tiling.num_tall, tiling.rows + 1);
  run(tiling.num_tiles - tiling.num_tall, tiling.rows);
}

// `chunk` has room for a chunk of weights, and then for a segment's sums.
template <class Codec, Input I>
void multiply_words(const Panel& panel, const float* x, int num_rows, bool in_segments,
                    float* chunk, float* sums, Destination& out) {
  constexpr int kDirectRows =
      Codec::kDirectRows < kMostDirectRows ? Codec::kDirectRows : kMostDirectRows;
  const int words = I == Input::kFloat ? panel.inputs : panel.inputs / 2;
  const int segment = in_segments && I == Input::kFloat ? kSegmentInputs : words;
  if (num_rows <= kDirectRows && segment >= words) {
    return with_rows<kDirectRows>(
        num_rows, [&]<int Rows>() { direct_tile<Codec, I, Rows>(panel, x, words, sums); });
  }
  const Tiling tiling(num_rows);
  // Weights that need no decoding stay where they are, if the tiles alone can fetch them in time.
  const bool in_place =
      Codec::stores_words(I) && tiling.fetches(kChunkWords) * 64 >= kChunkWords * kLineBytes;
  Cursor<Codec> cursor(panel);
  const char*& stored = cursor.codec.w;
  for (int first = 0; first < words; first += kChunkWords) {
    const int count = least(kChunkWords, words - first);
    const char* const start = stored;
    if (in_place) {
      stored += count * kLineBytes;
    } else {
      expand<I>(cursor.codec, count, chunk);
    }
    float* const own = first < segment ? sums : chunk + kChunkWords * kPanelWidth;
    const ChunkPass pass = {
        .weights = in_place ? reinterpret_cast<const float*>(start) : chunk,
        .words = count,
        .is_first = first % segment == 0,
        .x = x + size_t(first) * num_rows,
        .sums = own,
        .next_stored = in_place ? stored : stored + kStreamAhead,
        .fetch_step = size_t(least(64, int(stored - start) / tiling.fetches(count) + 1))};
    multiply_chunk<I>(pass, tiling, out);
    if (own != sums && ((first + count) % segment == 0 || first + count == words)) {
      for (int i = 0; i < num_rows * kPanelWidth; i += kLanes)
        store(sums + i, load(sums + i) + load(own + i));
    }
  }
}

}  // namespace
}  // namespace tt

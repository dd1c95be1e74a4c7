// What codecs share. A codec stores a panel's weights, and feeds them to a tile:
//
//   lay_out(panel, source), pack(panel, source, scratch)   as in MatmulSet
//   takes(input)            whether its weights can meet such rows
//   stores_words(input)     whether its bytes already are the words that such rows meet
//   kDirectRows             the most rows whose sums fit in registers beside its decoding
//   Codec(panel)            a cursor at the first input, with `w` as its place in memory
//   feed<I>(words, take)    calls take(weights) for each of a row's next words, in order
//
// An encoding only stores numbers. With float rows, a tile gets each weight's exact value, so every
// encoding of the same values gives the same bits.
#pragma once

#include "bytes.h"
#include "matmul_set.h"
#include "narrowing.h"
#include "tile.h"

namespace tt {
namespace {

// One row needs this many sums in flight, or each multiply-add waits for the one before.
constexpr int kPanelVectors = 4;
constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kLineBytes = 4 * kPanelWidth;  // a line is one word for each output

using Line = Words[kPanelVectors];

// How far weights are fetched ahead of their use.
constexpr size_t kStreamAhead = 8192;

// Fetches into the second cache or, with `Nearest`, the first. The dot products of bytes and of
// bfloat16 pairs use weights so fast that loads from the second would hold them up.
template <bool Nearest = false>
TT_INLINE void fetch_ahead(const char* w, int bytes) {
  TT_UNROLL for (int at = 0; at < bytes; at += 64) {
    Nearest ? __builtin_prefetch(w + kStreamAhead + at) : prefetch(w + kStreamAhead + at);
  }
}

// The rows that a task will write. They are fetched one at a time while it computes its sums.
struct Destination {
  const float* next;
  size_t stride;
  int rows_left;

  TT_INLINE void fetch_row() {
    if (rows_left == 0) return;
    TT_UNROLL for (int c = 0; c < kPanelWidth; c += 16) __builtin_prefetch(next + c, 1);
    next += stride, rows_left--;
  }
};

constexpr int padded(int n, int to) { return (n + to - 1) / to * to; }

// Tiles take four words at a time, which may be pairs.
constexpr int kInputStep = 8;

// Gives `take` the line of vector(v).
template <class Take, class Vector>
TT_INLINE void give(Take& take, Vector vector) {
  Line line;
  TT_UNROLL for (int v = 0; v < kPanelVectors; v++) line[v] = (Words)vector(v);
  take(line);
}

// Calls body(output, first, count) for pieces of kSuperblock inputs, in an order that reads few
// rows at a time and fills whole cache lines of the panel.
template <class Body>
void for_each_piece(int inputs, Body body) {
  for (int outputs = 0; outputs < kPanelWidth; outputs += 16) {
    for (int first = 0; first < inputs; first += kSuperblock) {
      for (int i = 0; i < 16; i++) body(outputs + i, first, least(kSuperblock, inputs - first));
    }
  }
}

// Some of an output's weights, and zeros after them up to a multiple of kGroup.
void read_floats(const PanelSource& source, int output, int first, int count, float* to) {
  const auto [data, step] = source.rows[output];
  const int size = source.scalar == Scalar::kF32 ? 4 : 2;
  auto widened = [&](const char* from) {
    return source.scalar == Scalar::kF32   ? load(from)
           : source.scalar == Scalar::kF16 ? load_halves(from)
                                           : (Floats)(load_shorts(from) << 16);
  };
  const char* from = data + first * step;
  int i = 0;
  for (; step == size && i + kLanes <= count; i += kLanes) store(to + i, widened(from + i * size));
  for (; i < padded(count, kGroup); i += kLanes) {
    char gathered[kVectorBytes] = {};
    for (int j = 0; j < least(kLanes, count - i); j++) {
      if (size == 4) store(gathered + 4 * j, load<uint32_t>(from + (i + j) * step));
      if (size == 2) store(gathered + 2 * j, load<uint16_t>(from + (i + j) * step));
    }
    store(to + i, widened(gathered));
  }
}

}  // namespace
}  // namespace tt

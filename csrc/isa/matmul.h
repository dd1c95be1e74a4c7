// Rows times one panel of packed weights.
#pragma once

#include "functions.h"
#include "matmul_set.h"
#include "tile.h"

namespace tt {
namespace {

// How far a panel that is read only once is fetched ahead of its use.
constexpr size_t kStreamAhead = 2048;
// Up to this many tiles, each widens int8 weights in its registers. More share a widened panel.
constexpr int kInt8Tiles = 3;

// Fetches weights that will be needed soon, a few lines at a time.
struct Lookahead {
  const char* next;
  size_t step;  // under 64 where several tiles share the job

  template <int Bytes>
  TT_INLINE void advance() {
    TT_UNROLL for (int line = 0; line < Bytes; line += 64) prefetch(next), next += step;
  }
};

// Whether a weight is half a word, and meets a float.
template <Input I, Format F>
constexpr bool kHalfWeights = I == Input::kFloat && F != Format::kF32;

// The weights for the first or the second of two words of a row.
template <Input I, Format F>
TT_INLINE Words load_weights(const char* w, int second, int v) {
  const int index = second * kPanel + v * kLanes;
  if constexpr (!kHalfWeights<I, F>) return load<Words>(w + index * 4);
  if constexpr (F == Format::kF16) return (Words)load_halves(w + index * 2);
  const char* both = w + v * kLanes * 4;
  return (Words)(second ? low_half(load<Words>(both)) : load_high_halves(both));
}

template <int Rows, Input I, Format F>
[[gnu::noinline]] void tile(const char* w, const float* x, size_t stride, int words,
                            Lookahead ahead, float* out) {
  constexpr int kStepBytes = kPanel * (kHalfWeights<I, F> ? 4 : 8);
  Floats sums[Rows][kVectors] = {};
  for (RowCursor<Rows> rows(x, stride); rows.first < x + words; w += kStepBytes) {
    ahead.advance<kStepBytes>();
    TT_UNROLL for (int second = 0; second < 2; second++) {
      Words weights[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load_weights<I, F>(w, second, v);
      add_products<I>(sums, weights, rows);
      launder(w), rows.advance();
    }
  }
  store_tile(out, kPanel, sums);
}

// Gives `take` the int16 weights of each pair of inputs in turn.
template <class Take>
TT_INLINE void widen_int8(const char* w, int words, Lookahead ahead, Take take) {
  for (int word = 0; word < words; word += kGroup / 2) {
    Pairs multipliers[kVectors];
    TT_UNROLL for (int v = 0; v < kVectors; v++, w += kLanes) {
      const Words low = load_bytes(w);
      multipliers[v] = (Pairs)(low | low << 16);
    }
    const Pairs* in_memory = multipliers;  // a whole tile leaves no registers for them
    prefetch(ahead.next), ahead.next += kPanel * ahead.step / 64;
    _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; i += 4) {
      ahead.advance<kPanel * 4>();
      TT_UNROLL for (int pair = 0; pair < 2; pair++) {
        launder(in_memory);
        Words weights[kVectors];
        TT_UNROLL for (int v = 0; v < kVectors; v++, w += kLanes * 2) {
          weights[v] = (Words)((Pairs)load_byte_pairs(w) * in_memory[v]);
        }
        take(weights);
        launder(w);
      }
    }
  }
}

template <int Rows, Input I>
[[gnu::noinline]] void int8_tile(const char* w, const float* x, size_t stride, int words,
                                 Lookahead ahead, float* out) {
  Floats sums[Rows][kVectors] = {};
  RowCursor<Rows> rows(x, stride);
  widen_int8(w, words, ahead, [&](const Words(&weights)[kVectors]) __attribute__((always_inline)) {
    add_products<I>(sums, weights, rows);
    rows.advance();
  });
  store_tile(out, kPanel, sums);
}

const char* widened_panel(const char* w, int words, float* scratch) {
  float* to = scratch;
  widen_int8(w, words, {w + kStreamAhead, 64}, [&](const Words(&weights)[kVectors]) {
    TT_UNROLL for (int v = 0; v < kVectors; v++, to += kLanes) store(to, weights[v]);
  });
  return reinterpret_cast<const char*>(scratch);
}

using Tile = void (*)(const char*, const float*, size_t, int, Lookahead, float*);

Tile tile_for(Input input, Format format, int rows) {
  Tile chosen = nullptr;
  with_input(input, [&]<Input I>() {
    with_rows(rows, [&]<int Rows>() {
      if constexpr (I == Input::kFloat) {
        chosen = format == Format::kBf16  ? tile<Rows, I, Format::kBf16>
                 : format == Format::kF16 ? tile<Rows, I, Format::kF16>
                                          : tile<Rows, I, Format::kF32>;
      } else if constexpr (I == Input::kBf16Pairs) {
        chosen = tile<Rows, I, Format::kBf16>;
      } else {
        chosen = format == Format::kInt8 ? int8_tile<Rows, I> : tile<Rows, I, Format::kInt16>;
      }
    });
  });
  return chosen;
}

// Scale, bias, activation, gate and residual, while the sums are still in the nearest cache. Each
// is a loop of its own over the whole tile, so that its vectors overlap in the pipeline.
TT_INLINE void finish_tile(const MatmulJob& job, int panel, int first_row, int rows, float* sums) {
  const int width = job.gated ? kPanel / 2 : kPanel, left = job.outputs - panel * width;
  auto change = [&](int columns, auto function) __attribute__((always_inline)) {
    for (int r = 0; r < rows; r++) {
      for (int c = 0; c < columns; c += kLanes) {
        store(sums + r * kPanel + c, function(load(sums + r * kPanel + c), r, c));
      }
    }
  };
  if (job.scales) {
    const float *by_row = job.row_scales + first_row,
                *by_output = job.scales + size_t(panel) * kPanel;
    change(kPanel, [=](Floats sum, int r, int c) {
      return from_integers(sum) * load(by_output + c) * by_row[r];
    });
  }
  if (const float* bias = job.bias) {
    change(kPanel,
           [=](Floats sum, int, int c) { return sum + load(bias + size_t(panel) * kPanel + c); });
  }
  if (job.activation == Activation::kClampedSwiglu) {
    change(kPanel, [=, limit = splat(job.limit)](Floats sum, int, int c) {
      sum = sum > limit ? limit : sum;
      return c < width ? gated_by(sum, 1.702f * sum) : greater(-limit, sum) + 1.0f;
    });
  } else if (const Activation activation = job.activation; activation != Activation::kNone) {
    change(width, [=](Floats sum, int, int) { return activate(activation, sum); });
  }
  const bool gated = job.gated, accumulate = job.accumulate;
  const size_t stride = job.out_stride;
  float* out = job.out + first_row * stride + panel * width;
  for (int r = 0; r < rows; r++, out += stride, sums += kPanel) {
    for (int c = 0; c < width; c += kLanes) {
      Floats value = load(sums + c);
      if (gated) value *= load(sums + width + c);
      if (accumulate) value += load_some(out + c, left - c);
      store_some(out + c, value, left - c);
    }
  }
}

void matmul_panel(const MatmulJob& job, int panel, int first_row, int num_rows, float* scratch) {
  for (int c = 0; c < kPanel; c += 16) {
    if (job.scales) __builtin_prefetch(job.scales + size_t(panel) * kPanel + c);
    if (job.bias) __builtin_prefetch(job.bias + size_t(panel) * kPanel + c);
  }
  const int words = job.input == Input::kFloat ? job.inputs : job.inputs / 2;
  const int num_tiles = (num_rows + kTileRows - 1) / kTileRows;
  const bool widen = job.format == Format::kInt8 && num_tiles > kInt8Tiles;
  const char* const stored = job.weights + panel * job.panel_bytes;
  const char* const w = widen ? widened_panel(stored, words, scratch) : stored;
  const Format format = widen ? Format::kInt16 : job.format;
  // With several tiles, each fetches its share of the next panel, so memory and arithmetic overlap.
  // A tile moves on by `step` for each line that it reads, and a widened panel has twice the lines.
  const size_t step = ((widen ? 33 : 64) + num_tiles - 1) / num_tiles;
  const size_t share = (widen ? size_t(words) * kPanel * 4 : job.panel_bytes) * step / 64;
  for (int t = 0, row = first_row; t < num_tiles; t++) {
    const int rows = (num_rows + t) / num_tiles;
    const size_t distance = num_tiles == 1 ? kStreamAhead : job.panel_bytes + t * share;
    const Lookahead ahead = {stored + distance, step};
    float* out = job.out + row * job.out_stride + panel * (job.gated ? kPanel / 2 : kPanel);
    for (int r = 0; r < rows; r++) __builtin_prefetch(out + r * job.out_stride, 1);
    alignas(64) float sums[kTileRows * kPanel];
    tile_for(job.input, format, rows)(w, job.x + row * job.x_stride, job.x_stride, words, ahead,
                                      sums);
    finish_tile(job, panel, row, rows, sums);
    row += rows;
  }
}

}  // namespace
}  // namespace tt

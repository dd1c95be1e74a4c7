// Rows times one panel of packed weights.
#pragma once

#include "functions.h"

namespace tt {
namespace {

// How far a panel that is read only once is fetched ahead of its use.
constexpr size_t kStreamAhead = 2048;

// Fetches weights that will be needed soon, a few lines for every pair of inputs.
struct Lookahead {
  const char* next;
  size_t step;  // under 64 where several tiles share the job

  template <int Bytes>
  TT_INLINE void advance() {
    TT_UNROLL for (int line = 0; line < Bytes; line += 64) prefetch(next), next += step;
  }
};

template <Format F>
TT_INLINE Floats load_weights(const char* pair, int half, int v) {
  if constexpr (F == Format::kF32) return load(pair + (half * kPanel + v * kLanes) * 4);
  if constexpr (F == Format::kF16) return load_halves(pair + (half * kPanel + v * kLanes) * 2);
  const char* both = pair + v * kLanes * 4;
  return half ? low_half(load<Words>(both)) : load_high_halves(both);
}

template <int Rows, Format F>
[[gnu::noinline]] void float_tile(const char* w, const float* x, size_t stride, int inputs,
                                  Lookahead ahead, float* out) {
  constexpr int kPairBytes = kPanel * (F == Format::kF32 ? 8 : 4);
  Floats sums[Rows][kVectors] = {};
  for (RowCursor<Rows> rows(x, stride); rows.first < x + inputs; w += kPairBytes) {
    ahead.advance<kPairBytes>();
    TT_UNROLL for (int half = 0; half < 2; half++) {
      Floats weights[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load_weights<F>(w, half, v);
      add_products(sums, weights, rows);
      launder(w), rows.advance();
    }
  }
  store_tile(out, kPanel, sums);
}

template <int Rows>
[[gnu::noinline]] void bf16_tile(const char* w, const float* x, size_t stride, int inputs,
                                 Lookahead ahead, float* out) {
  Floats sums[Rows][kVectors] = {};
  for (const float* end = x + inputs / 2; x < end; x++, w += kPanel * 4) {
    ahead.advance<kPanel * 4>();
    Words weights[kVectors];
    TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Words>(w + v * kLanes * 4);
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      Words pair = splat_word(x + r * stride);
      TT_UNROLL for (int v = 0; v < kVectors; v++) {
        sums[r][v] = fused_bf16_pairs(weights[v], pair, sums[r][v]);
      }
    }
  }
  store_tile(out, kPanel, sums);
}

// Adds one group to `out`. Its sum is exact: 64 * 127 * 32767 fits 32 bits. Were this inlined into
// the loop over groups, GCC would keep the sums on the stack.
template <int Rows, bool Fused>
[[gnu::noinline]] void add_int8_group(const char* group, const float* x, size_t stride,
                                      Lookahead ahead, float* out) {
  const char* w = group + kPanel * 4;
  ahead.advance<kPanel * 4>();
  Ints sums[Rows][kVectors] = {};
  RowCursor<Rows> rows(x, stride);
  _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; i += 4) {
    ahead.advance<kPanel * 4>();
    TT_UNROLL for (int pair = 0; pair < 2; pair++, w += kPanel * 2) {
      Words weights[kVectors];
      TT_UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load_byte_pairs(w + v * kLanes * 2);
      TT_UNROLL for (int r = 0; r < Rows; r++) {
        Words values = splat_word(rows.row(r));
        TT_UNROLL for (int v = 0; v < kVectors; v++) {
          sums[r][v] = Fused ? fused_int_pairs(weights[v], values, sums[r][v])
                             : add_int_pairs(weights[v], values, sums[r][v]);
        }
      }
      launder(w), rows.advance();
    }
  }
  TT_UNROLL for (int v = 0; v < kVectors; v++) {
    const Floats scales = load(group + v * kLanes * 4);
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      float* sum = out + r * kPanel + v * kLanes;
      store(sum, fused(__builtin_convertvector(sums[r][v], Floats), scales, load(sum)));
    }
  }
}

template <int Rows, bool Fused>
void int8_tile(const char* w, const float* x, size_t stride, int inputs, Lookahead ahead,
               float* out) {
  constexpr int kGroupBytes = kPanel * (4 + kGroup);
  TT_UNROLL for (int i = 0; i < Rows * kPanel; i += kLanes) store(out + i, Floats{});
  for (int i = 0; i < inputs; i += kGroup, w += kGroupBytes) {
    add_int8_group<Rows, Fused>(w, x + i / 2, stride, ahead, out);
    ahead.next += kGroupBytes / 64 * ahead.step;
  }
}

using Tile = void (*)(const char*, const float*, size_t, int, Lookahead, float*);

template <int Rows>
Tile tile_for(const MatmulJob& job) {
  if constexpr (kLanes == 16) {
    if (job.input == Input::kBf16Pairs) return bf16_tile<Rows>;
    if (job.input == Input::kInt16Fused) return int8_tile<Rows, true>;
  }
  if (job.format == Format::kInt8) return int8_tile<Rows, false>;
  if (job.format == Format::kBf16) return float_tile<Rows, Format::kBf16>;
  if (job.format == Format::kF16) return float_tile<Rows, Format::kF16>;
  return float_tile<Rows, Format::kF32>;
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
  if (const float* scales = job.row_scales; job.format == Format::kInt8) {
    change(kPanel, [=](Floats sum, int r, int) { return sum * scales[first_row + r]; });
  }
  if (const float* bias = job.bias) {
    change(kPanel,
           [=](Floats sum, int, int c) { return sum + load(bias + size_t(panel) * kPanel + c); });
  }
  if (const Activation activation = job.activation; activation != Activation::kNone) {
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

void matmul_panel(const MatmulJob& job, int panel, int first_row, int num_rows) {
  const char* w = job.weights + panel * job.panel_bytes;
  const int num_tiles = (num_rows + kTileRows - 1) / kTileRows;
  // With several tiles, each fetches its share of the next panel, so memory and arithmetic overlap.
  const size_t step = (64 + num_tiles - 1) / num_tiles;
  for (int t = 0, row = first_row; t < num_tiles; t++) {
    const int rows = (num_rows + t) / num_tiles;
    const size_t ahead = num_tiles == 1 ? kStreamAhead : job.panel_bytes * (64 + t * step) / 64;
    const float* x = job.x + row * job.x_stride;
    float* out = job.out + row * job.out_stride + panel * (job.gated ? kPanel / 2 : kPanel);
    for (int r = 0; r < rows; r++) __builtin_prefetch(out + r * job.out_stride, 1);
    alignas(64) float sums[kTileRows * kPanel];
    with_rows(rows, [&]<int Rows>() {
      tile_for<Rows>(job)(w, x, job.x_stride, job.inputs, {w + ahead, step}, sums);
    });
    finish_tile(job, panel, row, rows, sums);
    row += rows;
  }
}

TT_INLINE Words round_to_bf16(Floats x) {
  Words bits = (Words)x;
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u : 0x7fc00000u + Words{};
}

// `x` is zero from its width up to a multiple of kGroup, so whole vectors may be read.
float prepare_row(Input input, const float* x, int n, float* out) {
  if (input == Input::kRounded) {
    for (int i = 0; i < n; i += kLanes) store(out + i, round_to_bf16(load(x + i)));
    return 1;
  }
  if (input == Input::kBf16Pairs) {
    for (int i = 0; i < n; i += kLanes) {
      Shorts halves = __builtin_convertvector((Ints)round_to_bf16(load(x + i)) >> 16, Shorts);
      store(out + i / 2, halves);
    }
    for (int i = 0; i < n / 2; i += kLanes) {
      Words pairs = load<Words>(out + i);
      store(out + i, pairs << 16 | pairs >> 16);
    }
    return 1;
  }
  Floats peaks = splat(1e-30f), faults = {};
  for (int i = 0; i < n; i += kLanes) {
    peaks = greater(magnitude(load(x + i)), peaks);
    faults += load(x + i) * 0.0f;  // NaN for anything that is not finite
  }
  const float peak = greatest(peaks), inverse = 32767 / peak;
  for (int i = 0; i < n; i += kLanes) {
    Ints rounded = (Ints)(load(x + i) * inverse + kRounder);
    store(out + i / 2, __builtin_convertvector(rounded, Shorts));
  }
  float scale = peak / 32767;
  for (int i = 0; i < kLanes; i++) scale += faults[i];
  return scale;
}

}  // namespace
}  // namespace tt

// What most kernels begin with.
#pragma once

#include "common/functions.h"
#include "cuda/arguments.h"

namespace tt {
namespace {

constexpr int kRowThreads = 256;  // in a block of a kernel that works along rows

TT_INLINE float* row_of(const View& view, int row) { return view.data + row * view.stride; }

// In such a kernel, a block's x is its row, and its y counts along the row.
TT_INLINE float* own_row(const View& view) { return row_of(view, block_index().x); }
TT_INLINE int own_column() { return block_index().y * kRowThreads + thread_index(); }

TT_INLINE void write(float& out, float value, bool accumulate) {
  out = accumulate ? value + out : value;
}

// The integer nearest to x * inverse, which must fit 16 bits.
TT_INLINE int round_to_int16(float x, float inverse) {
  return int16_t(to_bits(fused(x, inverse, kRounder)));
}

// By each half of a warp, for its own vector.
TT_INLINE Int16Scale int16_scale_of(const float* x, int n, float length) {
  return int16_scale(sum_over(n, [=](int i) { return x[i] * x[i]; }), length);
}

}  // namespace
}  // namespace tt

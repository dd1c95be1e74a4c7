// The thin matmuls of adapters. A panel is too wide for them, and its groups of inputs too long.
#pragma once

#include "simd.h"
#include "strip_job.h"

namespace tt {
namespace {

// Enough sums in flight to keep the multipliers busy.
constexpr int kStripSums = kLanes == 16 ? 16 : 8;
constexpr int kStripLookahead = 4096;  // bytes

template <Scalar kScalar>
TT_INLINE Floats load_scalars(const char* from) {
  if constexpr (kScalar == Scalar::kF32) return load(from);
  if constexpr (kScalar == Scalar::kF16) return load_halves(from);
#if defined(TT_AVX2)
  return low_half((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return low_half((Words) __builtin_convertvector(load<Shorts>(from), Ints));
#endif
}

// Each output is one chain of multiply-adds in the order of its inputs, whatever the tile.
template <Scalar kScalar, int kRows, int kStrips>
TT_INLINE void strip_tile(const StripJob& job, int column, const int* rows) {
  constexpr size_t kLineSize = kBlock * (kScalar == Scalar::kF32 ? 4 : 2);
  const Strips matrix = *job.matrix;
  const size_t strip_size = matrix.inputs * kLineSize;
  const char* line = matrix.data + column / kBlock * strip_size;
  const float* x[kRows];
  TT_UNROLL for (int r = 0; r < kRows; r++) x[r] = job.x + rows[r] * job.x_stride;
  Floats sums[kRows][kStrips * kParts] = {};
  for (int i = 0; i < matrix.inputs; i++, line += kLineSize) {
    TT_UNROLL for (int v = 0; v < kStrips * kParts; v++) {
      const char* at = line + v / kParts * strip_size + v % kParts * kLineSize / kParts;
      if (v % kParts == 0) prefetch(at + kStripLookahead);
      const Floats weights = load_scalars<kScalar>(at);
      TT_UNROLL for (int r = 0; r < kRows; r++) {
        sums[r][v] = add_product(splat(x[r][i]), weights, sums[r][v]);
      }
    }
  }
  TT_UNROLL for (int r = 0; r < kRows; r++) {
    float* out = job.out + rows[r] * job.out_stride;
    TT_UNROLL for (int v = 0; v < kStrips * kParts; v++) {
      const int at = column + v * kLanes;
      const Floats sum = matrix.bias ? sums[r][v] + load(matrix.bias + at) : sums[r][v];
      store_some(out + at, sum * matrix.scale, matrix.outputs - at);
    }
  }
}

// Takes rows from `first` in tiles of kRows, and returns the first that is left.
template <Scalar kScalar, int kRows>
int multiply_rows(const StripJob& job, int first) {
  constexpr int kFitting = kStripSums / (kRows * kParts);
  constexpr int kStrips = kFitting < 1 ? 1 : kFitting > 4 ? 4 : kFitting;
  for (; first + kRows <= job.num_rows; first += kRows) {
    int column = job.first_column;
    for (; kStrips > 1 && column + kStrips * kBlock <= job.end_column; column += kStrips * kBlock) {
      strip_tile<kScalar, kRows, kStrips>(job, column, job.rows + first);
    }
    for (; column < job.end_column; column += kBlock) {
      strip_tile<kScalar, kRows, 1>(job, column, job.rows + first);
    }
  }
  return first;
}

template <Scalar kScalar>
void multiply_strips_of(const StripJob& job) {
  int row = 0;
  if constexpr (kParts == 1) row = multiply_rows<kScalar, 8>(job, row);
  row = multiply_rows<kScalar, 4>(job, row);
  row = multiply_rows<kScalar, 2>(job, row);
  multiply_rows<kScalar, 1>(job, row);
}

void multiply_strips(const StripJob& job) {
  if (job.matrix->scalar == Scalar::kF32) return multiply_strips_of<Scalar::kF32>(job);
  if (job.matrix->scalar == Scalar::kF16) return multiply_strips_of<Scalar::kF16>(job);
  multiply_strips_of<Scalar::kBf16>(job);
}

}  // namespace
}  // namespace tt

// The thin matmuls of adapters. A panel is too wide for them, and its groups of inputs too long.
#pragma once

#include "simd.h"
#include "strip_job.h"

namespace tt {
namespace {

constexpr int kStripRows = 4;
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
template <Scalar kScalar, int kRows>
TT_INLINE void multiply_strip(const StripJob& job, int column, const int* rows) {
  constexpr size_t kSize = kScalar == Scalar::kF32 ? 4 : 2;
  const Strips& matrix = *job.matrix;
  const char* line = matrix.data + size_t(column) * matrix.inputs * kSize;
  const float* x[kRows];
  TT_UNROLL for (int r = 0; r < kRows; r++) x[r] = job.x + rows[r] * job.x_stride;
  Floats sums[kRows][kParts] = {};
  for (int i = 0; i < matrix.inputs; i++, line += kBlock * kSize) {
    prefetch(line + kStripLookahead);
    TT_UNROLL for (int p = 0; p < kParts; p++) {
      const Floats weights = load_scalars<kScalar>(line + p * kLanes * kSize);
      TT_UNROLL for (int r = 0; r < kRows; r++) {
        sums[r][p] = add_product(splat(x[r][i]), weights, sums[r][p]);
      }
    }
  }
  TT_UNROLL for (int p = 0; p < kParts; p++) {
    const int at = column + p * kLanes, count = matrix.outputs - at;
    TT_UNROLL for (int r = 0; r < kRows; r++) {
      const Floats sum = matrix.bias ? sums[r][p] + load(matrix.bias + at) : sums[r][p];
      store_some(job.out + rows[r] * job.out_stride + at, sum * matrix.scale, count);
    }
  }
}

template <Scalar kScalar>
void multiply_strips_of(const StripJob& job) {
  int r = 0;
  for (; r + kStripRows <= job.num_rows; r += kStripRows) {
    for (int column = job.first_column; column < job.end_column; column += kBlock) {
      multiply_strip<kScalar, kStripRows>(job, column, job.rows + r);
    }
  }
  for (; r < job.num_rows; r++) {
    for (int column = job.first_column; column < job.end_column; column += kBlock) {
      multiply_strip<kScalar, 1>(job, column, job.rows + r);
    }
  }
}

void multiply_strips(const StripJob& job) {
  if (job.matrix->scalar == Scalar::kF32) return multiply_strips_of<Scalar::kF32>(job);
  if (job.matrix->scalar == Scalar::kF16) return multiply_strips_of<Scalar::kF16>(job);
  multiply_strips_of<Scalar::kBf16>(job);
}

}  // namespace
}  // namespace tt

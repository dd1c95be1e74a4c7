// The fastest that this CPU can multiply and read, against which the benchmark states its rates.
#pragma once

#include "simd.h"

namespace tt {
namespace {

template <bool Bf16>
double spin(int steps) {
  constexpr int kSums = kTileRows * kVectors;
  volatile float unknown = 1;
  const Floats factor = splat(unknown);
  Floats sums[kSums];
  TT_UNROLL for (int i = 0; i < kSums; i++) sums[i] = splat(unknown);
  for (int step = 0; step < steps; step++) {
    _Pragma("GCC unroll 24") for (Floats& sum : sums) {
      sum = Bf16 ? fused_bf16_pairs((Words)factor, (Words)factor, sum) : fused(factor, factor, sum);
    }
  }
  _Pragma("GCC unroll 24") for (Floats sum : sums) unknown = sum[0];
  return double(steps) * kSums * kLanes * (Bf16 ? 4 : 2);
}

double spin_arithmetic(int steps, bool bf16) {
  return bf16 ? spin<true>(steps) : spin<false>(steps);
}

void read_memory(const char* data, size_t bytes) {
  Words seen = {};
  for (size_t line = 0; line < bytes; line += 64) {
    prefetch(data + line + 4096);
    TT_UNROLL for (size_t i = 0; i < 64; i += sizeof seen) seen |= load<Words>(data + line + i);
  }
  asm volatile("" : : "m"(seen));
}

}  // namespace
}  // namespace tt

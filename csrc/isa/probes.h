// The fastest that this CPU can multiply and read, against which the benchmark states its rates.
#pragma once

#include "simd.h"

namespace tt {
namespace {

template <Input I>
double spin(int steps) {
  constexpr int kSums = kTileRows * kVectors;
  volatile float unknown = 1;
  const Floats factor = splat(unknown);
  const Words pairs = (Words)factor;
  Floats sums[kSums];
  for (Floats& sum : sums) sum = splat(unknown);
  for (int step = 0; step < steps; step++) {
    _Pragma("GCC unroll 24") for (Floats& sum : sums) {
      if constexpr (I == Input::kFloat) add_product(sum, factor, factor);
      if constexpr (I == Input::kBf16Pairs) sum = fused_bf16_pairs(pairs, pairs, sum);
      if constexpr (I == Input::kInt16) sum = (Floats)add_int_pairs(pairs, pairs, (Ints)sum);
      if constexpr (I == Input::kInt16Fused) sum = (Floats)fused_int_pairs(pairs, pairs, (Ints)sum);
    }
  }
  _Pragma("GCC unroll 24") for (Floats sum : sums) unknown = sum[0];
  return double(steps) * kSums * kLanes * (I == Input::kFloat ? 1 : 2);
}

double spin_arithmetic(Input input, int steps) {
  if (input == Input::kBf16Pairs) return spin<Input::kBf16Pairs>(steps);
  if (input == Input::kInt16) return spin<Input::kInt16>(steps);
  if (input == Input::kInt16Fused) return spin<Input::kInt16Fused>(steps);
  return spin<Input::kFloat>(steps);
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

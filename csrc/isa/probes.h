// The fastest that this CPU can multiply and read, against which the benchmark states its rates.
#pragma once

#include "simd.h"

namespace tt {
namespace {

template <class Sum, class Add>
double spin(int steps, int products_per_lane, Add add) {
  constexpr int kSums = kTileRows * kVectors;
  volatile float unknown = 1;
  const Words factor = (Words)splat(unknown);
  Sum sums[kSums];
  _Pragma("GCC unroll 24") for (Sum& sum : sums) sum = (Sum)splat(unknown);
  for (int step = 0; step < steps; step++) {
    _Pragma("GCC unroll 24") for (Sum& sum : sums) sum = add(factor, sum);
  }
  _Pragma("GCC unroll 24") for (Sum sum : sums) unknown = ((Floats)sum)[0];
  return double(steps) * kSums * kLanes * products_per_lane;
}

double spin_arithmetic(Input input, int steps) {
  switch (input) {
    case Input::kBf16Pairs:
      return spin<Floats>(steps, 2,
                          [](Words x, Floats sum) { return fused_bf16_pairs(x, x, sum); });
    case Input::kInt16:
      return spin<Ints>(steps, 2, [](Words x, Ints sum) { return add_int_pairs(x, x, sum); });
    case Input::kInt16Fused:
      return spin<Ints>(steps, 2, [](Words x, Ints sum) { return fused_int_pairs(x, x, sum); });
    default:
      return spin<Floats>(
          steps, 1, [](Words x, Floats sum) { return add_product((Floats)x, (Floats)x, sum); });
  }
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

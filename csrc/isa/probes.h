// The fastest that this CPU can multiply and read, against which the benchmark states its rates.
#pragma once

#include "tile.h"

namespace tt {
namespace {

double spin_arithmetic(Input input, int steps) {
  constexpr int kSums = kTileRows * kVectors;
  with_input(input, [=]<Input I>() {
    volatile float unknown = 1;
    const Words factor = (Words)splat(unknown);
    Floats sums[kSums];
    _Pragma("GCC unroll 24") for (Floats& sum : sums) sum = splat(unknown);
    for (int step = 0; step < steps; step++) {
      _Pragma("GCC unroll 24") for (Floats& sum : sums) sum = multiply_add<I>(factor, factor, sum);
    }
    _Pragma("GCC unroll 24") for (Floats sum : sums) unknown = sum[0];
  });
  return double(steps) * kSums * kLanes * (input == Input::kFloat ? 1 : 2);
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

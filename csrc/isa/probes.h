// The fastest that this CPU can multiply and read, against which the benchmark states its rates.
#pragma once

#include "bytes.h"
#include "tile.h"

namespace tt {
namespace {

constexpr int kSpunSums = kTileRows * kVectors;

template <class MultiplyAdd>
TT_INLINE void spin(int steps, MultiplyAdd multiply_add) {
  volatile float unknown = 1;
  const Words factor = (Words)splat(unknown);
  Floats sums[kSpunSums];
  _Pragma("GCC unroll 24") for (Floats& sum : sums) sum = splat(unknown);
  // Unrolled, so that the loop's own instructions take no share of the time.
  for (int step = 0; step < steps; step += 8) {
    TT_UNROLL for (int i = 0; i < 8; i++) {
      _Pragma("GCC unroll 24") for (Floats& sum : sums) sum = multiply_add(factor, sum);
    }
  }
  _Pragma("GCC unroll 24") for (Floats sum : sums) unknown = sum[0];
}

double spin_arithmetic(Input input, int steps) {
  if (input == Input::kInt8Fused) {
    spin(steps,
         [](Words x, Floats sum) TT_LAMBDA { return (Floats)fused_bytes(x, x, (Words)sum); });
  } else if (input == Input::kInt8) {
    spin(steps, [](Words x, Floats sum) TT_LAMBDA {
      return (Floats)((UnsignedPairs)sum + multiply_bytes((Words)sum, x));
    });
  } else {
    with_input(input, [=]<Input I>() {
      spin(steps, [](Words x, Floats sum) TT_LAMBDA { return multiply_add<I>(x, x, sum); });
    });
  }
  return double(steps) * kSpunSums * kLanes *
         (takes_bytes(input)       ? 4
          : input == Input::kFloat ? 1
                                   : 2);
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

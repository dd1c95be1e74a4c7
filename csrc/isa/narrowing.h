// Rows of floats, rounded to 16 bits or to 8.
#pragma once

#include "common/functions.h"
#include "common/quantized.h"

namespace tt {
namespace {

TT_INLINE void round_to_int16(const float* x, int n, float inverse, void* out) {
  auto rounded = [=](int first, int count) __attribute__((always_inline)) {
    Floats parts[kParts];
    TT_UNROLL for (int p = 0; p < kParts; p++) {
      const Floats values = load_some(x + first + p * kLanes, count - p * kLanes);
      parts[p] = fused(values, splat(inverse), splat(kRounder));
    }
    return low_halves(parts);
  };
  int i = 0;
  for (; i + kBlock <= n; i += kBlock) store(static_cast<int16_t*>(out) + i, rounded(i, kBlock));
  if (i < n) {
    const Sixteen rest = rounded(i, n - i);
    __builtin_memcpy(static_cast<int16_t*>(out) + i, &rest, (n - i + 1) / 2 * sizeof(uint32_t));
  }
}

TT_INLINE float sum_of_squares(const float* x, int n) {
  return sum_over(n, [&](int i, int count) {
    const Floats values = load_some(x + i, count);
    return values * values;
  });
}

inline float to_int16(const float* x, int n, float length, void* out) {
  const Int16Scale by = int16_scale(sum_of_squares(x, n), length);
  round_to_int16(x, n, by.inverse, out);
  return by.scale;
}

TT_INLINE Words round_to_bf16(Floats x) {
  Words bits = (Words)x;
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : 0x7fc0u + Words{};
}

// Both rows have room up to a multiple of kGroup, so whole vectors may be read and written.
inline void to_bf16_pairs(const float* x, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    store(out + i / 2, __builtin_convertvector(round_to_bf16(load(x + i)), Shorts));
  }
  for (int i = 0; i < n / 2; i += kLanes) {
    Words pairs = load<Words>(out + i);
    store(out + i, pairs << 16 | pairs >> 16);
  }
}

// Writes a group's x / scale + zero_point as the nearest bytes. `totals` gets each half's sum of
// the rounded x / scale.
TT_INLINE void to_bytes(const float* x, float scale, int zero_point, void* out,
                        float (&totals)[2]) {
  typedef uint8_t SixteenBytes __attribute__((vector_size(kBlock)));
  const float inverse = 1 / scale, rounder = kRounder + zero_point;
  TT_UNROLL for (int half = 0; half < 2; half++, x += kBlock) {
    Floats parts[kParts];
    TT_UNROLL for (int p = 0; p < kParts; p++) parts[p] = load(x + p * kLanes) * inverse + rounder;
    store(static_cast<char*>(out) + half * kBlock,
          __builtin_convertvector(low_halves(parts), SixteenBytes));
    TT_UNROLL for (Floats& part : parts) part -= rounder;
    totals[half] = total(parts);
  }
}

}  // namespace
}  // namespace tt

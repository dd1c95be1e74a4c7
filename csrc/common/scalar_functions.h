// Functions of single numbers, built from exactly rounded operations, so that every machine gives
// the same bits.
#pragma once

#include "common/numbers.h"

namespace tt {

// What multiplies the logits, as a normal and finite float.
inline float scale_of(double temperature) {
  constexpr double kSmallest = 0x1p-126, kLargest = 0x1.fffffep127;
  const double scale = 1 / temperature;
  return scale < kSmallest ? kSmallest : scale > kLargest ? kLargest : scale;
}

// An expert's claim to be chosen. A NaN counts as the best, so that it spoils its row.
inline float expert_merit(const float* scores, const float* bias, int expert) {
  const float merit = bias ? scores[expert] + bias[expert] : scores[expert];
  return merit == merit ? merit : __builtin_bit_cast(float, 0x7f800000u);
}

// For finite x > 0 that is not subnormal.
inline double logarithm(double x) {
  constexpr double kRootOfTwo = 0x1.6a09e667f3bcdp0, kLogOfTwo = 0x1.62e42fefa39efp-1;
  const uint64_t bits = __builtin_bit_cast(uint64_t, x);
  int exponent = int(bits >> 52) - 1022;
  double fraction = __builtin_bit_cast(double, bits << 12 >> 12 | uint64_t(1022) << 52);
  if (fraction < 1 / kRootOfTwo) fraction *= 2, exponent--;
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;  // of artanh(z) / z
  for (int n = 21; n > 0; n -= 2) series = series * z * z + 1.0 / n;
  return 2 * z * series + exponent * kLogOfTwo;
}

inline float scale_at_position(int position, float beta, int period) {
  return 1 + beta * float(logarithm(1 + position / period));
}

struct CosSin {
  double cos, sin;
};

// Within 1e-9 for angles up to a few million, and defined up to 1e15.
inline CosSin cos_sin(double angle) {
  constexpr double kQuarterTurn = 0x1.921fb54442d18p0, kRounder = 0x1.8p52;
  const double turns = angle / kQuarterTurn + kRounder - kRounder;
  const double r = angle - turns * kQuarterTurn;
  double cos = 1, sin = 1;
  for (int n = 12; n > 0; n -= 2) {
    cos = 1 - cos * r * r * (1.0 / (n * (n - 1)));
    sin = 1 - sin * r * r * (1.0 / (n * (n + 1)));
  }
  sin *= r;
  switch (int64_t(turns) & 3) {
    case 0:
      return {cos, sin};
    case 1:
      return {-sin, cos};
    case 2:
      return {-cos, -sin};
    default:
      return {sin, -cos};
  }
}

}  // namespace tt

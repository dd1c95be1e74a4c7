// Double-precision functions built from the four exactly rounded operations, so that every machine
// gives the same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace tt {

// For finite x > 0.
inline double logarithm(double x) {
  int exponent;
  double fraction = std::frexp(x, &exponent);
  if (fraction < 1 / std::numbers::sqrt2) fraction *= 2, exponent--;
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;  // of artanh(z) / z
  for (int n = 21; n > 0; n -= 2) series = series * z * z + 1.0 / n;
  return 2 * z * series + exponent * std::numbers::ln2;
}

struct CosSin {
  double cos, sin;
};

// Within 1e-9 for angles up to a few million, and defined up to 1e15.
inline CosSin cos_sin(double angle) {
  constexpr double kQuarterTurn = std::numbers::pi / 2, kRounder = 0x1.8p52;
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

// Elementary functions of our own: a C library's differ in the last bit from machine to machine.
#pragma once

#include "simd.h"

namespace tt {
namespace {

// Adding this leaves a float's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// For x <= 88, within 2e-7 relative. Below -80 it is 0, which keeps slow subnormals out of sums.
TT_INLINE Floats exponential(Floats x) {
  Floats rounded = fused(x, splat(1.44269504f), splat(kRounder + 127));
  Floats n = rounded - (kRounder + 127);
  Floats r = fused(n, splat(-0x1.62e4p-1f), x);  // ln 2 in two parts, the first exact
  r = fused(n, splat(-0x1.7f7d1cp-20f), r);
  Floats series = fused(splat(1.0f / 720), r, splat(1.0f / 120));
  series = fused(series, r, splat(1.0f / 24));
  series = fused(series, r, splat(1.0f / 6));
  series = fused(series, r, splat(0.5f));
  series = fused(series, r, splat(1));
  series = fused(series, r, splat(1));
  return x < -80.0f ? Floats{} : series * (Floats)((Words)rounded << 23);
}

// x * sigmoid(gate)
TT_INLINE Floats gated_by(Floats x, Floats gate) {
  return x / (1.0f + exponential(-greater(splat(-60), gate)));
}

TT_INLINE Floats softcapped(Floats x, float cap) {
  Floats e = exponential(magnitude(x) * (-2 / cap));
  Floats capped = (1.0f - e) / (1.0f + e) * cap;
  return x < 0.0f ? -capped : capped;
}

// The normal tail comes from formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
TT_INLINE Floats gelu(Floats x) {
  Floats z = magnitude(x) * 0.70710678f;
  Floats t = 1.0f / fused(z, splat(0.3275911f), splat(1));
  Floats series = fused(splat(1.061405429f), t, splat(-1.453152027f));
  series = fused(series, t, splat(1.421413741f));
  series = fused(series, t, splat(-0.284496736f));
  series = fused(series, t, splat(0.254829592f));
  Floats tail = 0.5f * series * t * exponential(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

TT_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kRelu:
      return greater(Floats{}, x);
    case Activation::kSilu:
      return gated_by(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is sigmoid(2u)
      return gated_by(x, 1.59576912f * fused(0.044715f * x, x * x, x));
    default:
      return x;
  }
}

}  // namespace
}  // namespace tt

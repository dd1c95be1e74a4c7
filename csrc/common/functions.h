// Elementary functions of our own: a C library's differ in the last bit from machine to machine.
#pragma once

// `Floats` and `Words` are vectors on a CPU, and single numbers on a GPU.
#ifdef TT_LANES
#include "isa/simd.h"
#else
#include "cuda/primitives.h"
#endif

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
  return x < -80.0f ? Floats{} : series * from_bits(to_bits(rounded) << 23);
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

// The two factors of kClampedSwiglu.
TT_INLINE Floats clamped_gate(Floats gate, Floats limit) {
  gate = gate > limit ? limit : gate;
  return gated_by(gate, 1.702f * gate);
}
TT_INLINE Floats clamped_up(Floats up, Floats limit) {
  return greater(-limit, up > limit ? limit : up) + 1.0f;
}

// For a gate other than kNone.
TT_INLINE Floats opened(Gate gate, Floats x) {
  if (gate == Gate::kGeluTanh) return activate(Activation::kGeluTanh, x);
  return gated_by(gate == Gate::kSilu ? x : splat(1), x);
}

// log(1 + e) is 2 artanh(e / (2 + e)), whose series is within 1e-8 here for e <= 1.
TT_INLINE Floats softplus(Floats x) {
  const Floats e = exponential(-magnitude(x)), z = e / (2.0f + e);
  Floats series = {};
  for (int n = 15; n > 0; n -= 2) series = fused(series, z * z, splat(1.0f / n));
  return greater(Floats{}, x) + 2.0f * z * series;
}

// What the delta rule's state is multiplied by.
TT_INLINE Floats decay_of(Floats x, Floats rate) {
  const Floats log_decay = -rate * softplus(x);
  // A smaller decay changes no sum, and would fill the state with slow subnormals.
  return log_decay < -40.0f ? Floats{} : exponential(log_decay);
}

// The factors that put a running softmax and the next segment's on one scale.
struct Rescale {
  Floats kept, added;
};

// `tail` is the running softmax's greatest score and its sum of weights.
TT_INLINE Rescale merge_totals(float* tail, float peak, float sum) {
  const bool rises = !(peak <= tail[0]);
  const Floats shrink = exponential(splat(rises ? tail[0] - peak : peak - tail[0])), one = splat(1);
  const Rescale by = rises ? Rescale{shrink, one} : Rescale{one, shrink};
  if (rises) tail[0] = peak;
  tail[1] = tail[1] * first_lane(by.kept) + sum * first_lane(by.added);
  return by;
}

// A vector is multiplied by `inverse` and rounded to int16. `scale` takes it back.
struct Int16Scale {
  float scale, inverse;
};

// `squares` is the sum of the vector's squares. If it is not finite, neither is the scale.
TT_INLINE Int16Scale int16_scale(float squares, float length) {
  // This keeps the scale of a row of zeros finite, and outweighs any squares that underflow.
  constexpr float kLeastSquares = 1e-30f;
  const float norm = square_root(squares + kLeastSquares);
  return {norm * (1 / length), length / norm};
}

// The scale that fits `Count` floats into signed bytes. It is not finite if one of them is not.
template <int Count>
TT_INLINE float byte_scale(const float* x) {
  int32_t peak = __builtin_bit_cast(int32_t, 1e-30f);  // as integers, NaNs are the greatest
  for (int i = 0; i < Count; i++) peak = most(peak, load<int32_t>(x + i) & 0x7fffffff);
  return __builtin_bit_cast(float, peak) * (1.0f / 127);
}

}  // namespace
}  // namespace tt

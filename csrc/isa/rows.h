// Operations on one row: norms, rotation, gates, and the statistics of logits.
#pragma once

#include "common/functions.h"

namespace tt {
namespace {

void norm(float* out, const float* x, int n, const float* weight, const float* bias, float eps,
          bool center, bool accumulate) {
  const float mean =
      center ? sum_over(n, [&](int i, int count) { return load_some(x + i, count); }) / n : 0;
  const float squares = sum_over(n, [&](int i, int count) {
    Floats centered = load_some(x + i, count, mean) - mean;
    return centered * centered;
  });
  const float inverse = 1 / square_root(squares / n + eps);
  for (int i = 0; i < n; i += kLanes) {
    Floats value = (load_some(x + i, n - i) - mean) * inverse * load_some(weight + i, n - i);
    if (bias) value += load_some(bias + i, n - i);
    if (accumulate) value += load_some(out + i, n - i);
    store_some(out + i, value, n - i);
  }
}

void rotate(float* head, const float* cos_sin, int half) {
  for (int i = 0; i < half; i += kLanes) {
    Floats a = load_some(head + i, half - i), b = load_some(head + half + i, half - i);
    Floats cos = load_some(cos_sin + i, half - i), sin = load_some(cos_sin + half + i, half - i);
    store_some(head + i, a * cos - b * sin, half - i);
    store_some(head + half + i, b * cos + a * sin, half - i);
  }
}

void softcap(float* x, int n, float cap) {
  for (int i = 0; i < n; i += kLanes) {
    store_some(x + i, softcapped(load_some(x + i, n - i), cap), n - i);
  }
}

void add(float* out, const float* x, int n, float scale, bool accumulate) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = load_some(x + i, n - i) * scale;
    store_some(out + i, accumulate ? value + load_some(out + i, n - i) : value, n - i);
  }
}

void multiply(float* x, const float* by, int n) {
  for (int i = 0; i < n; i += kLanes) {
    store_some(x + i, load_some(x + i, n - i) * load_some(by + i, n - i), n - i);
  }
}

void activate_gate(float* x, int n, Gate gate) {
  for (int i = 0; i < n && gate != Gate::kNone; i += kLanes) {
    store_some(x + i, opened(gate, load_some(x + i, n - i)), n - i);
  }
}

float maximum(const float* x, int n) {
  Floats peaks = splat(-kInfinity);
  Ints faults = {};
  for (int i = 0; i < n; i += kLanes) {
    Floats value = load_some(x + i, n - i, -kInfinity);
    peaks = greater(peaks, value);
    faults |= value != value;
  }
  for (int i = 0; i < kLanes; i++) {
    if (faults[i]) return __builtin_nanf("");
  }
  return greatest(peaks);
}

float exp_sum(const float* x, int n, float shift, float scale, float* out) {
  return sum_over(n, [&](int i, int count) {
    Floats terms = exponential((load_some(x + i, count, -kInfinity) - shift) * scale);
    if (out) store_some(out + i, terms, count);
    return terms;
  });
}

int count_at_least(const float* x, int n, float bound) {
  Ints counts = {};
  int i = 0, count = 0;
  for (; i + kLanes <= n; i += kLanes) counts -= load(x + i) >= bound;
  for (; i < n; i++) count += x[i] >= bound;
  for (int lane = 0; lane < kLanes; lane++) count += counts[lane];
  return count;
}

int find_at_least(const float* x, int from, int n, float bound) {
  while (from + kLanes <= n && !any_at_least(load(x + from), splat(bound))) from += kLanes;
  while (from < n && !(x[from] >= bound)) from++;
  return from;
}

}  // namespace
}  // namespace tt

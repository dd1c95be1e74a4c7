// All that the kernels ask of a GPU. primitives_emulated.h has a twin of each for the host.
//
// A warp-wide primitive must be reached by all 32 lanes, and a barrier by all of a block's threads.
#pragma once

#include "common/numbers.h"

#ifdef __CUDACC_RTC__
#include "cuda/primitives_device.h"
#else
#include "cuda/primitives_emulated.h"
#endif

namespace tt {
namespace {

constexpr int kWarp = 32;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000u);

// The names that common/ uses, where a CPU has vectors.
using Floats = float;
using Words = uint32_t;
TT_INLINE float splat(float x) { return x; }
TT_INLINE float first_lane(float x) { return x; }

TT_INLINE int least(int a, int b) { return a < b ? a : b; }
TT_INLINE int most(int a, int b) { return a > b ? a : b; }
constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }
TT_INLINE float greater(float a, float b) { return a > b ? a : b; }
TT_INLINE float magnitude(float x) { return from_bits(to_bits(x) & 0x7fffffffu); }

// The address must be a multiple of the type's alignment, as must that of any access on a GPU.
template <class T>
TT_INLINE T load(const void* from) {
  return *static_cast<const T*>(from);
}

// Stops the compiler from moving earlier loads down to their first use.
TT_INLINE void keep_loads_here() { asm volatile("" ::: "memory"); }

// Hides where a number came from, so that nothing made of it is kept in registers ahead of time.
TT_INLINE int laundered(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Numbers that one instruction reads or writes.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T at[Count];
};

TT_INLINE float shuffle_xor(float x, int mask) { return from_bits(shuffle_xor(to_bits(x), mask)); }

// Each half of a warp is the 16 logical lanes of a reduction. This is isa/simd.h's fixed tree.
TT_INLINE float total(float lane_sum) {
  TT_UNROLL for (int mask = 8; mask > 0; mask /= 2) lane_sum += shuffle_xor(lane_sum, mask);
  return lane_sum;
}

TT_INLINE float greatest(float x) {
  TT_UNROLL for (int mask = 8; mask > 0; mask /= 2) x = greater(x, shuffle_xor(x, mask));
  return x;
}

// Each half of a warp sums term(i) for its own i below its own n.
template <class Term>
TT_INLINE float sum_over(int n, Term term) {
  float sum = 0;
  TT_UNROLL_BY(16) for (int i = thread_index() % kBlock; i < n; i += kBlock) sum += term(i);
  return total(sum);
}

}  // namespace
}  // namespace tt

// The host's twin of each primitive. primitives_device.h says what they do.
#pragma once

#include "cuda/emulator.h"

#define TT_INLINE inline
#define TT_UNROLL
#define TT_UNROLL_BY(count)

#define TT_SHARED(Type, name) \
  Type& name = *static_cast<Type*>(emulator::shared_memory(sizeof(Type)))

#define TT_ENTRY(name, Args, threads, blocks, ...) \
  extern "C" void name(const void* args) { __VA_ARGS__(*static_cast<const Args*>(args)); }

namespace tt {
namespace {

using emulator::commit_copies, emulator::sync_block;

inline int thread_index() { return emulator::place.thread; }
inline Index block_index() { return emulator::place.block; }
inline Index grid_size() { return emulator::place.grid; }

inline uint32_t shuffle_xor(uint32_t x, int mask) {
  const int lane = thread_index() % 32;
  return emulator::exchange(x, 0, 0)[lane ^ mask][0];
}

inline uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline float fused(float a, float b, float sum) { return __builtin_fmaf(a, b, sum); }
inline float square_root(float x) { return __builtin_sqrtf(x); }

// Moves the exponent and the fraction into place, then corrects the exponent's bias.
inline float from_half(uint16_t bits) {
  const uint32_t rest = (bits & 0x7fffu) << 13;
  const uint32_t size =
      rest >= 0x0f800000u ? rest | 0x7f800000u : to_bits(from_bits(rest) * 0x1p112f);
  return from_bits(size | (bits & 0x8000u) << 16);
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  const auto picked = [=](int i) { return uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255); };
  return picked(0) | picked(1) << 8 | picked(2) << 16 | picked(3) << 24;
}

template <bool SignedA, bool SignedB>
inline uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (int i = 0; i < 4; i++, a >>= 8, b >>= 8) {
    sum += (SignedA ? int8_t(a) : uint8_t(a)) * (SignedB ? int8_t(b) : uint8_t(b));
  }
  return sum;
}

template <bool SignedA, bool SignedB>
inline void multiply_tiles(const uint32_t (&a)[2], uint32_t b, uint32_t (&c)[4]) {
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  const emulator::Offers& lanes = emulator::exchange(a[0], a[1], b);
  for (int item = 0; item < 4; item++) {
    const int i = item / 2, row_of_b = 2 * t + item % 2;
    for (int quad = 0; quad < 4; quad++) {
      c[item] = dot_bytes<SignedA, SignedB>(lanes[4 * g + quad][i], lanes[4 * row_of_b + quad][2],
                                            c[item]);
    }
  }
}

inline void copy_async(void* to, const void* from, int offset) {
  emulator::copy_async(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset);
}

template <int Pending>
inline void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

}  // namespace
}  // namespace tt

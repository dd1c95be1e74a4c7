// The primitives as a GPU runs them. NVRTC takes every function for a device function.
#pragma once

#define TT_INLINE __forceinline__
#define TT_PRAGMA(text) _Pragma(#text)
#define TT_UNROLL _Pragma("unroll")
#define TT_UNROLL_BY(count) TT_PRAGMA(unroll count)

// A block's memory, whose contents are undefined at first. It may hold 48 KiB.
#define TT_SHARED(Type, name) __shared__ Type name

// `blocks` is how many must fit a multiprocessor, which bounds a thread's registers. Turing has
// too little shared memory for a second block of the kernels that ask for two.
#define TT_ENTRY(name, Args, threads, blocks, ...)                                         \
  extern "C" __global__ void __launch_bounds__(threads, __CUDA_ARCH__ >= 800 ? blocks : 1) \
      name(Args args) {                                                                    \
    __VA_ARGS__(args);                                                                     \
  }

namespace tt {
namespace {

struct Index {
  int x, y, z;
};

TT_INLINE int thread_index() { return threadIdx.x; }
TT_INLINE Index block_index() { return {int(blockIdx.x), int(blockIdx.y), int(blockIdx.z)}; }
TT_INLINE Index grid_size() { return {int(gridDim.x), int(gridDim.y), int(gridDim.z)}; }

TT_INLINE void sync_block() { __syncthreads(); }
TT_INLINE uint32_t shuffle_xor(uint32_t x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

TT_INLINE uint32_t to_bits(float x) { return __float_as_uint(x); }
TT_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
TT_INLINE float fused(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }
TT_INLINE float square_root(float x) { return __fsqrt_rn(x); }

TT_INLINE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Each of the selector's four nibbles, which are below 8, picks a byte of `low` and then `high`.
TT_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// In the next two, the template arguments say whose bytes are signed, and sums wrap round.

#define TT_BY_SIGNS(instruction)                            \
  if constexpr (SignedA && SignedB) instruction("s", "s");  \
  if constexpr (SignedA && !SignedB) instruction("s", "u"); \
  if constexpr (!SignedA && SignedB) instruction("u", "s"); \
  if constexpr (!SignedA && !SignedB) instruction("u", "u")

// Adds four products of bytes.
template <bool SignedA, bool SignedB>
TT_INLINE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
#define TT_DP4A(A, B) asm("dp4a." A "32." B "32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))
  TT_BY_SIGNS(TT_DP4A);
  return sum;
}

// The tensor cores' C[16][8] += A[16][16] * B[8][16]^T, by a whole warp. Lane 4g + t holds
//   a[i]        bytes 4t to 4t + 3 of A's row g + 8i
//   b           the same bytes of B's row g
//   c[2i + j]   C[g + 8i][2t + j]
template <bool SignedA, bool SignedB>
TT_INLINE void multiply_tiles(const uint32_t (&a)[2], uint32_t b, uint32_t (&c)[4]) {
#if __CUDA_ARCH__ >= 800
#define TT_MMA(A, B)                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32." A "8." B     \
               "8.s32 "                                              \
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(b))
  TT_BY_SIGNS(TT_MMA);
#else  // Turing takes 8 rows of A at a time
#define TT_MMA(A, B)                                            \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." A "8." B \
               "8.s32 "                                         \
               "{%0, %1}, {%2}, {%3}, {%0, %1};"                \
               : "+r"(c[2 * i]), "+r"(c[2 * i + 1])             \
               : "r"(a[i]), "r"(b))
  TT_UNROLL for (int i = 0; i < 2; i++) { TT_BY_SIGNS(TT_MMA); }
#endif
}

// Starts to copy 16 aligned bytes from global to shared memory, `offset` bytes past both addresses.
// A thread's copies since its last commit form a group, and it may wait until only its newest
// `Pending` groups are unfinished.
#if __CUDA_ARCH__ >= 800
TT_INLINE void copy_async(void* to, const void* from, int offset) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(uint32_t(__cvta_generic_to_shared(to)) + offset),
                 "l"(__cvta_generic_to_global(from) + offset)
               : "memory");
}
TT_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
TT_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}
#else
TT_INLINE void copy_async(void* to, const void* from, int offset) {
  static_cast<uint4*>(to)[offset / 16] = __ldg(static_cast<const uint4*>(from) + offset / 16);
}
TT_INLINE void commit_copies() {}
template <int Pending>
TT_INLINE void wait_for_copies() {}
#endif

}  // namespace
}  // namespace tt

// Vector types, and the few primitives that need an instruction of their own. Each has a plain twin
// that gives the same bits. Everything under isa/ has internal linkage and avoids the standard
// library's templates, for the reason that kernel_set.h gives.
#pragma once

#include "common/numbers.h"

#if TT_LANES == 16 && defined(__AVX512F__)
#define TT_AVX512
#include <immintrin.h>
#elif TT_LANES == 8 && defined(__AVX2__)
#define TT_AVX2
#include <immintrin.h>
#elif TT_LANES == 4 && defined(__aarch64__)
#define TT_NEON
#include <arm_neon.h>
#endif

#define TT_JOIN_NAMES(a, b) a##b
#define TT_JOIN(a, b) TT_JOIN_NAMES(a, b)

#if defined(TT_AVX512) || defined(TT_AVX2) || defined(TT_NEON)
#define TT_INLINE [[gnu::always_inline]] inline
#define TT_LAMBDA __attribute__((always_inline))
#define TT_UNROLL _Pragma("GCC unroll 16")
#else  // the plain twins are slow either way, and unrolled they take minutes to compile
#define TT_INLINE inline
#define TT_LAMBDA
#define TT_UNROLL
#endif

namespace tt {
namespace {

constexpr int kLanes = TT_LANES;
constexpr int kParts = kBlock / kLanes;  // vectors in 16 logical lanes
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));

TT_INLINE int least(int a, int b) { return a < b ? a : b; }
TT_INLINE int most(int a, int b) { return a > b ? a : b; }

template <class T = Floats>
TT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every bit, that of a negative zero too.
TT_INLINE Floats splat(float x) { return x - Floats{}; }

TT_INLINE Words splat_word(const float* from) {
#if defined(TT_AVX2)  // on Zen, the integer form of this instruction takes an arithmetic slot
  Words words;
  asm("vbroadcastss %1, %0" : "=x"(words) : "m"(*from));
  return words;
#else
  return load<uint32_t>(from) + Words{};
#endif
}

// The first `count` floats, or a whole vector if there are more. Other lanes hold `fill`.
TT_INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats value = splat(fill);
  if (count > 0) __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

TT_INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  if (count > 0) __builtin_memcpy(to, &value, count * sizeof(float));
}

TT_INLINE Words to_bits(Floats x) { return (Words)x; }
TT_INLINE Floats from_bits(Words bits) { return (Floats)bits; }
TT_INLINE float first_lane(Floats x) { return x[0]; }
TT_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
TT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
TT_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
TT_INLINE Floats high_half(Words pair) { return (Floats)(pair & 0xffff0000u); }
TT_INLINE Floats low_half(Words pair) { return (Floats)(pair << 16); }
TT_INLINE Floats to_floats(Words integers) {
  return __builtin_convertvector((Ints)integers, Floats);
}
TT_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Integer sums travel as the bits of Floats: with a cast at each step, GCC would spill them.
#if defined(TT_AVX2) || defined(TT_AVX512)
// One statement, or the compiler gathers the products first and runs out of registers.
TT_INLINE Floats add_int_pairs(Words a, Words b, Floats sum) {
  Words product;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(a), "v"(b));
  return sum;
}
#endif

#if defined(TT_AVX512)

TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
TT_INLINE Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}
TT_INLINE Words load_byte_pairs(const void* from) {
  return (Words)_mm512_cvtepi8_epi16(load<__m256i>(from));
}
TT_INLINE Words load_bytes(const void* from) {
  return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
}
// These two are assembly, so that the compiler never uses their extensions anywhere else.
TT_INLINE Floats fused_int_pairs(Words a, Words b, Floats sum) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
TT_INLINE Floats fused_bf16_pairs(Words a, Words b, Floats sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
TT_INLINE bool any_at_least(Floats x, Floats bound) {
  return _mm512_cmp_ps_mask(x, bound, _CMP_GE_OQ);
}

#else

#if defined(TT_AVX2)

TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
TT_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TT_INLINE Words load_byte_pairs(const void* from) {
  return (Words)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
TT_INLINE Words load_bytes(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}
TT_INLINE bool any_at_least(Floats x, Floats bound) {
  return _mm256_movemask_ps((__m256)(x >= bound));
}

#else

#if defined(TT_NEON)
TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
TT_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TT_INLINE Floats add_int_pairs(Words a, Words b, Floats sum) {
  const int32x4_t x = (int32x4_t)a, y = (int32x4_t)b;
  const int32x4_t even = vmlal_s16((int32x4_t)sum, vmovn_s32(x), vmovn_s32(y));
  return (Floats)vmlal_s16(even, vshrn_n_s32(x, 16), vshrn_n_s32(y, 16));
}
#else
[[gnu::noinline]] Floats fused(Floats a, Floats b, Floats sum) {
  for (int i = 0; i < kLanes; i++) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
}
// Moves the exponent and the fraction into place, then corrects the exponent's bias.
inline Floats load_halves(const void* from) {
  Words half = (Words) __builtin_convertvector(load<Shorts>(from), Ints);
  Words rest = (half & 0x7fffu) << 13;
  Words finite = (Words)((Floats)rest * 0x1p112f);
  return (Floats)((rest >= 0x0f800000u ? rest | 0x7f800000u : finite) | (half & 0x80000000u));
}
inline Floats add_int_pairs(Words a, Words b, Floats sum) {
  const Ints high = ((Ints)a >> 16) * ((Ints)b >> 16);
  const Ints low = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
  return (Floats)((Words)sum + (Words)high + (Words)low);
}
#endif

inline Words load_byte_pairs(const void* from) {
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  return (Words) __builtin_convertvector(load<Bytes>(from), Pairs);
}
inline Words load_bytes(const void* from) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Words);
}
inline bool any_at_least(Floats x, Floats bound) {
  bool any = false;
  for (int i = 0; i < kLanes; i++) any |= x[i] >= bound[i];
  return any;
}

#endif

inline Floats fused_int_pairs(Words a, Words b, Floats sum) { return add_int_pairs(a, b, sum); }
inline Floats fused_bf16_pairs(Words a, Words b, Floats sum) {
  return fused(low_half(a), low_half(b), fused(high_half(a), high_half(b), sum));
}

#endif

// The same as `fused`, for a tile's sums. Left to itself, GCC moves them between registers and
// spills some.
TT_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
#if defined(TT_AVX2) || defined(TT_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fused(a, b, sum);
#endif
}

// The low halves of 16 words.
typedef int16_t Sixteen __attribute__((vector_size(2 * kBlock)));
TT_INLINE Sixteen low_halves(const Floats (&parts)[kParts]) {
#if defined(TT_AVX2)
  const __m256i first = (__m256i)((Words)parts[0] & 0xffff),
                second = (__m256i)((Words)parts[1] & 0xffff);
  return (Sixteen)_mm256_permute4x64_epi64(_mm256_packus_epi32(first, second), 0b11'01'10'00);
#else
  typedef uint32_t Line __attribute__((vector_size(4 * kBlock)));
  return __builtin_convertvector(load<Line>(parts), Sixteen);
#endif
}

// Pairs of the two words' low halves, with the first's low.
TT_INLINE Words join_low_halves(Words first, Words second) {
#if defined(TT_AVX2)
  return (Words)_mm256_blend_epi16((__m256i)first, (__m256i)(second << 16), 0b10101010);
#else
  return (first & 0xffff) | second << 16;
#endif
}

// Sums 16 logical lanes as one fixed tree, whatever the width of a vector.
TT_INLINE float total(const Floats (&parts)[kParts]) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[4];
  __builtin_memcpy(quarters, parts, sizeof quarters);
  Four sum = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Sums term(i, count) over vectors in 16 logical lanes. Only a term's first `count` lanes are real.
template <class Term>
TT_INLINE float sum_over(int n, Term term) {
  Floats sums[kParts] = {};
  int i = 0;
  for (; i + kBlock <= n; i += kBlock) {
    TT_UNROLL for (int p = 0; p < kParts; p++) sums[p] += term(i + p * kLanes, kLanes);
  }
  TT_UNROLL for (int p = 0; p < kParts; p++, i += kLanes) {
    if (i < n) sums[p] += term(i, n - i);
  }
  return total(sums);
}

// Each lane's partner `Distance` lanes away.
template <int Distance, class Vector>
TT_INLINE Vector swapped(Vector x) {
  Vector partners;
  TT_UNROLL for (int i = 0; i < kLanes; i++) partners[i] = x[i ^ Distance];
  return partners;
}

template <int Distance = kLanes / 2>
TT_INLINE float greatest(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return greatest<Distance / 2>(greater(x, swapped<Distance>(x)));
  }
}

}  // namespace
}  // namespace tt

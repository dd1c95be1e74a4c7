// Primitives on vectors of bytes. As in simd.h, each has a plain twin that gives the same bits.
#pragma once

#include "simd.h"

namespace tt {
namespace {

constexpr int kVectorBytes = 4 * kLanes;

typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(kVectorBytes)));

// Sixteen bytes, over and over.
TT_INLINE Words repeated(const void* table) {
  Words words;
  TT_UNROLL for (int i = 0; i < kLanes; i++) {
    words[i] = load<uint32_t>(static_cast<const char*>(table) + i % 4 * 4);
  }
  return words;
}

// Each byte of `indices`, which is below 16, picks from the 16 bytes of `table` that it lies
// beside.
TT_INLINE Words look_up(Words table, Words indices) {
#if defined(TT_AVX512)
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(TT_AVX2)
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(TT_NEON)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  Bytes found;
  for (int i = 0; i < kVectorBytes; i++)
    found[i] = ((Bytes)table)[i / 16 * 16 + ((Bytes)indices)[i]];
  return (Words)found;
#endif
}

// Byte `index` of each word.
TT_INLINE Words byte_of(Words words, int index) {
#if defined(TT_AVX512) || defined(TT_AVX2) || defined(TT_NEON)
  if (index == 1 || index == 2) {  // these instructions give zero for an index of 0x80
    const uint32_t picks[] = {0x80808000, 0x80808004, 0x80808008, 0x8080800c};
    return look_up(words, repeated(picks) + uint32_t(index));
  }
#endif
  return words >> 8 * index & 255;
}

// Joins the first or the second 8 of every 16 bytes into 16-bit numbers.
TT_INLINE Words interleave(Words low, Words high, bool second) {
#if defined(TT_AVX512)
  const __m512i a = (__m512i)low, b = (__m512i)high;
  return (Words)(second ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
#elif defined(TT_AVX2)
  const __m256i a = (__m256i)low, b = (__m256i)high;
  return (Words)(second ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
#elif defined(TT_NEON)
  const uint8x16_t a = (uint8x16_t)low, b = (uint8x16_t)high;
  return (Words)(second ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
#else
  Bytes joined;
  for (int i = 0; i < kVectorBytes; i++) {
    joined[i] = ((Bytes)(i % 2 ? high : low))[i / 16 * 16 + 8 * second + i % 16 / 2];
  }
  return (Words)joined;
#endif
}

// One signed byte, or one unsigned 16-bit number, for each lane.
TT_INLINE Words load_signed_bytes(const void* from) {
#if defined(TT_AVX512)
  return (Words)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(TT_AVX2)
  return (Words)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
#else
  return (Words)((Ints)(load_bytes(from) << 24) >> 24);
#endif
}

TT_INLINE Words load_shorts(const void* from) {
  typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(from), Words);
}

// Unsigned times signed bytes, with neighbours added in 16 bits. The sums must fit.
TT_INLINE UnsignedPairs multiply_bytes(Words codes, Words x) {
#if defined(TT_AVX512)
  return (UnsignedPairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(TT_AVX2)
  return (UnsignedPairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  const UnsignedPairs even = (UnsignedPairs)((Pairs)((UnsignedPairs)x << 8) >> 8);
  const UnsignedPairs odd = (UnsignedPairs)((Pairs)x >> 8), both = (UnsignedPairs)codes;
  return (both & 255) * even + (both >> 8) * odd;
#endif
}

// The sum of each word's two signed halves, times 2^shift.
TT_INLINE Words add_halves(UnsignedPairs pairs, int shift) {
#if defined(TT_AVX512)
  return (Words)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1 << shift));
#elif defined(TT_AVX2)
  return (Words)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1 << shift));
#elif defined(TT_NEON)
  return (Words)vpaddlq_s16((int16x8_t)pairs) << shift;
#else
  return (Words)(((Ints)pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16)) << shift;
#endif
}

// The widest code that `fused_bytes` takes. NEON's instruction reads both sides as signed.
#if defined(TT_NEON)
constexpr int kFusedCodeBits = 7;
#else
constexpr int kFusedCodeBits = 8;
#endif

// Adds each word's four products of an unsigned and a signed byte. These are assembly, so that the
// compiler never uses their extensions anywhere else.
TT_INLINE Words fused_bytes(Words codes, Words x, Words sum) {
#if defined(TT_AVX512)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#elif defined(TT_AVX2)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#elif defined(TT_NEON)
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (codes >> shift & 255) * (Words)((Ints)(x << (24 - shift)) >> 24);
  }
#endif
  return sum;
}

// Stops the compiler from regrouping a chain of integer sums, which would cost it registers.
template <class Vector>
TT_INLINE void keep_order([[maybe_unused]] Vector& sum) {
#if defined(TT_AVX512) || defined(TT_AVX2)
  asm("" : "+v"(sum));
#endif
}

}  // namespace
}  // namespace tt
